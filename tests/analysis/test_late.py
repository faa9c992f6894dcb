"""Who is late, and when, on made-up histories."""

import random
from dataclasses import replace

import pytest

from ebpf_trace.analysis.efficiency import waiting_ranks
from ebpf_trace.analysis.findings import with_findings
from ebpf_trace.profile.communicators import Communicator, runs_of
from ebpf_trace.profile.histogram import LATENCY, SIZE
from ebpf_trace.profile.history import History
from ebpf_trace.profile.jobs import jobs_of
from ebpf_trace.profile.model import CommunicatorTime, Peer, PeerWait, Stints, ThreadTime
from tests.profile.made_up import ns, process, profile, row

BEGIN_MS = 1_700_000_000_000


def history(percents, slice_ms=500, end_ms=None, **states):
    start_ms = end_ms - len(percents) * slice_ms if end_ms else BEGIN_MS
    return History(start_ms, slice_ms, (100,) * len(percents), tuple(percents), states)


def rank(number, percents, slice_ms=500, name="MPI_Waitall", calls=100, states=None, sleeps=True, **fields):
    """`percents` is its time in MPI, slice by slice. It has too few samples for a cause."""
    seconds, inside = len(percents) * slice_ms / 1000, sum(percents) * slice_ms / 100_000
    fields |= {"active_ns": ns(seconds), "communicating_ns": ns(inside)}
    work = {"sleep_ns" if sleeps else "user_ns": ns(seconds - inside)}
    fields |= {"thread_times": (ThreadTime("lead", 1, 10, waiting_ns=ns(inside), **work),)}
    fields |= {"history": history(percents, slice_ms, **states or {})}
    return process(number, row(name, inside, calls, "point-to-point"), seconds=seconds, **{"ended": True} | fields)


def findings(*ranks, recent=False):
    return with_findings(profile(*ranks), recent).findings


def job(late_percents, others_percents, **fields):
    return [rank(n, late_percents if n == 2 else others_percents, **fields) for n in range(4)]


def test_a_stretch_has_its_start_and_its_end():
    (ongoing,) = findings(*job([2] * 40, [2] * 25 + [52] * 15))
    assert ongoing.text.startswith("Rank 2 arrives last since ") and "until" not in ongoing.evidence
    assert ongoing.evidence["since"] == BEGIN_MS / 1000 + 12.5
    (past,) = findings(*job([2] * 40, [2] * 10 + [52] * 15 + [2] * 15))
    assert " for 7.5 s: " in past.text
    assert (past.evidence["since"], past.evidence["until"]) == (BEGIN_MS / 1000 + 5, BEGIN_MS / 1000 + 12.5)


def test_bursts_have_their_period_and_steady_lateness_is_said_to_be_so():
    (bursts,) = findings(*job([2] * 40, [2, 2, 2, 2, 2, 2, 80, 80] * 5))
    assert "arrives last about every 4.0 s" in bursts.text
    (steady,) = findings(*job([2] * 40, [14] * 40))
    assert steady.text.endswith("It has been so for all 20 s traced.") and "since" not in steady.evidence


def test_ranks_that_compute_may_differ_as_their_cpus_do():
    assert findings(*job([2] * 40, [14] * 40, sleeps=False)) == ()
    assert findings(*job([2] * 40, [24] * 40, sleeps=False))
    assert findings(*job([2] * 40, [2] * 30 + [52] * 10, sleeps=False))


def test_a_serial_section_is_no_fault():
    ranks = job([2] * 40, [2] * 20 + [100] * 8 + [2] * 12, sleeps=False)
    assert findings(*ranks)
    served = (replace(each, functions=(row("MPI_Bcast", 4 * (each.rank != 2), 2),)) for each in ranks)
    assert findings(*served) == ()


def a_day_old(late_seconds, ago_seconds=0):
    ranks = job([5] * 42, [5] * 42, slice_ms=2_048_000, ended=False)
    end_ms = ranks[0].history.end_ms
    tail = [35] * 2 * late_seconds + [5] * 2 * ago_seconds
    recent = [history([5] * 64 if n == 2 else [5] * (64 - len(tail)) + tail, end_ms=end_ms) for n in range(4)]
    return [replace(each, recent=own) for each, own in zip(ranks, recent, strict=True)], end_ms / 1000


@pytest.mark.parametrize("recent", [True, False])
@pytest.mark.parametrize("seconds", [5, 20, 32])
def test_a_change_of_seconds_is_named_in_a_job_that_has_run_for_a_day(seconds, recent):
    ranks, now = a_day_old(seconds)
    (late,) = findings(*ranks, recent=recent)
    assert (late.ranks, late.evidence["since"]) == ((2,), now - seconds)


def test_a_change_is_not_dated_back_by_a_trifle():
    ranks, now = a_day_old(32)
    ranks[2] = replace(ranks[2], history=history([4] * 42, 2_048_000))
    (late,) = findings(*ranks, recent=True)
    assert " or earlier: " in late.text and "traced" not in late.text and late.evidence["since"] == now - 32


def test_one_rank_without_a_history_hides_no_change():
    ranks, _ = a_day_old(5)
    (late,) = findings(*ranks[:3], replace(ranks[3], history=None, recent=None), recent=True)
    assert late.ranks == (2,)


def test_a_root_that_starves_many_ranks_is_late():
    (late,) = findings(rank(0, [0] * 40, calls=1500), *(rank(n, [98] * 40) for n in range(1, 16)))
    assert late.ranks == (0,)


def test_a_number_in_a_ranks_name_makes_no_other_program():
    (late,) = findings(*(replace(each, comm=f"worker{each.rank}") for each in job([2] * 40, [60] * 40)))
    assert late.ranks == (2,)


def test_nodes_whose_clocks_differ_do_not_take_turns():
    phases = [10] * 4 + [90] * 4
    assert findings(*(rank(n, (phases * 6)[n // 2 * 4 :][:40], host=f"n{n // 2}") for n in range(4))) == ()


def test_findings_about_now_forget_what_is_over():
    assert findings(*a_day_old(10, ago_seconds=8)[0], recent=True) == ()
    ranks = job([2] * 40, [60] * 25 + [2] * 15, ended=False)
    assert findings(*ranks) and not findings(*ranks, recent=True)


def test_the_cause_of_a_recent_change_is_that_of_its_stretch():
    ranks, _ = a_day_old(10)
    threads = (ThreadTime("lead", 1, 2_000_000, user_ns=ns(80_000), waiting_ns=ns(4000)),)

    def with_states(each):
        user = tuple(100 - percent for percent in ranks[0].recent.communicating)
        io = tuple(95 - percent if each.rank == 2 else 0 for percent in user)
        return replace(each, thread_times=threads, recent=replace(each.recent, states={"user": user, "io": io}))

    (late,) = findings(*map(with_states, ranks), recent=True)
    assert late.cause == "io" and "it waits for I/O for 30% of its time" in late.text


def test_two_of_many_ranks_that_are_late_in_turn_are_an_imbalance():
    own = {3: [2] * 20 + [60] * 20, 6: [60] * 20 + [2] * 20}
    (turns,) = findings(*(rank(n, own.get(n, [60] * 40)) for n in range(8)))
    assert (turns.kind, turns.ranks) == ("imbalance", (3, 6))
    assert turns.evidence["cost"] == pytest.approx(0.58)


@pytest.mark.parametrize("seed", range(30))
def test_noise_is_no_finding(seed):
    chance = random.Random(seed)
    common = [chance.randrange(10, 60) for _ in range(40)]
    ranks = (rank(n, [percent + chance.randrange(-5, 6) for percent in common]) for n in range(chance.randrange(2, 17)))
    assert findings(*ranks) == ()


def with_sampled_waits(number, shares, chance):
    """Twelve samples in each slice stand in for the probes."""
    percents = [round(sum(chance.random() < share for _ in range(12)) / 0.12) for share in shares]
    own = rank(number, percents, slice_ms=125)
    threads = (replace(own.thread_times[0], samples=12 * len(shares)),)
    return replace(own, functions=(row("MPI_Test", 0.01, category="poll", sampled=True),), thread_times=threads)


@pytest.mark.parametrize("seed", range(20))
def test_samples_show_long_turns_and_invent_none(seed):
    chance = random.Random(seed)
    share, ranks = chance.choice((0.1, 0.3, 0.5)), chance.choice((2, 8, 64))
    balanced = findings(*(with_sampled_waits(n, [share] * 60, chance) for n in range(ranks)))
    assert "imbalance" not in [each.kind for each in balanced]
    halves = [0] * 30 + [0.3] * 30
    (turns,) = findings(with_sampled_waits(0, halves, chance), with_sampled_waits(1, halves[::-1], chance))
    assert (turns.kind, turns.ranks) == ("imbalance", (0, 1))


def test_a_pipeline_that_fills_and_drains_is_healthy():
    assert findings(*(rank(n, [100] * 3 * n + [0] * 31 + [100] * (9 - 3 * n)) for n in range(4))) == ()


def test_a_first_stage_that_waits_only_for_the_pipeline_to_drain_takes_no_turns():
    ranks = [rank(n, [100] * n + [0] * 12 + [15 * (n > 0)] * 3 + [100] * (3 - n)) for n in range(4)]
    ranks[0] = replace(ranks[0], functions=(row("MPI_Finalize", 1.5, 1, "other"),))
    assert "imbalance" not in [each.kind for each in findings(*ranks)]


def test_a_late_rank_is_not_hidden_by_one_whose_message_is_taken_first():
    from_each = tuple(PeerWait("mpi", n, 100, ns({1: 12, 2: 7.5}.get(n, 0.01))) for n in range(1, 7))
    percents = {n: 2 if n in (2, 5) else 40 for n in range(1, 7)}
    workers = (rank(n, [own] * 40, peer_waits=(PeerWait("mpi", 0, 100, ns(own / 5)),)) for n, own in percents.items())
    (late,) = findings(rank(0, [98] * 40, calls=600, peer_waits=from_each), *workers)
    assert late.ranks == (2, 5)


def test_blame_goes_through_a_master_that_collects_every_result():
    master = rank(0, [98] * 40, calls=600, peer_waits=(PeerWait("mpi", None, 600, ns(19.6), wildcard=True),))
    percents = {n: 2 if n == 3 else 40 for n in range(1, 6)}
    workers = (rank(n, [own] * 40, peer_waits=(PeerWait("mpi", 0, 100, ns(own / 5)),)) for n, own in percents.items())
    (late,) = findings(master, *workers)
    assert late.ranks == (3,)


def test_a_wrong_usual_length_of_stints_neither_hides_a_rank_nor_blames_one():
    def stints(long, long_s, excess_s, all_s):
        return Stints(False, 100 - long, ns(all_s - long_s)), Stints(True, long, ns(long_s), ns(excess_s))

    own = [stints(20, 4, 2, 12)] * 3 + [stints(2, 0.4, 0.2, 12), stints(20, 4, 2, 12), stints(80, 8, 7, 10)]
    (turns,) = findings(*(rank(n, [40 if n < 5 else 50] * 40, stints=each) for n, each in enumerate(own)))
    assert (turns.kind, turns.ranks) == ("imbalance", (0, 1, 2, 3, 4))


def test_small_differences_among_many_ranks_do_not_add_up_to_turns():
    def barriers(long):
        return (
            replace(
                row("MPI_Barrier", 4, 400, min_ns=1000), latency=LATENCY.of([1000] * (400 - long) + [ns(0.02)] * long)
            ),
        )

    assert findings(*(replace(rank(n, [20] * 40), functions=barriers(187 if n else 200)) for n in range(16))) == ()


def test_a_long_pipeline_that_fills_between_slices_is_healthy():
    stages = (
        [100] * (n // 2) + [60 * (n % 2)] + [2] * 11 + [60 * (1 - n % 2)] + [100] * (3 - n // 2) for n in range(8)
    )
    assert findings(*(rank(n, percents) for n, percents in enumerate(stages))) == ()


def test_a_network_that_is_sometimes_slow_for_all_is_not_taking_turns():
    barriers = row("MPI_Barrier", 10, 200, min_ns=1000)
    barriers = replace(barriers, latency=LATENCY.of([1000, ns(0.1)] * 100))
    assert findings(*(replace(rank(n, [50] * 40), functions=(barriers,)) for n in range(4))) == ()


def stage(number, percent, sent):
    waits = (PeerWait("mpi", number - 1, sent, ns(percent / 5)),) if number else ()
    return rank(number, [percent] * 40, peers=(Peer("mpi", number + 1, sent, 8),) * (number < 4), peer_waits=waits)


def test_blame_goes_to_the_slow_stage_and_not_to_those_that_run_ahead_or_pass_the_wait_on():
    (late,) = findings(stage(0, 0, 300), stage(1, 0, 300), stage(2, 0, 100), stage(3, 66, 100), stage(4, 66, 100))
    assert late.ranks == (2,)


def on(percent, *members_of_each):
    share_ns = ns(percent / 5 / len(members_of_each))
    communicators = (Communicator(7, runs_of(members), len(members)) for members in members_of_each)
    return tuple(CommunicatorTime(each, 100, share_ns, 100, share_ns) for each in communicators)


def coupled(percents, **fields):
    halves = (range(3), range(3, 6))
    return [
        rank(n, [percent] * 40, communicators=on(percent, halves[n // 3], range(6)), **fields)
        for n, percent in enumerate(percents)
    ]


def test_coupled_models_are_judged_each_by_itself():
    assert findings(*coupled([2, 2, 2, 50, 50, 50])) == ()
    assert [late.ranks for late in findings(*coupled([30, 2, 30, 70, 70, 70]))] == [(1,)]


def test_a_communicator_for_each_node_hides_no_slow_node():
    (late,) = findings(*(replace(each, host=f"n{each.rank // 3}") for each in coupled([2, 2, 2, 50, 50, 50])))
    assert late.text.startswith("Ranks 0-2 on n0 arrive last")


def test_a_rank_that_nobody_waits_for_is_not_late():
    workers = [rank(n, [30] * 40, communicators=on(30, range(3))) for n in range(3)]
    assert findings(*workers, rank(3, [0] * 40, calls=1)) == ()


def test_the_whole_wait_comes_first():
    others = [process(n, row("MPI_Send", 2), row("MPI_Wait", 3), row("MPI_Allreduce", 4.7)) for n in (1, 2)]
    (late,) = findings(process(0, row("MPI_Send", 0.1)), *others)
    assert late.text.endswith("the other 2 ranks wait 97% of their time, 47% in MPI_Allreduce.")


def test_balance_within_and_between_nodes():
    ranks = (rank(n, [percent] * 40, host=f"n{n // 2}") for n, percent in enumerate([0, 20, 50, 50]))
    (pop,) = with_findings(profile(*ranks)).efficiency
    assert (pop.balance_within_nodes, pop.balance_between_nodes) == pytest.approx((0.9, 0.7 / 0.9))


def test_a_receive_that_always_waits_is_no_transfer():
    receives = row("MPI_Recv", 8, category="point-to-point", sized_bytes=800)
    (only,) = jobs_of(profile(process(0, receives), process(1, row("MPI_Send", 0.001, category="point-to-point"))))
    assert waiting_ranks(only)[0].for_others_ns > ns(7.9)


def test_a_service_threads_function_is_no_part_of_the_wait():
    own = rank(0, [80] * 40)
    (only,) = jobs_of(profile(replace(own, functions=(*own.functions, row("MPI_Recv", 20, 1, "point-to-point")))))
    assert waiting_ranks(only)[0].by_function == {"MPI_Waitall": ns(16), "MPI_Recv": 0}


def test_transfer_is_the_fastest_call_of_each_size():
    small, large = SIZE.index(8), SIZE.index(1 << 20)

    def receiving(number, seconds, large_ns):
        times = {
            "min_ns": 1000,
            "sized_bytes": 100 << 20,
            "sizes": ((small, 100), (large, 100)),
            "fastest": ((small, 1000), (large, large_ns)),
        }
        calls = row("MPI_Recv", seconds, 200, "point-to-point", **times)
        return process(number, replace(calls, latency=LATENCY.of([1000, large_ns] * 100)))

    (only,) = jobs_of(profile(receiving(0, 2.0001, ns(0.02)), receiving(1, 5, ns(0.04))))
    first, second = waiting_ranks(only)
    assert (first.transfer_ns, first.for_others_ns, second.for_others_ns) == pytest.approx((2e9, 0, 3e9), abs=1e6)
