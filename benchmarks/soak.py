"""Whether `serve` stays level, and a well-behaved job exact, while other jobs come, misbehave and go."""

import itertools
import json
import statistics
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from benchmarks import footprint
from benchmarks.bench import Bench, expect, installed
from benchmarks.figures import Figure
from ebpf_trace.linux import procfs
from tests.cluster import tenants
from tests.cluster.nodes import as_user, node, serving, tell
from tests.harness import mpirun, running, until
from tests.paths import PROGRAMS
from tests.regions.marked import include, inexact, passes

_GOOD_UID, _BAD_UID = 61001, 61002
_SETTLE_S = 4
"""For finished jobs to be saved and forgotten, and their links to close."""
_GAUGES = {
    "Resident memory, with its children": (footprint.resident_mb, "MB", 5),
    "Descriptors": (footprint.descriptors, "", 0),
    "Entries in hash maps": (footprint.hash_entries, "", 0),
}
"""Each with its unit, and the growth that still counts as level."""


def _misdeeds(bench: Bench) -> Iterator[list[list[str]]]:
    """For each round, what each bad job is told. Its files are new each time, as after a rebuild."""
    folder, plugin = bench.folder(), bench.build(str(PROGRAMS / "plugin.c"), "-shared", "-fPIC", "-DCALLS=1")
    folder.chmod(0o755)
    for turn in itertools.count():
        for old in folder.iterdir():
            old.unlink()
        crowded = (tenants.crowded_library(folder, size, f"r{turn}x{size}") for size in (8200, 3000))
        yield [
            ["spin polls", "bad_body"],
            ["spin marks"],
            ["threads 4200", "sites 70000"],
            [*(f"map {path}" for path in (*crowded, tenants.large_library(folder), installed("cuda")))],
            [f"plugin {path}" for path in tenants.plugins(folder, plugin, 150)],
        ]


def run(bench: Bench) -> Iterator[Figure]:
    bench.scratch.chmod(0o755)
    flags = ("-fopenmp", f"-I{include()}")
    program = bench.build(str(PROGRAMS / "tenant.c"), *flags)
    program.parent.chmod(0o755)
    ranks = bench.build(str(PROGRAMS / "tenant.c"), *flags, "-DWITH_MPI", compiler="mpicc.mpich")
    profiles, job_ids = bench.scratch / "profiles", map(str, itertools.count(2))
    deadline, levels, calls = time.monotonic() + bench.size(600, 60), [], 0
    with (
        node() as there,
        running(*there, *as_user(_GOOD_UID), program, env={"SLURM_JOB_ID": "1"}) as good,
    ):
        tell(good, "")
        with serving(there, "--keep", "1", "--profile-dir", profiles) as served:
            for misdeeds in _misdeeds(bench):
                with ExitStack() as jobs:
                    for _ in range(2):
                        jobs.enter_context(running(*there, *mpirun("mpich", ranks)))
                    for lines in misdeeds:
                        job = next(job_ids)
                        line = (*there, *as_user(_BAD_UID), program)
                        bad = jobs.enter_context(running(*line, env={"SLURM_JOB_ID": job}))
                        until(lambda: served.total("processes", slurm_job=job))  # noqa: B023
                        tell(bad, *lines)
                        tell(good, "polls 20", "marks 20", "barriers 20")
                        calls += 20
                until(lambda: served.total("processes") == 1)
                time.sleep(_SETTLE_S)
                served.scrape()
                ours = procfs.with_descendants([served.exporter.pid])
                levels.append({name: gauge(ours) for name, (gauge, _, _) in _GAUGES.items()})
                if time.monotonic() > deadline and len(levels) >= 4:
                    break
            expect("the exporter's status", served.stop().status, 0)

    yield Figure("Jobs that came and went", len(list(profiles.glob("*/*/*.json"))) - 1)
    # The first rounds fill the caches, which are bounded.
    quarter = len(levels) // 4
    for name, (_, unit, level) in _GAUGES.items():
        second, last = (statistics.median(each[name] for each in part) for part in _quarters(levels, quarter))
        yield Figure(f"{name}: in the second quarter", second, unit)
        yield Figure(f"{name}: growth by the last quarter", last - second, unit, at_most=level)
    yield from _good_job(profiles / str(_GOOD_UID) / "1", calls)


def _quarters(levels: list[dict[str, float]], quarter: int) -> tuple[list[dict[str, float]], ...]:
    return levels[quarter : 2 * quarter], levels[-quarter:]


def _good_job(folder: Path, calls: int) -> Iterator[Figure]:
    [path] = folder.iterdir()
    profile = json.loads(path.read_text())
    [process] = profile["processes"]
    counts = [*(row["calls"] for row in process["functions"]), *passes(process).values()]
    expect("the well-behaved job's functions and regions", len(counts), 3)
    wrong = sum(abs(count - calls) for count in counts)
    yield Figure(f"The well-behaved job: calls missed or doubled, of {3 * calls:,}", wrong, at_most=0)
    marked = sum(not row["exact"] for row in process["functions"]) + len(inexact(process))
    yield Figure("The well-behaved job: rows marked, and calls lost", marked + sum(profile["lost"].values()), at_most=0)
