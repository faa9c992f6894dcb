"""Runs `stuck/for_tracer.py` in a child process.

So a look never holds Python's lock against the control thread, its memory is given back, and a process whose memory
cannot be read holds up only the child.
"""

import json
import os
import subprocess
import sys
import time
from collections.abc import Mapping
from contextlib import suppress

import msgspec

from ebpf_trace.linux.syscall import memfd_create
from ebpf_trace.process.handle import ProcessHandle
from ebpf_trace.profile import codec
from ebpf_trace.profile.model import Process
from ebpf_trace.tracing.quiet.progress import Sight

Registers = Mapping[int, Mapping[str, int]]
"""Those of a process's sleeping threads, by thread."""

_WATCH_S = 0.8
_LIMIT_S = 40
_KILL_S = 0.2
_START = "import sys; sys.path[:] = sys.argv[1:]; from ebpf_trace.stuck.for_tracer import main; main()"


class _Answer(msgspec.Struct):
    began_ns: int
    ended_ns: int
    found: msgspec.Raw
    mark: int
    idle: tuple[int, ...]
    note: str | None = None


class LookChild:
    """One look at some processes. The constructor raises OSError."""

    def __init__(self, targets: Mapping[ProcessHandle, Registers]) -> None:
        self.began_ns = time.monotonic_ns()
        order = {
            "watch_s": _WATCH_S,
            "limit_s": _LIMIT_S,
            "processes": [(each.pid, each.start_ticks, list(asleep.items())) for each, asleep in targets.items()],
        }
        self._answers = open(memfd_create("looks"), "w+b")  # noqa: SIM115
        with open(memfd_create("order"), "w+b") as orders:
            orders.write(json.dumps(order).encode())
            orders.seek(0)
            self._child = subprocess.Popen(
                [sys.executable, "-I", "-S", "-B", "-c", _START, *filter(os.path.isabs, sys.path)],
                stdin=orders,
                stdout=self._answers,
                stderr=subprocess.DEVNULL,
                cwd="/",
                env={},
                start_new_session=True,
            )

    def has_ended(self, within_s: float = 0) -> bool:
        with suppress(subprocess.TimeoutExpired):
            self._child.wait(within_s)
        return self._child.returncode is not None or time.monotonic_ns() - self.began_ns > _LIMIT_S * 1e9

    def close(self) -> dict[int | None, Sight]:
        """Ends the child, and returns what it has found, by PID."""
        self._child.kill()
        self.has_ended(_KILL_S)
        sights = {}
        with self._answers, suppress(msgspec.DecodeError):
            self._answers.seek(0)
            for line in self._answers:
                answer = msgspec.json.decode(line, type=_Answer)
                found = codec.decode(Process, answer.found)
                sights[found.pid] = Sight(
                    answer.began_ns, answer.ended_ns, found, answer.mark, answer.idle, answer.note
                )
        return sights
