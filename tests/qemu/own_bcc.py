"""For a guest of another processor: its own BCC gives the code that the host's gives it (see host_bcc.py)."""

from ebpf_trace.kernel import bcc_child
from ebpf_trace.kernel.compiler import compile_readers
from tests.qemu.host_bcc import GUESTS_OWN


def test_the_guests_bcc_gives_the_same_code(monkeypatch):
    # This reader takes its arguments from the processor's own registers.
    hosts = compile_readers(["size"], timeline=False, cached=False)
    monkeypatch.setattr(bcc_child, "__file__", GUESTS_OWN)
    is_same = compile_readers(["size"], timeline=False, cached=False) == hosts
    assert is_same  # pytest would take minutes to show the difference.
