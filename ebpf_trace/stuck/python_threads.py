"""Adds the threads' Python frames to the evidence, for the processes that run Python."""

import sys
from collections.abc import Iterable
from contextlib import ExitStack, suppress

from ebpf_trace.binaries import confined
from ebpf_trace.process.handle import Gone, Unreadable
from ebpf_trace.process.python import interpreter
from ebpf_trace.process.python.merge import PythonThread
from ebpf_trace.process.stacks.image import ProcessImage
from ebpf_trace.process.stacks.snapshots import Thread
from ebpf_trace.profile.waits import WaitsFor
from ebpf_trace.stuck.verdict import Evidence

_PARSING_S = 3
_CLOCK_SLACK_S = 1
"""A process's start is known only to about this."""


class PythonThreads:
    """A job with no Python costs nothing here. `resources` ends the reader's child."""

    def __init__(self, images: Iterable[ProcessImage], resources: ExitStack) -> None:
        self.interpreters: dict[ProcessImage, interpreter.Interpreter] = {}
        self._notes: dict[ProcessImage, str] = {}
        """Why an interpreter could not be read."""
        self._loops: dict[tuple[int, int, str], list[object]] = {}
        for image in images:
            with suppress(Gone, Unreadable):
                if any(interpreter.is_interpreter(each.module.file.name) for each in image.loaded) and (
                    found := interpreter.find(image.handle)
                ):
                    self.interpreters[image] = found
        if self.interpreters:
            from ebpf_trace.process.python.reader import PythonReader

            self._reader = resources.enter_context(PythonReader())

    def read(self) -> dict[Thread, PythonThread]:
        found: dict[Thread, PythonThread] = {}
        for image, its_interpreter in self.interpreters.items():
            try:
                if image not in self._notes:
                    threads = self._reader.read(image.handle, its_interpreter)
                    found |= {Thread(image, id): each for id, each in threads.items()}
            except Unreadable as error:
                self._notes[image] = error.cause
            except Gone:
                continue
        return found

    def note_on(self, image: ProcessImage, threads: Iterable[Evidence]) -> str | None:
        """Why its interpreter could not be read. A program that links libpython may never have started that."""
        if not (note := self._notes.get(image)):
            return None
        found = self.interpreters[image]
        frames = (frame for each in threads for look in each.looks for frame in look.stack.frames)
        is_idle = found.module.startswith("lib") and not any(frame.inside in found.code for frame in frames)
        return None if is_idle else note

    def interpret(self, image: ProcessImage, evidence: Evidence, in_family: bool, is_silent: bool) -> None:
        """Sets what a thread's Python frames say of its wait, once the watch is over.

        A thread that has read or written meanwhile is not `is_silent`. It has left its wait, and come back to it.
        """
        wait, found = evidence.wait, self.interpreters[image]
        evidence.python_path = found.first.path
        evidence.awaits_gil = bool(wait and found.is_gil(wait.address))
        if not is_silent:
            return
        if wait and wait.limit_s is not None and wait.kind in (WaitsFor.PIPE, WaitsFor.LOCK) and in_family:
            packages = {frame.module.partition("/")[0].removesuffix(".py") for frame in evidence.below_own_python}
            is_frameworks = not evidence.own_python or not packages <= sys.stdlib_module_names
            evidence.retries = is_frameworks and evidence.stayed_in_python and not evidence.awaits_gil
        stacks = [[frame for frame in read.frames if frame.own] for read in evidence.python]
        paths = {read.own_path for read in evidence.python}
        if len(stacks) != 2 or not all(stacks) or stacks[0][:-1] != stacks[1][:-1] or len(paths) > 1:
            return
        if not wait or wait.kind in (WaitsFor.TIMER, WaitsFor.SLEEP) or evidence.awaits_gil:
            kinds = (_kind(loop, [stack[-1].line for stack in stacks]) for loop in self._loops_in(image, *paths))
            evidence.only_waits = next(filter(None, kinds), None)

    def _loops_in(self, image: ProcessImage, path: str) -> list[object]:
        handle = image.handle
        with suppress(Gone, Unreadable, OSError):
            key = handle.uid, handle.mount_namespace(), path
            if key not in self._loops and path.startswith("/"):
                request = {"path": path, "started": handle.start_time + _CLOCK_SLACK_S}
                rights = handle.uid, handle.gid, image.root
                answers = confined.ask("ebpf_trace.stuck.python_loops", request, [], *rights, _PARSING_S)
                self._loops[key] = answers[0] if answers and isinstance(answers[0], list) else []
            return self._loops.get(key, [])
        return []


def _kind(loop: object, lines: Iterable[int]) -> WaitsFor | None:
    """None unless the lines are in the loop. That is a confined child's answer, so it may be anything."""
    match loop:
        case [int(first), int(last), bool(only_sleeps)] if all(first <= line <= last for line in lines):
            return WaitsFor.SLEEP if only_sleeps else WaitsFor.FLAG
    return None
