"""This kernel's verifier takes every program, for every kind of link that it has."""

from contextlib import closing

import pytest

from ebpf_trace.kernel import features
from ebpf_trace.kernel.bpf import AttachType
from ebpf_trace.kernel.compiler import all_readers, compile_probes
from ebpf_trace.kernel.features import LinkKind
from ebpf_trace.kernel.maps import Limits, Maps
from ebpf_trace.kernel.programs import Programs

pytestmark = pytest.mark.kernel

ATTACH_TYPES = {
    LinkKind.SESSION: AttachType.UPROBE_SESSION,
    LinkKind.MULTI: AttachType.UPROBE_MULTI,
    LinkKind.PERF: AttachType.NONE,
}


@pytest.mark.parametrize("timeline", [False, True], ids=["plain", "timeline"])
def test_every_program_loads(timeline):
    code = compile_probes(all_readers(), timeline)
    with closing(Maps(Limits(), timeline)) as maps, closing(Programs(code, maps)) as programs:
        for kind in features.link_kinds():
            for name in code.keys() - {"thread_ends", "find_caller"}:
                programs.get(name, ATTACH_TYPES[kind])
        assert programs.stack_bytes.keys() == code.keys() > {"probe", "read_mpi"}
