"""Work on a user's machine code, for a process that keeps its rights."""

import os
import signal
from contextlib import suppress

import pytest

from ebpf_trace.binaries import unprivileged
from ebpf_trace.binaries.confined_child import NOBODY
from ebpf_trace.binaries.elf.file import BadElf
from ebpf_trace.linux import procfs


@pytest.fixture
def fd(monkeypatch):
    monkeypatch.setattr(unprivileged, "_is_required", True)
    with open(__file__, "rb") as file:
        yield file.fileno()


@pytest.mark.root
def test_the_work_has_no_rights_and_only_its_file(fd):
    def work():
        readable = []
        for each in (fd, other.fileno()):
            with suppress(OSError):
                readable += [each] * len(os.pread(each, 1, 0))
        return os.getuid(), int(procfs.status(os.getpid())[b"CapEff"][0], 16), readable

    with open(__file__, "rb") as other:
        assert unprivileged.decode(work, tuple[int, int, list[int]], fd) == (NOBODY, 0, [fd])


@pytest.mark.parametrize(
    "work", [lambda: os.kill(os.getpid(), signal.SIGKILL), lambda: "text"], ids=["it dies", "a wrong type"]
)
def test_a_bad_answer_is_a_bad_file(fd, work):
    with pytest.raises(BadElf):
        unprivileged.decode(work, int, fd)
