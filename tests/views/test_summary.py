import io
import os
import re
import subprocess
import sys
from dataclasses import replace

import pytest

from ebpf_trace.errors import TraceError
from ebpf_trace.profile.model import (
    Finding,
    FunctionRow,
    InFlight,
    Kernel,
    Location,
    Neighbour,
    ParallelRegion,
    Peer,
    Region,
)
from ebpf_trace.tracing.budget.policy import BURST_NS
from ebpf_trace.views.grid import plain, width_of
from ebpf_trace.views.summary import print_summary, summary_lines
from tests.made_up_jobs import SECOND, nasty_stacks, process, profile, row, sampled, solver


def summary(of, all_rows=False):
    file = io.StringIO()
    print_summary(of, file, all_rows)
    return file.getvalue()


def section(text, title):
    """A section's lines, each as its cells. The first two are the title and the heading."""
    [block] = (block for block in text.split("\n\n") if block.startswith(title))
    return [re.split(r"  +", line.strip()) for line in block.splitlines()]


def fields(text, function):
    """A function's line of the table, by column. Its mark is under the empty title."""
    heading, line = (
        next(line for line in text.splitlines() if line.startswith(f"{s} ")) for s in ("function", function)
    )
    titles, cells = (re.split(r"  +", line) for line in (heading, line))
    mark = cells.pop(1) if set(cells[1]) <= set("~+*") else ""
    return dict(zip(titles, cells, strict=False)) | {"": mark}


def test_findings_come_first_and_then_each_section():
    text = summary(solver())
    starts = ("Rank 2 arrives last", "Parallel efficiency", "function ", "Calls in flight", "Call sites", "Kernels")
    places = [text.index(f"\n{start}") for start in (*starts, "Parallel regions", "Regions", "Peers")]
    assert places == sorted(places)
    assert re.search(r"step/solve .* 53% MPI_Allreduce", text)
    assert "estimated overhead 0.4% (budget 2%), lost 0" in text
    assert "cuMemcpyHtoD returned CUDA_ERROR_X (12 times)" in text


def test_a_plain_job_gets_only_its_table():
    sends = row("MPI_Send", [SECOND // 100], 100, errors=0, sized_bytes=80_000)
    text = summary(profile(process(sends), process(sends, pid=101)))
    assert len(text.splitlines()) == 5
    wanted = {"calls": "200", "share": "10.0%", "total": "2.00 s", "p50": "10.0 ms", "errors": "0", "bytes": "156 KiB"}
    assert fields(text, "MPI_Send").items() >= wanted.items()


def test_estimates_stand_apart_from_counts():
    test = fields(summary(solver()), "MPI_Test")
    assert (test[""], test["calls"], test["est. calls"], test["share"]) == ("~", "40,000", "~8.00M", "~6.7%")
    assert "\n~ sampled" in summary(solver())


def test_unknown_is_a_dash():
    text = summary(
        profile(process(FunctionRow("mpi", "MPI_Send", calls=5, exact=False, sized_bytes=8, unsized_calls=1)))
    )
    send = fields(text, "MPI_Send")
    assert send[""] == "+*"
    assert {send[title] for title in ("share", "total", "self", "p50", "p99", "max", "errors", "bytes")} == {"-"}
    assert "estimated overhead -, lost -" in text
    assert "not timed (5 in all)" in text


def test_what_is_missing_is_said():
    ranks = (process(row("MPI_Send"), pid=rank + 1, rank=rank, world_size=8192, timing="exits") for rank in range(128))
    text = summary(profile(*ranks, lost={"table_full": 1200, "too_deep": 0}, notes=("libx.so is damaged",)))
    assert "128 of 8,192 ranks" in text
    assert "Lost: table_full 1,200\n" in text
    assert "In 128 processes, calls are timed at the functions' exits" in text
    assert "Note: libx.so is damaged" in text


def test_a_call_that_never_returned_has_its_share_and_no_latency():
    waiting = InFlight("mpi", "MPI_Recv", 9 * SECOND, peer=1, tag=7, site=Location(file="/s/halo.c", line=17))
    text = summary(profile(process(rank=0, in_flight=(waiting,), ended=True)))
    assert fields(text, "MPI_Recv").items() >= {"calls": "0", "share": "90.0%", "p50": "-"}.items()
    assert re.search(r"MPI_Recv +9.00 s +rank 0 +1 +from rank 1, tag 7 +halo.c:17 +never returned", text)


def test_how_well_openmp_is_used():
    region = row("GOMP_parallel", [SECOND], 8, lib="omp", category="parallel")
    barrier = row("GOMP_barrier", [SECOND], 4, lib="omp", category="barrier")
    bodies = (ParallelRegion(Location(function="main"), 8, 8 * SECOND, (8 * SECOND, 4 * SECOND)),)
    text = summary(profile(process(region, barrier, parallel_regions=bodies)))
    assert "\nOpenMP: serial fraction 20%, at barriers 25%\n" in text
    assert re.search(r"\nmain +8 +8.00 s +80.0% +2 +75%", text)


def test_long_sections_say_how_much_they_show():
    peers = tuple(Peer("shmem", rank, 1, rank, inbound=True) for rank in range(1, 40))
    text = summary(profile(process(rank=0, peers=(*peers, Peer("mpi", None, 1, 999)))))
    assert "Peers (10 of 40)" in text
    assert re.search(r"rank 0 +unmapped +mpi .*\nrank 39 +rank 0 +shmem", text)


def test_each_rank_has_its_split_and_a_stranger_on_its_cpu():
    job = sampled()
    crowded = replace(job.processes[1], neighbours=(Neighbour(9, "cron", 3, 2 * SECOND), Neighbour(8, "x", 3, 9, True)))
    _, heading, *rows = section(summary(replace(job, processes=(crowded, job.processes[2]))), "Time by rank")
    assert heading == ["who", "observed", "waiting", "user", "preempted", "I/O", "mostly in"]
    assert rows == [
        ["rank 1", "10.0 s", "~55%", "~35%", "~5%", "~5%", "build_lists"],
        ["cron (PID 9) had its CPU 3 for ~2.00 s"],
        ["rank 2", "10.0 s", "~5%", "~85%", "~5%", "~5%", "build_lists"],
    ]


def test_many_ranks_are_their_extremes_and_median():
    waits = [(7 * rank) % 41 + 1 for rank in range(41)]
    job = profile(*(process(row("MPI_Wait", [s * SECOND // 10]), pid=n, rank=n) for n, s in enumerate(waits)))
    title, _, *rows = section(summary(job), "Time by rank")
    assert title == ["Time by rank (7 of 41, by waiting)"]
    assert [cells[-1] for cells in rows] == [f"{share}.0%" for share in (1, 2, 3, 21, 39, 40, 41)]
    named = {cells[1]: cells[0] for cells in rows if len(cells) == 4}
    assert named == {role: f"rank {waits.index(share)}" for role, share in (("least", 1), ("median", 21), ("most", 41))}
    assert len(section(summary(job, all_rows=True), "Time by rank")) == 2 + 41
    assert section(summary(sampled(40)), "Time by rank")[2][:2] == ["rank 2", "late"]


def test_a_functions_least_and_greatest_rank():
    bound = {"sampled": True, "exact": False}
    job = profile(
        process(row("MPI_Recv", [SECOND], 2), row("MPI_Send", [SECOND]), row("MPI_Test", [9], **bound), rank=0),
        process(row("MPI_Recv", [SECOND], 3), row("MPI_Send", [SECOND], 2), pid=1, rank=1),
        process(row("MPI_Recv", [SECOND]), pid=2, rank=2, in_flight=(InFlight("mpi", "MPI_Recv", 4 * SECOND),)),
    )
    receive, send, test = section(summary(job), "Least and greatest")[2:]
    assert receive == ["MPI_Recv", "2.00 s", "rank 0", "3.00 s", "5.00 s", "rank 2", "1 to 3"]
    assert send == ["MPI_Send", "0 ns", "rank 2", "1.00 s", "2.00 s", "rank 1", "0 to 2"]
    assert (test[3], test[5], test[6]) == ("-", ">9 ns", "-"), "lower bounds name no rank"


def test_own_code_and_the_callers_of_a_wrapper():
    text = summary(sampled())
    code = section(text, "Time in the program's own code")
    assert code[2] == ["build_lists", "~32.5%", "~13.0 s", "user", "neigh.c:212 75%, :215 25%"]
    assert code[-1] == ["2 more, each under 0.1%"]
    assert section(text, "Call sites")[3:] == [
        ["~75% from residual (solver.c:60) < step < main"],
        ["~25% from energy (solver.c:70) < main"],
    ]


def test_a_run_without_samples_has_the_waiting_that_probes_measured():
    text = summary(solver())
    assert section(text, "Time by rank")[:2] == [["Time by rank"], ["who", "observed", "waiting"]]
    assert "own code" not in text and "% from" not in text


def test_small_rows_are_one_line_unless_they_matter():
    small = (row("MPI_Comm_rank", times=3), row("MPI_Wtime", [10], 4))
    kept = (row("MPI_Bcast", errors=1), row("MPI_Test", exact=False), row("mine", lib="app"))
    job = profile(process(row("MPI_Send", [SECOND]), *small, *kept))
    text = summary(job)
    assert "\n2 more, each under 0.1% (7 calls; see --all-rows): MPI_Comm_rank, MPI_Wtime\n" in text
    assert [f"\n{each.name} " in text for each in (*small, *kept)] == [False] * 2 + [True] * 3
    assert fields(summary(job, all_rows=True), "MPI_Wtime")["calls"] == "4"
    assert fields(summary(profile(process(*small))), "MPI_Wtime")["calls"] == "4", "with no large row, none is folded"


def test_cxx_names_are_short_unless_two_would_look_alike():
    names = ("void md::Pair<double>::compute(int, int) const", "md::add(int)", "md::add(double)")
    text = summary(profile(process(*(row(name, lib="app") for name in names))))
    assert {cells[0] for cells in section(text, "function")[1:]} == {"md::Pair::compute", *names[1:]}
    assert section(summary(solver()), "Kernels")[2][-1] == "stencil"


@pytest.mark.parametrize(
    ("overhead", "budget", "words"),
    [
        (0.05, 0.02, f"may overspend by {BURST_NS // 10**6} ms, so that short runs stay exact"),
        (0.25, 0.02, "180 ms over budget"),
        (0.25, None, "--exact records every call"),
        (0.019, 0.02, ""),
        (0.019, None, ""),
    ],
)
def test_an_overhead_above_the_budget_is_explained_on_the_next_line(overhead, budget, words):
    job = profile(process(row("MPI_Send"), overhead=overhead, seconds=1), max_overhead=budget)
    _, facts, why, *_ = summary(job).splitlines()
    assert "estimated overhead" in facts
    assert words in why and bool(why) == bool(words) and len(why) <= 100


def test_the_tracers_own_cpu_time_is_not_blamed_on_the_probes():
    job = profile(process(row("MPI_Send"), overhead=0.06, tracer_overhead=0.05, seconds=10), max_overhead=0.02)
    assert "includes 5.0% for the tracer's own CPU time" in summary(job).splitlines()[2]


@pytest.mark.parametrize("job", [solver(), sampled(), sampled(40), nasty_stacks("x\n\x1b" * 70)])
def test_every_line_fits_100_columns(job):
    lines = list(summary_lines(replace(job, notes=("a long note " * 20,)), 100))
    assert max(map(width_of, lines)) <= 100
    assert all(plain(line).isprintable() for line in lines)


def test_names_are_whole_in_a_pipe_and_fitted_on_a_terminal():
    long = "long_" * 50 + "f"
    job = profile(process(row(long), kernels=(Kernel(long, 1, 1),)))
    assert summary(job).count(long) == 2
    assert max(map(width_of, summary_lines(job, 80))) <= 80
    assert any("800,000" in plain(line) for line in summary_lines(profile(process(row(long, times=800_000))), 80))


def test_names_stay_text():
    nasty = "[bold]\x1b[2J\n\udcff"
    job = profile(process(row(nasty), regions=(Region(nasty, 1, 1),)), findings=(Finding("x", nasty),), notes=(nasty,))
    text = summary(replace(job, target=nasty, host=nasty, lost={nasty: 1}))
    assert text.count(r"[bold]\x1b[2J\n\udcff") == 7
    assert text.replace("\n", "").isprintable()


def test_an_empty_profile():
    assert "No calls were recorded." in summary(profile())


def test_an_encoding_that_lacks_a_name():
    file = io.TextIOWrapper(io.BytesIO(), "ascii")
    print_summary(profile(process(row("größe"))), file)
    assert b"gr??e" in file.buffer.getvalue()


@pytest.mark.parametrize("connect", [os.pipe, os.openpty])
def test_a_reader_that_has_gone_is_no_failure(connect, pytestconfig):
    theirs, ours = connect()
    os.close(theirs)
    code = "import sys, ebpf_trace.views.summary as s, tests.made_up_jobs as j; s.print_summary(j.solver(), sys.stdout)"
    result = subprocess.run(
        [sys.executable, "-c", code], stdout=ours, stderr=subprocess.PIPE, cwd=pytestconfig.rootpath
    )
    os.close(ours)
    assert (result.returncode, result.stderr) == (0, b"")


def test_a_full_disk_is_one():
    with open("/dev/full", "w") as full, pytest.raises(TraceError, match="No space left"):
        print_summary(solver(), full)


def test_sampled_functions_with_no_call_seen_are_one_line():
    unseen = (FunctionRow("omp", name, 0, sampled=True, exact=False) for name in ("GOMP_barrier", "GOMP_single"))
    job = profile(process(row("GOMP_parallel", [SECOND], lib="omp"), *unseen))
    assert "\n2 more were sampled, and no call was seen: GOMP_barrier, GOMP_single\n" in summary(job)
    assert fields(summary(job, all_rows=True), "GOMP_single")["calls"] == "0"
