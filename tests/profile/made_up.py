"""Made-up profiles, with times in seconds."""

from dataclasses import replace
from pathlib import Path

from ebpf_trace.profile.histogram import LATENCY
from ebpf_trace.profile.model import FunctionRow, InFlight, Location, Process, Profile

STORED = Path(__file__).with_name("format1.json")
"""Users hold files like this one. Never rewrite it: a later format gets a file of its own."""

START = 1_700_000_000.0


def leaves(value, path=()):
    """Every number, text and null in a JSON document, with its path."""
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(item, (*path, key))
    else:
        yield path, value


def ns(seconds):
    return round(seconds * 1e9)


def at(line, file="solver.c"):
    return Location("/opt/app", 16, "main", f"/src/{file}", line)


def row(name, seconds, calls=100, category="collective", lib="mpi", **fields):
    each_ns = ns(seconds) // calls
    times = {"total_ns": ns(seconds), "self_ns": ns(seconds), "min_ns": each_ns, "max_ns": each_ns}
    return FunctionRow(lib, name, category, calls, latency=((LATENCY.index(each_ns), calls),), **times | fields)


def call(name, seconds, category="point-to-point", lib="mpi", **fields):
    return InFlight(lib, name, None if seconds is None else ns(seconds), category, **{"thread": 1} | fields)


def process(rank, *contents, seconds=10, **fields):
    """`contents` are its rows and its calls in flight."""
    return Process(
        **{"pid": 100 + (rank or 0), "comm": "app", "start_time": START - 50} | fields,
        rank=rank,
        observed_ns=ns(seconds),
        functions=tuple(item for item in contents if isinstance(item, FunctionRow)),
        in_flight=tuple(item for item in contents if isinstance(item, InFlight)),
    )


def profile(*processes, world=None, **fields):
    """Ranks that state no world size get `world`, or else the number of ranks."""
    world = world or sum(each.rank is not None for each in processes)
    placed = tuple(
        each if each.rank is None or each.world_size else replace(each, world_size=world) for each in processes
    )
    run = {"run_id": "run", "host": "node1", "target": "app", "start_time": START, "end_time": START + 10}
    return Profile(**run | fields, processes=placed)
