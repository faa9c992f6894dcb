"""A kernel that is too old is refused with the reason. `make test-kernels` shows that 6.1 is not."""

import errno
import os
import platform
import struct

import pytest

from ebpf_trace.errors import TraceError
from ebpf_trace.kernel import bpf
from ebpf_trace.kernel.compiler import all_readers, compile_probes, compile_sampler
from ebpf_trace.kernel.constants import CALL_COMPARE_AND_SWAP
from ebpf_trace.kernel.features import require_kernel

pytestmark = pytest.mark.kernel
CALL, ATOMIC = 0x85, 0xDB
ENOTSUPP = 524
LAST_HELPER_OF_5_15 = 175


def instructions(code):
    """Each one's opcode and immediate."""
    return set(struct.iter_unpack("<B3xi", code))


@pytest.mark.parametrize(
    ("machine", "lacks", "number", "words"),
    [
        ("x86_64", (CALL, 174), errno.EINVAL, r"no BPF cookies\n.* x86_64, .* 5\.15"),
        ("aarch64", (ATOMIC, 0xF1), ENOTSUPP, r"no BPF compare-and-swap\n.* aarch64, .* 5\.18"),
    ],
)
def test_a_double_of_an_old_kernel_is_refused(monkeypatch, machine, lacks, number, words):
    def load(name, code, kind, real=bpf.load_program):
        if lacks in instructions(code):
            raise OSError(number, os.strerror(number))
        return real(name, code, kind)

    require_kernel()
    monkeypatch.setattr(bpf, "load_program", load)
    monkeypatch.setattr(platform, "machine", lambda: machine)
    with pytest.raises(TraceError, match=words):
        require_kernel()


def test_the_programs_call_no_helper_that_linux_5_15_lacks():
    codes = [*compile_probes(all_readers(), timeline=True).values()]
    used = instructions(b"".join([*codes, *map(bytes.fromhex, compile_sampler().programs.values())]))
    helpers = {number for opcode, number in used if opcode == CALL} - {CALL_COMPARE_AND_SWAP}
    assert max(helpers) == LAST_HELPER_OF_5_15
