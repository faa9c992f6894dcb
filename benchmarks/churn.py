"""Whether thousands of short-lived processes leave anything behind in the tracer, or lose a call."""

import json
import subprocess
import time
from collections.abc import Iterator

import psutil

from benchmarks import footprint, tracers
from benchmarks.bench import Bench, expect, using, worker
from benchmarks.figures import Figure
from tests.harness import EBPF_TRACE

_CALLS = 10
_SETTLE_S = 3
"""For links to close, and for the last processes to be folded into the totals."""
_GAUGES = {
    "Resident memory": (footprint.resident_mb, "MB", 2),
    "Descriptors": (footprint.descriptors, "", 0),
    "BPF maps": (footprint.maps_mb, "MB", 0.1),
    "Entries in hash maps": (footprint.hash_entries, "", 0),
}
"""Each with its unit, and the growth that still counts as level."""


def _naming(argument: str) -> list[int]:
    """The tracer of a started command is not a descendant of the process that we started."""
    return [each.pid for each in psutil.process_iter(["cmdline"]) if argument in (each.info["cmdline"] or ())]


def run(bench: Bench) -> Iterator[Figure]:
    program = bench.build("one_after_another.c", "-fopenmp", f"-DCALLS={_CALLS}")
    env, output = using(bench.private("omp")), bench.folder() / "profile.json"
    half = bench.size(2500, 300)
    levels = []
    with worker(EBPF_TRACE, "-o", output, "--", program, env=env, stderr=subprocess.DEVNULL) as job:
        for _ in range(2):
            job.ask(half)
            time.sleep(_SETTLE_S)
            ours = _naming(str(output))
            levels.append({name: gauge(ours) for name, (gauge, _, _) in _GAUGES.items()})
        job.process.communicate()
    expect("the tracer's maps were found", levels[0]["BPF maps"] > 0, True)
    profile = json.loads(output.read_text())

    for name, (_, unit, level) in _GAUGES.items():
        growth = levels[1][name] - levels[0][name]
        yield Figure(f"{name} after {half:,} processes", levels[0][name], unit)
        yield Figure(f"{name}: growth over {half:,} more", growth, unit, at_most=level)
    wrong = abs(tracers.total(profile, "calls")["GOMP_barrier"] - 2 * half * _CALLS)
    yield Figure(f"Calls missed or doubled, of {2 * half * _CALLS:,}", wrong, at_most=0)
    yield Figure("Reported as lost", sum(profile["lost"].values()), at_most=0)
