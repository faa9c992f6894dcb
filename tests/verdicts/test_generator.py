"""The mix of jobs, and what a fault costs by a job's own clock."""

from dataclasses import replace

import pytest

from benchmarks.verdicts.board import Board, Step
from benchmarks.verdicts.cost import read_clock, replay
from benchmarks.verdicts.jobs import DECK, INNER_CAUSES, KINDS, OUTER_CAUSES, Job, job_of, kind_of

JOBS = [job_of(seed) for seed in range(1000, 1400)]
MS = 1_000_000


def seen(key, *families):
    return {getattr(job, key) for job in JOBS if not families or job.family in families}


def test_a_seed_always_gives_the_same_job():
    assert [job_of(job.seed) for job in JOBS[:20]] == JOBS[:20]


def test_any_200_seeds_have_every_kind_and_are_a_third_healthy():
    for first in range(len(DECK)):
        kinds = [kind_of(seed) for seed in range(first, first + 200)]
        assert set(kinds) == set(KINDS)
        assert sum(kind.startswith("healthy/") for kind in kinds) >= 200 / 3


def test_the_jobs_vary():
    assert seen("library") == {"openmpi", "mpich", "shmem", "libgomp", "libomp", "torch"}
    assert {job.calls for job in JOBS if job.library == "torch"} == {"no-workers", "loader", "slow-loader"}
    assert (min(seen("ranks")), max(seen("ranks"))) == (2, 16)
    assert seen("cause", "straggler") == {*INNER_CAUSES, *OUTER_CAUSES}
    assert seen("mode", "hang") == {"started", "visited", "afterwards"}
    for family in ("healthy", "straggler"):
        assert seen("pattern", family) >= {"collectives", "halo", "pipeline", "grid", "rounds", "coupled", "polling"}
        assert seen("mode", family) == {"started", "attached", "visited"}


def test_a_fault_is_planted_only_where_it_holds_others_up():
    for job in JOBS:
        if job.family == "healthy":
            assert (job.late, job.extra_us, job.fault) == ((), 0, "none"), job
        elif job.family in ("straggler", "imbalance"):
            assert job.extra_us > 0 and job.onset < job.steps and set(job.late) <= set(job.workers), job
            assert (len(job.late) > len(job.workers) / 2) == (job.family == "imbalance"), job
            assert len(job.late) * job.stretch <= job.steps, job


def test_no_more_ranks_spin_than_two_cores_hold():
    assert max(job.ranks for job in JOBS if job.spins) == 2


def job(pattern="collectives", ranks=2, **keys):
    return Job(0, "straggler/always", "openmpi", pattern, "", ranks, **keys)


def test_delays_overlap_where_ranks_wait_only_for_neighbours():
    far_apart = {rank: [1 + 9 * (rank == 0), 1 + 9 * (rank == 3)] for rank in range(6)}
    assert replay(job("collectives"), far_apart) == 20
    assert replay(job("halo"), far_apart) == 11
    assert replay(job("halo"), {rank: [1 + 9 * (rank == 0), 1 + 9 * (rank == 5)] for rank in range(6)}) == 20


def test_a_pipeline_fills_and_then_keeps_the_pace_of_its_slowest_stage():
    assert replay(job("pipeline"), {0: [1] * 5, 1: [3] * 5, 2: [1] * 5}) == 1 + 5 * 3 + 1


def board_of(*ranks, origin=0):
    """Each rank is a list of (work, planted part) in ms, and all meet after every step."""
    board, now_ns = Board(origin=origin), 0
    for number, step in enumerate(zip(*ranks, strict=True)):
        for rank, (work, planted) in zip(board.rank, step, strict=False):
            rank.step[number] = Step(work * MS, planted * MS, now_ns + work * MS)
            rank.steps += 1
        now_ns += max(step)[0] * MS
    return board


def test_the_cost_is_the_share_of_the_run_that_the_fault_adds():
    board = board_of([(10, 0)] * 4, [(10, 0), (10, 0), (10, 0), (50, 40)])
    assert read_clock(job(), board).cost == pytest.approx(40 / 80)
    board.origin = 2
    assert read_clock(job(), board).cost == pytest.approx(40 / 60)


def test_a_fault_that_a_slower_rank_hides_costs_nothing():
    clock = read_clock(job(), board_of([(30, 0)] * 4, [(20, 10)] * 4))
    assert (clock.cost, clock.unplanted) == (0, pytest.approx(10 / 30))


def test_work_before_finalize_counts():
    board = board_of([(10, 0)] * 3, [(10, 0)] * 3)
    board.rank[1].tail_ns = 10 * MS
    assert read_clock(job(), board).cost == pytest.approx(0.25)


def test_a_cause_from_outside_is_measured_against_the_other_ranks():
    throttled = job(ranks=3, cause="throttled", late=(2,))
    board = board_of([(10, 0)] * 2, [(10, 0)] * 2, [(40, 0)] * 2)
    assert read_clock(throttled, board).cost == pytest.approx(0.75)
    assert read_clock(replace(throttled, onset=1), board).cost == pytest.approx(0.375)
