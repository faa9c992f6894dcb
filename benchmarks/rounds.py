"""Shuffled rounds between contestants, and the gauge of the machine's speed meanwhile."""

import itertools
import os
import random
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

from benchmarks.bench import Bench, Worker, expect, worker
from benchmarks.intervals import Timing

T = TypeVar("T")

UNTRACED, CONTROL, OURS = "untraced", "untraced again", "ebpf-trace"


def race(
    contestants: Mapping[str, Callable[[], T]],
    rounds: int,
    seconds: float = 0,
    guests: Collection[str] = (),
    guests_every: int = 1_000_000,
) -> dict[str, list[T]]:
    """Each one's results, from at least `rounds` rounds and as many more as fit in `seconds`.

    `guests` take part only in the first round, or in one of `guests_every`.
    """
    results: dict[str, list[T]] = {name: [] for name in contestants}
    chance, began = random.Random(1), time.monotonic()
    for done in itertools.count():
        if done >= rounds and (time.monotonic() - began) * (done + 1) / done > seconds:
            break
        order = [name for name in contestants if name not in guests or done % guests_every == 0]
        chance.shuffle(order)
        for name in order:
            results[name].append(contestants[name]())
    return results


@dataclass(frozen=True, slots=True)
class Gauge:
    """programs/gauge.c. It takes the same 1% from every contestant."""

    program: Worker

    def timing(self, seconds: float, *stretches: tuple[float, float], together: bool = True) -> Timing:
        """A time with the machine's mean speed over these stretches of `time.monotonic`."""
        work = sum((end - start) * self.program.ask(start, end, int(together)) for start, end in stretches)
        expect("the gauge ran", work > 0, True)
        return Timing(seconds, work / sum(end - start for start, end in stretches))


@contextmanager
def gauged(bench: Bench, cpus: Collection[int] = ()) -> Iterator[Gauge]:
    """Gauges these CPUs, or the first two. All that is started inside the block runs on them."""
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cpus or sorted(allowed)[:2])
    try:
        with worker(bench.build("gauge.c", "-pthread")) as program:
            yield Gauge(program)
    finally:
        os.sched_setaffinity(0, allowed)
