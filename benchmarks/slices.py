"""Traced and untraced slices within one run of a steady job.

A shared host's speed drifts by several percent in a minute, in ways that the gauge does not see. From one second to
the next it changes far less. So each slice is compared with the untraced seconds just before and after it.
"""

import os
import re
import subprocess
import time
from bisect import bisect
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from threading import Thread

from benchmarks.bench import Unmeasurable
from benchmarks.intervals import Timing, relative
from benchmarks.jobs import Job
from benchmarks.rounds import Gauge
from tests.harness import running, until

Contestant = Callable[[int], AbstractContextManager[object]]
"""Given the job's PID, it acts on the job for as long as the block lasts."""

_WARM_UP_MARKS = 50


class Steady:
    """A job that says when it has done each equal piece of work."""

    def __init__(self, process: "subprocess.Popen[str]", pattern: str, gauge: Gauge) -> None:
        self._process, self._gauge = process, gauge
        self._marks: list[float] = []
        Thread(target=self._listen, args=(re.compile(pattern),), daemon=True).start()
        until(lambda: len(self._marks) > _WARM_UP_MARKS or process.poll() is not None)

    def _listen(self, pattern: re.Pattern[str]) -> None:
        assert self._process.stdout
        text = ""
        while more := os.read(self._process.stdout.fileno(), 1 << 16):
            *marks, text = pattern.split(text + more.decode(errors="replace"))
            self._marks += [time.monotonic()] * len(marks)

    def pace(self, seconds: float) -> Timing:
        """The time for one piece, over the next so many seconds."""
        began = time.monotonic()
        time.sleep(seconds)
        marks = self._marks[bisect(self._marks, began) :]
        if len(marks) < 2 or self._process.poll() is not None:
            raise Unmeasurable("the job made no progress")
        return self._gauge.timing((marks[-1] - marks[0]) / (len(marks) - 1), (marks[0], marks[-1]))

    def under(self, contestant: Contestant, seconds: float) -> Timing:
        """Its coming and going are left out. The job runs on meanwhile: a CPU that has idled changes its speed."""
        with contestant(self._process.pid):
            return self.pace(seconds)

    def alternate(
        self, contestants: Mapping[str, Contestant], seconds: float, between_s: float
    ) -> Iterator[dict[str, list[Timing]]]:
        """After each round, every contestant's slices so far, relative to the untraced ones on both sides."""
        found: dict[str, list[Timing]] = {name: [] for name in contestants}
        before = self.pace(between_s)
        while True:
            for name, contestant in contestants.items():
                own, after = self.under(contestant, seconds), self.pace(between_s)
                found[name].append(relative(own, [before, after]))
                before = after
            yield found


@contextmanager
def idling(_pid: int) -> Iterator[None]:
    """The control. It takes about as long to come and go as a tracer."""
    time.sleep(0.3)
    yield
    time.sleep(0.2)


@contextmanager
def steady(job: Job, gauge: Gauge) -> Iterator[Steady]:
    assert job.progress
    with running(*job.command, env=job.environment, cwd=job.folder, stderr=subprocess.STDOUT) as process:
        yield Steady(process, job.progress, gauge)
