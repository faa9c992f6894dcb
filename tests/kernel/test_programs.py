"""The BPF programs as the verifier sees them."""

import ctypes

import pytest

from ebpf_trace import PROBES
from ebpf_trace.errors import TraceError
from ebpf_trace.kernel.bpf import AttachType
from ebpf_trace.kernel.c_types import layout_checks
from ebpf_trace.kernel.compiler import all_readers, compile_probes
from ebpf_trace.kernel.constants import LATENCY_BUCKETS, SIZE_BUCKETS
from ebpf_trace.kernel.maps import Limits, Maps
from ebpf_trace.kernel.programs import Programs
from ebpf_trace.profile.histogram import LATENCY, SIZE


@pytest.mark.kernel
@pytest.mark.parametrize("timeline", [False, True])
def test_no_stack_frame_is_over_48_bytes(timeline):
    code = compile_probes(all_readers(), timeline)
    maps = Maps(Limits(1, 1, 1), timeline)
    programs = Programs(code, maps)
    try:
        for name in code.keys() - {"thread_ends", "find_caller"}:
            programs.get(name, AttachType.NONE)
    finally:
        programs.close()
        maps.close()
    assert programs.stack_bytes.keys() == code.keys()
    assert max(programs.stack_bytes.values()) <= 48, programs.stack_bytes


@pytest.mark.standard
@pytest.mark.parametrize(
    ("wrong", "words"),
    [("SAME_FIELD(frame, caller, 8, 8)", "misreads frame.caller"), ("SAME_VALUE(MAX_DEPTH, 3)", "value for MAX_DEPTH")],
)
def test_a_declaration_that_differs_from_the_header_does_not_compile(monkeypatch, wrong, words):
    checks = [*layout_checks(), wrong]
    assert {"SAME_FIELD(frame, caller, 24, 8)", "SAME_VALUE(MAX_DEPTH, 32)", "SAME_SIZE(value_settings, 7)"} < {*checks}
    monkeypatch.setattr("ebpf_trace.kernel.compiler.layout_checks", lambda: checks)
    with pytest.raises(TraceError, match=words):
        compile_probes([])


def test_both_sides_have_the_same_buckets(build):

    library = ctypes.CDLL(build("buckets.c", "-shared", "-fPIC", f"-I{PROBES}"))
    assert (LATENCY.overflow + 1, SIZE.overflow + 1) == (LATENCY_BUCKETS, SIZE_BUCKETS)
    for scheme, in_c in ((LATENCY, library.latency_bucket), (SIZE, library.size_bucket)):
        bounds = [scheme.upper(index) for index in range(scheme.overflow)]
        for value in {max(bound + step, 0) for bound in bounds for step in (-1, 0, 1)} | {2**64 - 1}:
            index = in_c(ctypes.c_uint64(value))
            assert index == scheme.index(value)
            assert scheme.lower(index) <= value and (index == scheme.overflow or value <= scheme.upper(index))
