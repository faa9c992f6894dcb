"""Under `serve`, one job misbehaves. The well-behaved job beside it must stay exact."""

import json
import os
import signal
import sys
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from tests import harness
from tests.cluster import tenants
from tests.cluster.nodes import as_user, serving, tell
from tests.harness import until
from tests.regions.marked import include, inexact, passes

pytestmark = pytest.mark.kernel
CALLS = "call_duration_seconds_count"
ALICE, BOB = 61001, 61002
GOOD, BAD = "1", "2"
either_user = pytest.mark.parametrize("bad_uid", [BOB, pytest.param(ALICE, marks=pytest.mark.slow)])


class SharedNode:
    def __init__(self, node, program, folder, stack):
        self.node, self._stack = node, stack
        self.program, self.folder = program, folder

    def start(self, job, uid):
        line = (*self.node, *as_user(uid), self.program)
        process = self._stack.enter_context(harness.running(*line, env={"SLURM_JOB_ID": job, "HOME": "/"}))
        tell(process, "")
        return process

    @contextmanager
    def serving(self, *options, **more):
        with serving(self.node, "--profile-dir", self.folder / "profiles", *options, **more) as served:
            yield served
            assert served.stop().status == 0, served.said()

    def profile(self, job):
        [path] = self.folder.glob(f"profiles/*/{job}/*.json")
        return json.loads(path.read_text())

    def rows(self, job):
        [process] = self.profile(job)["processes"]
        return {row["name"]: row for row in process["functions"]}

    def assert_exact(self, **calls):
        assert {name: (row["calls"], row["exact"]) for name, row in self.rows(GOOD).items()} == {
            name: (count, True) for name, count in calls.items()
        }
        profile = self.profile(GOOD)
        assert not any(profile["lost"].values()) and len(profile["notes"]) == 1, profile["notes"]


@pytest.fixture
def shared(node, build, public):
    with ExitStack() as stack:
        yield SharedNode(node, build("tenant.c", "-fopenmp", f"-I{include()}"), public, stack)


def open_files(process):
    paths = []
    for link in Path(f"/proc/{process.pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            paths.append(os.readlink(link))
    return paths


def stopped_parser(served, library):
    for child in psutil.Process(served.process.pid).children(recursive=True):
        with suppress(psutil.Error, OSError):
            if child.uids().real and str(library) in open_files(child):
                child.send_signal(signal.SIGSTOP)
                return child


def await_probes(job, library):
    [process] = psutil.Process(job.pid).children()  # of nsenter
    until(lambda: harness.changed_bytes(process.pid, library.name))


@pytest.mark.parametrize(
    ("step", "words"),
    [
        ("read.entries.EntryBuilder.entry", "could not be read in full"),
        pytest.param("attach.attacher.Attacher._probe_file", "could not be probed", marks=pytest.mark.slow),
        pytest.param("follow.inspection.Inspector._with_plans", "could not be probed", marks=pytest.mark.slow),
    ],
)
def test_an_unforeseen_error_in_one_process_costs_a_note(shared, step, words):
    """The error is injected: the step fails whenever its arguments mention Bob."""
    module, owner, method = step.rsplit(".", 2)
    program = shared.folder / "faulty.py"
    program.write_text(
        f"from ebpf_trace.tracing.{module} import {owner} as owner\n"
        "from ebpf_trace.cli.main import main\n"
        f"real = owner.{method}\n"
        f"owner.{method} = lambda self, *given: 1 / 0 if 'uid={BOB}' in repr(given) else real(self, *given)\n"
        "raise SystemExit(main())\n"
    )
    good, bad = shared.start(GOOD, ALICE), shared.start(BAD, BOB)
    with shared.serving(command=(sys.executable, program)) as served:
        tell(bad, "barriers 3")
        tell(good, "barriers 20")
        assert served.total(CALLS, slurm_job=GOOD) == 20
        served.await_words(f"{words} (ZeroDivisionError")
        bad.communicate()
    shared.assert_exact(GOMP_barrier=20)


def test_a_body_address_with_its_top_bit_set(shared):
    good, bad = shared.start(GOOD, ALICE), shared.start(BAD, BOB)
    with shared.serving() as served:
        tell(bad, "bad_body")
        tell(good, "barriers 20")
        assert served.total(CALLS, slurm_job=BAD, function="GOMP_parallel") == 1
        bad.communicate()
        until(lambda: list(shared.folder.glob(f"profiles/*/{BAD}/*.json")))
    shared.assert_exact(GOMP_barrier=20)
    [region] = shared.profile(BAD)["processes"][0]["parallel_regions"]
    assert region["site"]["offset"] >> 63


def test_a_stack_that_cannot_be_read_holds_up_no_other_job(shared):
    """A stack on a hung file server does the same. Only root may make another process wait for a userfaultfd."""
    good, bad = shared.start(GOOD, ALICE), shared.start(BAD, 0)
    with shared.serving() as served:
        tell(bad, "freeze")
        tell(good, "barriers 20")
        assert served.total(CALLS, slurm_job=GOOD) == 20
    shared.assert_exact(GOMP_barrier=20)


@either_user
def test_a_job_that_polls_is_sampled_alone(shared, build, bad_uid):
    shared.program = build("tenant.c", "-fopenmp", f"-I{include()}", "-DWITH_MPI", compiler="mpicc.mpich")
    good, bad = shared.start(GOOD, ALICE), shared.start(BAD, bad_uid)
    with shared.serving() as served:
        tell(bad, "spin polls")
        until(lambda: served.total("inexact", slurm_job=BAD, function="MPI_Iprobe", reason="sampled"))
        tell(good, "polls 200")
        tell(bad, "calm")
    shared.assert_exact(MPI_Iprobe=200)
    assert shared.rows(BAD)["MPI_Iprobe"]["sampled"]


def test_a_frequent_marker_stops_only_its_own_jobs_regions(shared):
    good, bad = shared.start(GOOD, ALICE), shared.start(BAD, BOB)
    with shared.serving() as served:
        tell(good, "marks 10")
        tell(bad, "spin marks")
        served.await_words("too often for the budget")
        tell(good, "marks 100", "barriers 1")
        tell(bad, "calm")
    shared.assert_exact(GOMP_barrier=1)
    [calm], [hot] = (shared.profile(job)["processes"] for job in (GOOD, BAD))
    assert (passes(calm), inexact(calm), inexact(hot)) == ({"step": 110}, set(), {"step"})
    assert any("too often" in note for note in shared.profile(BAD)["notes"])


@either_user
@pytest.mark.parametrize(
    ("limit", "greed", "reason"),
    [
        (("--max-threads", "40"), ["threads 60"], "threads_full"),
        (("--max-rows", "8"), ["barriers 1", "polls 1", *(f"query {name}" for name in tenants.QUERIES)], "table_full"),
        (("--max-rows", "50"), ["sites 500"], "details_full"),
    ],
    ids=["threads", "rows", "details"],
)
def test_one_job_cannot_fill_a_table(shared, limit, greed, reason, bad_uid):
    good, bad = shared.start(GOOD, ALICE), shared.start(BAD, bad_uid)
    with shared.serving("--exact", *limit):
        tell(bad, *greed)
        tell(good, "threads 2", "barriers 5")
    shared.assert_exact(GOMP_barrier=7)
    assert sum(site["calls"] for site in shared.profile(GOOD)["processes"][0]["call_sites"]) == 7
    assert shared.profile(BAD)["lost"][reason] > 0


def test_one_user_cannot_fill_a_table_with_many_jobs(shared):
    good, crowd = shared.start(GOOD, ALICE), [shared.start(str(job), BOB) for job in range(10, 16)]
    with shared.serving("--exact", "--max-threads", "40") as served:
        for bad in crowd:
            tell(bad, "threads 40")
        tell(good, "threads 2", "barriers 5")
        assert served.total(CALLS, user=str(BOB)) < 40
    shared.assert_exact(GOMP_barrier=7)


@pytest.mark.slow
def test_what_a_job_held_is_free_again_when_it_has_ended(shared):
    with shared.serving("--exact", "--max-threads", "40", "--max-rows", "50") as served:
        counted = []
        for job in map(str, range(10, 13)):
            bad = shared.start(job, BOB)
            until(lambda: served.total("processes", slurm_job=job))  # noqa: B023
            tell(bad, "sites 500", "threads 60")
            bad.communicate()
            until(lambda: list(shared.folder.glob(f"profiles/*/{job}/*.json")))  # noqa: B023
            until(lambda: not any("pidfd" in path for path in open_files(served.exporter)))
            [process] = shared.profile(job)["processes"]
            counted.append((shared.rows(job)["GOMP_barrier"]["calls"], sum(s["calls"] for s in process["call_sites"])))
    assert counted == [(529, 150 + 1)] * 3  # The job's share of the details, and the site that its row holds.


@pytest.mark.slow
def test_libraries_with_thousands_of_names_leave_function_numbers_for_others(shared):
    good, bad = shared.start(GOOD, ALICE), shared.start(BAD, BOB)
    with shared.serving("--exact") as served:
        for size in (8200, 8000, 3500, 2000):
            library = tenants.crowded_library(shared.folder, size, f"a{size}")
            tell(bad, f"map {library}")
            await_probes(bad, library) if size == 3500 else served.await_words(f"{library} cannot be traced")
        later = shared.start("3", ALICE)
        library = tenants.crowded_library(shared.folder, 900, "later")
        tell(later, f"map {library}")
        await_probes(later, library)
        later.communicate()
        tell(good, "barriers 5")
        bad.communicate("barriers 1\n")

        # Three more that each need half of the numbers fit only if those of ended jobs are freed.
        for tag in "bcd":
            until(lambda: not any("libnccl" in path for path in open_files(served.exporter)))
            library, again = tenants.crowded_library(shared.folder, 3500, tag), shared.start("4", BOB)
            tell(again, f"map {library}")
            await_probes(again, library)
            again.communicate()
    shared.assert_exact(GOMP_barrier=5)
    assert "a job's share of 8,192 functions" in " ".join(shared.profile(BAD)["notes"])


@pytest.mark.slow
def test_unloaded_plugins_are_closed(shared, build):
    good, bad = shared.start(GOOD, ALICE), shared.start(BAD, BOB)
    plugins = tenants.plugins(shared.folder, build("plugin.c", "-shared", "-fPIC", "-DCALLS=1"), 150)
    with shared.serving("--exact") as served:
        tell(bad, *(f"plugin {path}" for path in plugins))
        tell(good, "barriers 5")
        until(lambda: not any("libplugin" in path for path in open_files(served.exporter)))
    shared.assert_exact(GOMP_barrier=5)
    assert shared.rows(BAD)["GOMP_barrier"]["calls"] == 150


@either_user
def test_a_file_is_parsed_without_privileges_and_holds_up_no_other_job(shared, bad_uid):
    good, hot, bad = shared.start(GOOD, ALICE), shared.start("3", ALICE), shared.start(BAD, bad_uid)
    library = tenants.large_library(shared.folder)
    os.chown(library, bad_uid, bad_uid)
    with shared.serving() as served:
        tell(bad, f"map {library}")
        parser = until(lambda: stopped_parser(served, library))
        status = Path(f"/proc/{parser.pid}/status").read_text()
        assert set(parser.uids()) == {bad_uid} and "CapPrm:\t0000000000000000" in status
        assert not any("bpf" in path for path in open_files(parser))

        tell(hot, "spin polls")
        until(lambda: served.total("inexact", slurm_job="3", reason="sampled"))
        tell(hot, "calm")
        shared.start("4", ALICE)
        until(lambda: served.total("processes", slurm_job="4"))
        tell(good, "barriers 5")
        parser.kill()
        served.await_words(f"{library} cannot be traced")
    shared.assert_exact(GOMP_barrier=5)


@pytest.mark.slow
def test_a_process_whose_files_outlast_the_wait_at_the_start_is_announced_and_exact(shared):
    good, bad = shared.start(GOOD, ALICE), shared.start(BAD, BOB)
    library = tenants.large_library(shared.folder)
    tell(bad, f"map {library}")
    with shared.serving(wait=False) as served:
        parser = until(lambda: stopped_parser(served, library))
        served.await_words("ebpf-trace: tracing")
        until(lambda: served.total("processes", slurm_job=GOOD))
        assert "still being read" in served.said() and "at the start have been read" not in served.said()
        parser.send_signal(signal.SIGCONT)
        served.await_probes()
        tell(good, "barriers 5")
        tell(bad, "barriers 3")
    shared.assert_exact(GOMP_barrier=5)
    assert [(row["calls"], row["exact"]) for row in shared.rows(BAD).values()] == [(3, True)]
