"""Time and peak memory of `ebpf-trace report` and `diff` on a made-up job of 4,096 ranks, with histories."""

import os
import random
import subprocess
import time
from collections.abc import Iterator
from dataclasses import replace
from math import isqrt
from pathlib import Path

from benchmarks.bench import Bench
from benchmarks.figures import Figure
from ebpf_trace.profile.communicators import Communicator
from ebpf_trace.profile.file import to_json
from ebpf_trace.profile.histogram import LATENCY, SIZE
from ebpf_trace.profile.history import MOST_SLICES, RECENT_SLICE_MS, History
from ebpf_trace.profile.model import (
    CallSite,
    CommunicatorTime,
    FunctionRow,
    Library,
    Location,
    Peer,
    PeerWait,
    Process,
    Profile,
)
from tests.harness import EBPF_TRACE

RANKS = 4096
RANKS_PER_NODE = 128
FUNCTIONS = 40
BUCKETS = 24
"""In each latency histogram: three doublings."""

_WINDOW_NS = 600_000_000_000
_NEIGHBOURS = (-256, -16, -1, 1, 16, 256)
_CATEGORIES = ("collective", "point-to-point", "wait", "I/O", "other")


def _row(number: int, weight: float, chance: random.Random) -> FunctionRow:
    first = 130 - 2 * number + chance.randrange(4)
    peak = 60_000 * weight / (1 + number)
    latency = tuple(
        (first + step, 1 + int(peak * chance.uniform(0.8, 1.2) / (1 + abs(step - 8)) ** 2)) for step in range(BUCKETS)
    )
    calls = sum(count for _, count in latency)
    total_ns = sum(count * LATENCY.lower(index) for index, count in latency) * 3
    return FunctionRow(
        lib="mpi",
        name=f"MPI_Function{number:02}",
        category=_CATEGORIES[number % len(_CATEGORIES)],
        calls=calls,
        errors=0,
        total_ns=total_ns,
        self_ns=total_ns,
        min_ns=LATENCY.lower(first),
        max_ns=LATENCY.lower(first + BUCKETS - 1),
        latency=latency,
        sized_bytes=calls * 4096,
        sizes=((SIZE.index(4096), calls),),
        observed_ns=_WINDOW_NS,
    )


def _history(inside_ns: int, slice_ms: int, chance: random.Random) -> History:
    inside = tuple(min(100 * inside_ns // _WINDOW_NS + chance.randrange(3), 100) for _ in range(MOST_SLICES))
    states = {"user": tuple(100 - percent for percent in inside), "kernel": (1,) * MOST_SLICES}
    start_ms = 17 * 10**11 + _WINDOW_NS // 10**6 - MOST_SLICES * slice_ms
    return History(start_ms, slice_ms, (100,) * MOST_SLICES, inside, states)


def _rank(rank: int, ranks: int, late: int, chance: random.Random) -> Process:
    rows = tuple(_row(number, 0.1 if rank == late else 1, chance) for number in range(FUNCTIONS))
    sites = (Location("/opt/solver", 64 * line, "solve", "/src/solver.c", line) for line in range(10, 10 + FUNCTIONS))
    inside_ns = min(sum(row.total_ns or 0 for row in rows), _WINDOW_NS)
    side = isqrt(ranks)
    grid = (range(ranks), range(rank - rank % side, rank - rank % side + side), range(rank % side, ranks, side))
    return Process(
        active_ns=_WINDOW_NS,
        communicating_ns=inside_ns,
        history=_history(inside_ns, _WINDOW_NS // 10**6 // MOST_SLICES, chance),
        recent=_history(inside_ns, RECENT_SLICE_MS, chance),
        communicators=tuple(
            CommunicatorTime(Communicator(number, ((each[0], len(each), each.step),), len(each)), 1000, inside_ns // 4)
            for number, each in enumerate(grid)
        ),
        peer_waits=tuple(PeerWait("mpi", (rank + step) % ranks, 1000, inside_ns // 24) for step in _NEIGHBOURS),
        pid=10_000 + rank % RANKS_PER_NODE,
        comm="solver",
        rank=rank,
        world_size=ranks,
        start_time=1.7e9,
        affinity=(rank % RANKS_PER_NODE,),
        observed_ns=_WINDOW_NS,
        libraries=(Library("mpi", "/opt/mpi/lib/libmpi.so.40", "4.1.4"),),
        functions=rows,
        call_sites=tuple(
            CallSite(row.lib, row.name, site, row.calls, row.total_ns or 0, row.bytes)
            for row, site in zip(rows, sites, strict=True)
        ),
        peers=tuple(Peer("mpi", (rank + step) % ranks, 1000, 10**10 // abs(step)) for step in _NEIGHBOURS),
    )


def nodes(ranks: int) -> Iterator[Profile]:
    """A profile for each node. One rank is late."""
    chance = random.Random(1)
    job = Profile("", None, "job 12", 1.7e9, 1.7e9 + _WINDOW_NS / 1e9, job="12", world_size=ranks)
    for node, first in enumerate(range(0, ranks, RANKS_PER_NODE)):
        here = range(first, min(first + RANKS_PER_NODE, ranks))
        processes = tuple(_rank(rank, ranks, ranks * 2 // 3, chance) for rank in here)
        yield replace(job, run_id=f"run{node}", host=f"node{node:03}", processes=processes)


def _measure(*arguments: str | Path) -> tuple[float, float]:
    """Seconds and peak megabytes of the command."""
    started = time.perf_counter()
    with subprocess.Popen([EBPF_TRACE, *arguments], stdout=subprocess.DEVNULL) as run:
        _, status, usage = os.wait4(run.pid, 0)
        run.returncode = os.waitstatus_to_exitcode(status)
    if run.returncode:
        raise subprocess.CalledProcessError(run.returncode, run.args)
    return time.perf_counter() - started, usage.ru_maxrss * 1024 / 1e6


def run(bench: Bench) -> Iterator[Figure]:
    ranks, folder, out = bench.size(RANKS, 256), bench.folder(), bench.folder()
    written = sum((folder / f"{node.host}.json").write_text(to_json(node)) for node in nodes(ranks))
    yield Figure(f"The profiles of {ranks:,} ranks", written / 1e6, "MB")
    commands: dict[str, list[str | Path]] = {
        f"`report --format {form}`": ["report", folder, "--format", form, "--output", out / form]
        for form in ("text", "json", "csv", "html", "tau")
    }
    commands["`report` of the merged file"] = ["report", out / "json"]
    for name, arguments in commands.items():
        seconds, peak_mb = _measure(*arguments)
        yield Figure(f"{name}: time", seconds, "s", at_most=15)
        yield Figure(f"{name}: peak memory", peak_mb, "MB", at_most=1500)
    seconds, peak_mb = _measure("diff", folder, folder)
    yield Figure("`diff` of two such runs: time", seconds, "s")
    yield Figure("`diff` of two such runs: peak memory", peak_mb, "MB")
