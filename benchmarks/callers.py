"""Processes that call one library in a loop, and a race between them."""

import math
import os
import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from benchmarks.bench import MPICC, Bench, Worker, installed, using, worker

CALLS = 200
"""In a round: so few that, even on a busy machine, some rounds are never interrupted."""
_ALONE = {"OMPI_MCA_ess_singleton_isolated": "1", "OMPI_MCA_mpi_warn_on_fork": "0"}


@cache
def _program(bench: Bench, lib: str) -> Path:
    if lib == "mpi":
        return bench.build("caller.c", "-DLIB_mpi", compiler=MPICC)
    return bench.build("caller.c", f"-DLIB_{lib}", installed(lib))


@contextmanager
def caller(bench: Bench, lib: str, processes: int = 1) -> Iterator[tuple[Worker, Path]]:
    """A caller, and the copy of the library that only it and its sleeping children map."""
    library = bench.private(lib)
    with worker(_program(bench, lib), processes, env=_ALONE | using(library)) as started:
        yield started, library


def rounds(bench: Bench) -> int:
    return bench.size(1000, 200)


def added_ns(bench: Bench, call: str, untraced: Worker, traced: Mapping[str, Worker]) -> dict[str, float]:
    """What tracing adds to one turn of the loop: each caller's best round, less the untraced caller's."""
    best = dict.fromkeys([untraced, *traced.values()], math.inf)
    order, chance = list(best), random.Random(1)
    for each in order:
        os.sched_setaffinity(each.pid, {max(os.sched_getaffinity(0))})
    for _ in range(rounds(bench)):
        chance.shuffle(order)
        for each in order:
            best[each] = min(best[each], each.ask(call, CALLS))
    return {name: best[each] - best[untraced] for name, each in traced.items()}
