"""Processes that call one library in a loop, and a race between them."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path

from benchmarks.bench import MPICC, Bench, Worker, installed, using, worker
from benchmarks.rounds import UNTRACED, race

CALLS = 200
"""In a round: so few that, even on a busy machine, some rounds are never interrupted."""
_ALONE = {"OMPI_MCA_ess_singleton_isolated": "1", "OMPI_MCA_mpi_warn_on_fork": "0"}


@cache
def _program(bench: Bench, lib: str) -> Path:
    if lib == "mpi":
        return bench.build("caller.c", "-DLIB_mpi", compiler=MPICC)
    return bench.build("caller.c", f"-DLIB_{lib}", installed(lib))


@contextmanager
def caller(bench: Bench, lib: str, processes: int = 1, is_private: bool = True) -> Iterator[tuple[Worker, Path]]:
    """A caller, and its library. Only the caller and its sleeping children map a private one."""
    library = bench.private(lib) if is_private else installed(lib)
    with worker(_program(bench, lib), processes, env=_ALONE | using(library)) as started:
        yield started, library


def rounds(bench: Bench) -> int:
    return bench.size(1000, 200)


def added_ns(call: str, untraced: Worker, traced: Mapping[str, Worker], count: int) -> dict[str, float]:
    """What tracing adds to one turn of the loop: each caller's best of `count` rounds, less the untraced caller's."""
    callers = {UNTRACED: untraced, **traced}
    for each in callers.values():
        os.sched_setaffinity(each.pid, {max(os.sched_getaffinity(0))})
    turns_ns = race({name: partial(each.ask, call, CALLS) for name, each in callers.items()}, count)
    return {name: min(turns_ns[name]) - min(turns_ns[UNTRACED]) for name in traced}
