"""Each rank's split of time, as series."""

import random
from dataclasses import replace

import pytest

from ebpf_trace.profile.model import Neighbour, ThreadTime
from ebpf_trace.profile.stacks import STATES
from tests.made_up_jobs import SECOND, process, profile, row
from tests.prometheus_server import check_metrics, total
from tests.views.test_metrics import CALLS, Exporter, assert_none_fell, greedy, launched, owner

STATE, OTHERS = "rank_state_seconds_total", "rank_other_threads_seconds_total"


def thread(role="lead", samples=100, faults=0, **seconds):
    times = {f"{state}_ns": round(time * SECOND) for state, time in seconds.items()}
    return ThreadTime(role, None, samples, **times, page_faults=faults)


def rank(*threads, **fields):
    return process(row("MPI_Send"), **{"rank": 0, "thread_times": threads} | fields)


def states(found, name=STATE, **labels):
    return {state: time for state in STATES if (time := total(found, name, state=state, **labels))}


def with_splits(ranks, late=None):
    """As a plain MPI job has them: a busy main thread, and a service thread."""
    service = thread("other", sleep=10, kernel=0.01)
    return [
        replace(each, thread_times=(thread(user=9, waiting=1 if each.rank == late else 5), service)) for each in ranks
    ]


def split_ranks(found, **labels):
    """The ranks that have a split. None may have only a part of one."""
    ranks = {int(dict(has)["rank"]) for name, has in found if "samples" in name and has >= set(labels.items())}
    shown = [has for name, has in found if name.endswith(STATE) and has >= set(labels.items())]
    assert len(shown) == len(STATES) * len(ranks)
    return ranks


@pytest.mark.standard
def test_a_rank_has_its_states_and_faults_and_no_neighbours_name():
    lead = thread(waiting=1, user=2, kernel=3, preempted=4, throttled=5, io=6, sleep=7, faults=30)
    neighbours = (Neighbour(912, "backup", 14, 3 * SECOND), Neighbour(913, "sibling", 14, SECOND, same_job=True))
    busy = rank(lead, thread("worker", user=8, sleep=1, faults=4), thread("other", sleep=28), neighbours=neighbours)
    found = Exporter().scrape(busy)
    assert states(found, rank="0") == dict(zip(STATES, range(1, 8), strict=True))
    assert states(found, OTHERS, rank="0") == {"user": 8, "sleep": 1}
    names = ("rank_samples_total", "rank_page_faults_total", "rank_preempted_by_job_seconds_total")
    assert [total(found, name, rank="0") for name in names] == [100, 34, 1]
    text = Exporter().text(profile(busy))
    check_metrics(text)
    assert not any(word in text for word in ("backup", "sibling", "912", '"14"'))


def test_a_rank_that_was_not_sampled_has_no_split():
    found = Exporter().scrape(rank())
    assert split_ranks(found) == set() and total(found, "folded", what="split") == 0


@pytest.mark.parametrize("seed", range(5))
def test_revised_splits_never_fall_and_still_add_up(seed):
    draw, exporter, before = random.Random(seed), Exporter(), {}
    for seconds in range(100, 160):
        user, kernel = (share * seconds + draw.uniform(-3, 3) for share in (0.5, 0.2))
        found = exporter.scrape(rank(thread(user=user, kernel=kernel, waiting=seconds - user - kernel)))
        assert_none_fell(before, found)
        assert total(found, STATE) == pytest.approx(seconds, abs=1e-6)
        before = found
    assert states(found) == pytest.approx({"user": 79.5, "kernel": 31.8, "waiting": 47.7}, abs=6)


@pytest.mark.parametrize("age_s", [5, 1000], ids=["a younger thread", "one as old"])
def test_a_new_lead_thread_is_followed_at_once(age_s):
    exporter = Exporter()
    exporter.scrape(rank(thread(sleep=1000, samples=1000)))
    exporter.scrape(rank(thread(user=age_s, samples=age_s)))
    found = exporter.scrape(rank(thread(user=age_s + 1, io=9, samples=age_s + 10)))
    assert states(found) == {"sleep": 1000, "user": 1, "io": 9} and total(found, "rank_samples_total") == 1010


def test_the_split_counts_on_in_the_next_step_and_is_not_counted_twice_for_a_new_rank():
    exporter = Exporter()
    exporter.scrape(rank(thread(user=10)))
    assert states(exporter.scrape(rank(thread(user=1, io=2), pid=101))) == {"user": 11, "io": 2}

    exporter, ranked = Exporter(), launched(1, row("MPI_Send"), thread_times=(thread(user=12),))
    exporter.scrape(replace(ranked, rank=None, labels={"user": "ann"}, thread_times=(thread(user=10),)))
    assert states(exporter.scrape(ranked), rank="0") == {"user": 2}


def test_a_node_of_128_ranks_and_40_functions_has_every_split():
    found = Exporter().scrape(*with_splits(greedy(1, functions=40)))
    assert split_ranks(found) == set(range(128))
    assert total(found, CALLS, function="other") is None and total(found, "folded") == total(
        Exporter().scrape(*greedy(1, functions=40)), "folded"
    )


@pytest.mark.parametrize("ranks", [128, 256])
def test_splits_take_no_room_from_other_series_and_the_late_rank_keeps_its_own(ranks):
    plain = Exporter().scrape(*greedy(1, ranks=ranks))
    found = Exporter().scrape(*with_splits(greedy(1, ranks=ranks), late=ranks - 1))
    assert [key for key in plain if found[key] != plain[key]] == [("ebpf_trace_folded", frozenset({("what", "split")}))]
    shown = split_ranks(found)
    assert ranks - 1 in shown and 50 < len(shown) == ranks - total(found, "folded", what="split") < ranks


def test_users_share_the_room_and_ended_ranks_give_way():
    many = with_splits(each for job in (1, 2, 3, 4) for each in greedy(job, ranks=64, functions=1))
    few = with_splits(rank(pid=number, rank=number, **owner(9, uid=2000)) for number in range(40))
    ended = with_splits(greedy(5, uid=3000, ranks=8, functions=1, ended=True))
    found = Exporter().scrape(*ended, *many, *few)
    assert len(split_ranks(found, slurm_job="9")) == 40 and split_ranks(found, slurm_job="5") == set()
    counts = [len(split_ranks(found, slurm_job=job)) for job in "1234"]
    assert 20 < min(counts) <= max(counts) <= min(counts) + 1 < 64
