"""The live view's screens, drawn from made-up profiles and keys with no terminal."""

import re
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ebpf_trace.profile.gpus import Gpu, Xid
from ebpf_trace.profile.histogram import LATENCY
from ebpf_trace.profile.merge import fold
from ebpf_trace.profile.model import Finding, FunctionRow, InFlight, Kernel, Region
from ebpf_trace.views.grid import plain, width_of
from ebpf_trace.views.live import charts
from ebpf_trace.views.live.frame import Frame
from ebpf_trace.views.live.listings import listing
from ebpf_trace.views.live.loop import CPU_SHARE, Allowance
from ebpf_trace.views.live.screen import Feed, screen
from ebpf_trace.views.live.state import State, keys_in, press
from tests.made_up_jobs import SECOND, lead, nasty_stacks, process, profile, row, sampled, solver, taking_turns

DOWN, END = "\x1b[B", "\x1b[F"
NASTY = "[red]\x1b[2J\n\udcff漢字" * 9
ODD = replace(
    profile(
        process(
            FunctionRow(NASTY, NASTY, NASTY, calls=1, error_codes={NASTY: 1}, bytes_by_direction={NASTY: 1}),
            row("extremes", [0, 1 << 60], values=((0, 1), (41, 1))),
            comm=NASTY,
            seconds=0,
            timing=NASTY,
            in_flight=(InFlight("mpi", NASTY, None),),
            kernels=(Kernel(NASTY, 0, 0),),
            gpus=(Gpu(NASTY, 0, 1, NASTY, lowered_ns={NASTY: 1}, xids=(Xid(1 << 60, 0, 0),), lost=True),),
            regions=(Region(NASTY, 0, 0, ("absent",)),),
        ),
        process(pid=None, rank=70_000, world_size=80_000, host=NASTY),
        seconds=0,
        findings=(Finding(NASTY, NASTY),) * 9,
        notes=(NASTY, ""),
        lost={NASTY: 1},
    ),
    target=NASTY,
)
FRAMES = [None, *map(Frame, (profile(), solver(), solver(256), ODD, sampled(), nasty_stacks(NASTY)))]
FRAMES += map(Frame, (taking_turns(), taking_turns(40)))


def after(typed, frame, width=80):
    state = State()
    for key in keys_in(typed):
        state = press(state, key, listing(frame, state, width), 10)
    return state


def shown(of, typed="", width=80, height=24):
    frame = of if isinstance(of, Frame) else Frame(of)
    return "\n".join(map(plain, screen(Feed(frame), after(typed, frame, width), width, height)))


def names(text):
    return re.findall(r"^[ ▶]((?:MPI_|cu[A-Z]|GOMP_)\w+)", text, re.MULTILINE)


def pace(before, now, name):
    return Frame(profile(*now, seconds=12), Frame(profile(*before))).paces["mpi", name]


@settings(derandomize=True, deadline=None, max_examples=400, database=None)
@given(
    st.sampled_from(FRAMES),
    st.lists(st.sampled_from([*"0123456789?srtp/<m*[\t\r\x7f", DOWN, END, "\x1b[5~", "\x1b[D"]), max_size=6),
    st.integers(1, 12) | st.integers(1, 250),
    st.integers(1, 12) | st.integers(1, 70),
)
def test_any_keys_at_any_size_fill_the_screen_exactly_with_text(frame, keys, width, height):
    lines = screen(Feed(frame), after("".join(keys), frame, width), width, height)
    assert list(map(width_of, lines)) == [width] * height
    assert all(plain(line).isprintable() for line in lines)


def test_80_by_24_has_the_findings_above_the_table():
    text = shown(solver())
    assert re.search(r"4 ranks · cuda mpi omp · overhead ~0.4% · lost 0", text)
    assert text.index("Rank 2 arrives last") < text.index(" function ")
    assert re.search(r"function +calls/s +share +p50 +p99 +max +errors +latency\n", text)
    assert re.search(r"MPI_Allreduce +400 +37.0% .* [▁-▇]+\n", text)
    assert re.search(r"MPI_Test +~ +~800k +~6.7% ", text)
    assert re.search(r"MPI_Comm_rank +\+\* +0.8 +- +- +- +- +-\n", text)
    assert "~ sampled" in text
    assert "q quit" in text.splitlines()[-1]


def test_200_by_50_adds_bytes_and_the_other_panes():
    text = shown(solver(256), width=200, height=50)
    for part in ("bytes/s", "waiting by rank", "latency of MPI_Allreduce", "solver.c:88", "stencil<", "step/solve"):
        assert part in text


def test_what_is_missing_is_said():
    ranks = (process(row("MPI_Send"), pid=rank + 1, rank=rank, world_size=8192, timing="exits") for rank in range(128))
    job = profile(*ranks, lost={"table_full": 12}, notes=("libx.so is damaged",))
    for part in ("128 of 8,192 ranks", "lost 12", "overhead -", "2 notes"):
        assert part in shown(job)
    for part in ("table_full 12", "libx.so is damaged", "timed at the functions' exits"):
        assert part in shown(job, "2")


def test_rates_are_those_since_the_last_snapshot():
    before = process(row("MPI_Send", [SECOND // 100], 500, sized_bytes=500))
    now = process(row("MPI_Send", [SECOND // 100], 550, sized_bytes=900), seconds=12)
    launcher = process(pid=1)
    send = pace([before, launcher], [now, replace(launcher, observed_ns=12 * SECOND)], "MPI_Send")
    assert (send.calls_per_s, send.share, send.bytes_per_s) == (25, 0.25, 200)


@pytest.mark.parametrize("polling", [False, True])
@pytest.mark.parametrize("age_s", [5, None])
def test_a_hung_job_does_not_look_idle(age_s, polling):
    def hung(seconds):
        age_ns = age_s and (age_s + seconds - 10) * SECOND
        polls = [row("MPI_Wait", category="poll", spin_ns=(seconds - 6) * SECOND)] * polling
        return process(*polls, seconds=seconds, in_flight=(InFlight("mpi", "MPI_Wait", age_ns, polling=polling),))

    assert pace([hung(10)], [hung(12)], "MPI_Wait").share == 1


def test_a_long_call_is_not_counted_again_when_it_returns():
    before = process(in_flight=(InFlight("mpi", "MPI_Recv", 8 * SECOND),))
    assert pace([before], [process(row("MPI_Recv", [9 * SECOND]), seconds=12)], "MPI_Recv").share == 0.5


def test_folding_a_process_changes_no_rate():
    ended = process(row("MPI_Send", [SECOND], 7), pid=101, ended=True)
    now = process(row("MPI_Send", [SECOND], 2), seconds=12)
    send = pace([process(row("MPI_Send", [SECOND])), ended], [now, fold([ended])], "MPI_Send")
    assert (send.calls_per_s, send.share) == (0.5, 0.5)


def test_sort_reverse_and_filter():
    job = solver()
    assert names(shown(job))[:2] == ["MPI_Allreduce", "GOMP_parallel"]
    assert names(shown(job, "s")) == sorted(names(shown(job)), key=str.casefold)
    assert names(shown(job, "sss"))[:2] == ["MPI_Test", "MPI_Isend"]
    assert "calls/s▼" in shown(job, "sss")
    by_p50 = names(shown(job, "sssssr"))
    assert (by_p50[0], by_p50[-1]) == ("MPI_Test", "MPI_Comm_rank"), "unknowns come last"
    assert names(shown(job, "/CU\r")) == ["cuMemcpyHtoD", "cuLaunchKernel"]
    assert names(shown(job, "/mpi_*ll\r")) == ["MPI_Waitall"]
    assert "Nothing matches 'q'" in shown(job, "/q")
    assert len(names(shown(job, "/q\r\x1b"))) == 8


def test_the_cursor_scrolls_and_follows_its_function():
    rows = [row(f"MPI_F{number}", [SECOND // (number + 1)]) for number in range(60)]
    assert "▶MPI_F59 " in shown(profile(process(*rows)), END)
    state = after(DOWN, Frame(profile(process(*rows))))
    later = Frame(profile(process(row("MPI_New", [9 * SECOND]), *rows)))
    assert any(plain(line).startswith("▶MPI_F1 ") for line in screen(Feed(later), state, 80, 24))


@pytest.mark.parametrize(
    ("typed", "pattern"),
    [
        ("2", r"straggler +Rank 2 arrives last"),
        ("3", r"\n▶2 +4713 +~14% "),
        ("4", r"MPI_Allreduce +2.00 ms +ranks 0-1, 3 +3 +- +solver.c:88"),
        ("5", r"MPI_Isend +halo\+0x4f +- +16,000"),
        ("6", r"12,000 .* void stencil<double, 3>"),
        ("7", r"step/solve .* 53% MPI_Allreduce\n parallel solver.c:61 .* balance 75%"),
        ("/Isend\r\r", r"(?s)calls 16,000 .* latency ─.* size ─.*<= 64.0 KiB +16,000 ━"),
        ("0", r"9 0 communicators\n\n No call on a communicator"),
        ("?", r"Reverse the order"),
        ("p", r"PAUSED"),
    ],
)
def test_panes(typed, pattern):
    assert re.search(pattern, shown(solver(), typed))


def test_the_time_pane_starts_on_the_late_rank_beside_the_median():
    text = shown(sampled(), "9", width=100)
    assert "\n rank 2 " in text
    assert re.search(r"\n waiting +~5% +~5% +━+ +~55%\n user +~85% +~85% +━+╸? +~35%\n", text)
    assert "preempted: backup (PID 912) had its CPU 14 for ~400 ms" in text
    assert re.search(r"\n build_lists +~70.0% +~7.00 s +user +neigh.c:212 75%, :215 25%\n", text)
    assert shown(sampled(), "3\r") == shown(sampled(), "9")
    assert shown(sampled(), "3\r\r") == shown(sampled(), "3")
    assert re.search(r"(?s)\n rank 3 .* build_lists +~20.0% ", shown(sampled(), "9" + DOWN))


def test_the_time_pane_tells_now_from_overall():
    before = profile(process(rank=0, thread_times=lead(user=10)))
    now = profile(process(rank=0, seconds=12, thread_times=lead(user=10, io=2)), seconds=12)
    assert re.search(r"\n user +0% +~83% .*\n I/O +~100% +~17% ", shown(Frame(now, Frame(before)), "9"))


def test_the_time_pane_of_a_run_without_samples_says_so():
    assert "Its time has not been sampled" in shown(solver(), "9")


def test_the_site_under_the_cursor_has_its_callers():
    assert re.search(r"callers of MPI_Allreduce at solver.c:88 ─+\n ~75% from residual \(", shown(sampled(), "5"))
    assert "▶MPI_Allreduce" in shown(sampled(), "5/energy\r")
    assert "callers of" not in shown(solver(), "5")


def test_an_overhead_above_the_budget_points_to_its_reason():
    job = profile(process(row("MPI_Send"), seconds=1, overhead=0.05), seconds=1, max_overhead=0.02)
    assert "overhead ~5.0% (why: press 2)" in shown(job)
    assert "may overspend by 60 ms" in shown(job, "2", width=120)


def test_the_straggler_stands_out_among_256_ranks_without_colour():
    text = shown(solver(256), "3")
    strip = "".join(re.findall(r"^ +\d+((?: [▁-▇]{8}){8})$", text, re.MULTILINE)).replace(" ", "")
    assert len(strip) == 256
    assert [rank for rank, glyph in enumerate(strip) if glyph < "▄"] == [2]
    assert "least ~14% rank 2" in text


def test_ranks_that_share_a_cell_show_the_one_that_waits_least():
    lines, per_cell = charts.heat_strip([(rank, 0.0 if rank == 5000 else 1.0) for rank in range(8192)], 80, 8)
    assert (per_cell, len(lines)) == (16, 8)
    assert "".join(map(plain, lines)).count("▁") == 1


def test_a_job_read_from_prometheus():
    """Coarse buckets and no extremes, in an entry for each host that is no process."""
    coarse = FunctionRow("mpi", "MPI_Send", calls=9, total_ns=SECOND, latency=((LATENCY.index(4096), 9),))
    hosts = [process(coarse, pid=None, host=host, seconds=0) for host in "ab"]
    ranks = [process(pid=None, host=host, rank=rank, world_size=2) for rank, host in enumerate("ab")]
    job = profile(*hosts, *ranks)
    assert re.search(r"(?s)on 2 hosts.*\n 2 ranks · mpi.*MPI_Send +1.8 +10.0% +3.97 us +3.97 us +- +- ", shown(job))
    assert re.search(r"\n 1 +b +- ", shown(job, "3"))


def test_a_failed_snapshot_is_shown_over_the_last_good_one():
    text = "\n".join(map(plain, screen(Feed(Frame(solver()), 15, "no answer\nIs it up?"), State(), 80, 24)))
    for part in ("no answer Is it up?", "every 15 s", "MPI_Allreduce"):
        assert part in text


def test_one_slow_call_in_a_million_shows_and_bins_add_up():
    buckets = ((10, 10**6), (200, 1))
    assert plain(charts.sparkline(buckets, (10, 200), 8)) == "▇      ▁"
    rows = charts.histogram_rows(buckets, LATENCY, str, 60, 7)
    assert sum(int(line[1][0].replace(",", "")) for line in rows) == 10**6 + 1


def test_keys_are_decoded():
    assert keys_in("q\x1b[A\x1bOB\x1b[6~\x1b[1;5Pé\x00\x1b") == ["q", "up", "down", "page down", "é", "escape"]


@pytest.mark.parametrize(("cpu_s", "settled_s"), [(0.005, 1), (0.3, 0.3 / CPU_SHARE)])
def test_dear_snapshots_are_taken_less_often(cpu_s, settled_s):
    allowance = Allowance(1)
    assert allowance.wait_after(0.2) == 1, "a slow start is forgiven"
    assert [allowance.wait_after(cpu_s) for _ in range(5)][-1] == pytest.approx(settled_s)
