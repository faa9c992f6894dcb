"""Letting a launcher start while the tracer is still getting ready. Whatever the launcher starts waits for the tracer.

It takes proof, from an earlier run since boot with the same options, that the tracer can start and that this launcher
makes no traced call, nor any fork of it before an exec.
"""

import json
from collections.abc import Set
from contextlib import suppress

from ebpf_trace.cache import Shelf, stamp
from ebpf_trace.linux import procfs
from ebpf_trace.process.launchers import SRUN, launchers_running

_SHELF = Shelf("launchers", 256 << 10)


class HeadStart:
    def __init__(self, pid: int, description: str, options: str) -> None:
        """`pid` is the command's first process."""
        self._pid = pid
        program = description.partition(" ")[0]
        self._key = procfs.read("/proc/sys/kernel/random/boot_id") + ascii((program, options, stamp(__file__))).encode()
        self._proven: list[str] = json.loads(_SHELF.find(self._key) or b"[]")
        self._programs: list[str | None] = []
        """What that process has run so far. Open MPI 5's mpirun calls exec on prterun."""
        self._execed: set[int] = set()

    @property
    def is_proven(self) -> bool:
        return bool(self._proven)

    def covers_exec(self, pid: int) -> bool:
        """Call it at every exec. Returns whether the new program is a launcher that needs no hold."""
        if pid != self._pid:
            self._execed.add(pid)
            return False
        self._programs.append(_launcher_file(pid))
        return self._programs == self._proven[: len(self._programs)]

    def learn(self, traced: Set[int]) -> None:
        """Call it after a run that went well, with the PIDs in its profile."""
        proven = self._programs if traced <= self._execed and all(self._programs) else []
        if proven != self._proven:
            _SHELF.store(self._key, json.dumps(proven).encode())


def _launcher_file(pid: int) -> str | None:
    """None for any other program. srun is left out, as its ranks are not its children and would not wait."""
    found = procfs.stat(pid)
    if found and (name := found.comm.decode(errors="replace")) != SRUN and launchers_running(name):
        with suppress(OSError):
            return ascii(stamp(f"/proc/{pid}/exe")[1:])
    return None
