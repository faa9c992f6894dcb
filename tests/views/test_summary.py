import io
import os
import re
import subprocess
import sys
from dataclasses import replace

import pytest

from ebpf_trace.errors import TraceError
from ebpf_trace.profile.model import Finding, FunctionRow, InFlight, Kernel, Location, ParallelRegion, Peer, Region
from ebpf_trace.views.grid import plain, width_of
from ebpf_trace.views.summary import print_summary, summary_lines
from tests.made_up_jobs import SECOND, process, profile, row, solver


def summary(of):
    file = io.StringIO()
    print_summary(of, file)
    return file.getvalue()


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


def test_names_are_whole_in_a_pipe_and_fitted_on_a_terminal():
    long = "ns::" * 60 + "f"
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
