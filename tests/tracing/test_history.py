import random

import pytest

from ebpf_trace.profile.history import MOST_SLICES
from ebpf_trace.profile.model import Process
from ebpf_trace.tracing.read.rank_history import RankHistory
from ebpf_trace.tracing.read.slices import Slices
from ebpf_trace.tracing.sample.attribution import Meaning

S = 10**9
MEANINGS = {
    "call": Meaning("waiting", 1, 0),
    "libc": Meaning("user", 0.8, 0.8),
    "libgomp": Meaning("user", 1, 0),
    "own": Meaning("user", 0, 0),
}


@pytest.mark.parametrize("seed", range(20))
def test_slices_that_grow_stay_few_and_lose_nothing(seed):
    chance, slices = random.Random(seed), Slices(125, grows=True)
    start = now = chance.randrange(2**60)
    total = 0
    for _ in range(200):
        length = chance.randrange(1, 10 ** chance.randrange(6, 13))
        slices.add(now, now + length, {"all": length, "half": length / 2})
        now, total = now + length, total + length
    assert MOST_SLICES // 2 <= slices.count <= MOST_SLICES
    assert (slices.first, slices.first + slices.count - 1) == (start // slices.slice_ns, (now - 1) // slices.slice_ns)
    assert sum(slices["half"]) == pytest.approx(total / 2)
    assert list(slices["all"][1:-1]) == pytest.approx([slices.slice_ns] * (slices.count - 2))


def test_a_day_old_history_still_shows_its_last_seconds():
    history = RankHistory()
    history.add_probed(0, 86_400 * S, 86_400 * S, 0, blind=False)
    history.add_probed(86_400 * S, 86_405 * S, 5 * S, 4 * S, blind=False)
    rank = history.added_to(Process(1, "app"), MEANINGS, brief=False)
    assert (rank.active_ns, rank.communicating_ns) == pytest.approx((86_405 * S, 4 * S))
    assert rank.recent.communicating[-9:-1] == (80,) * 8 and not any(rank.recent.communicating[:-11])
    assert len(rank.history.active) <= MOST_SLICES and rank.history.start_ms % rank.history.slice_ms == 0


def blind_for_the_second_half(first_ns, second_ns):
    history = RankHistory()
    history.add_probed(0, 2 * S, 2 * S, S, blind=False)
    history.add_probed(2 * S, 4 * S, 2 * S, 0, blind=True)
    history.add_sampled(0, 2 * S, first_ns.items())
    history.add_sampled(2 * S, 4 * S, second_ns.items())
    return history


def test_the_sampler_fills_in_while_the_probes_are_off_and_tells_mpi_from_openmp():
    rest = {"own": 0.5 * S, "libgomp": 0.5 * S}
    history = blind_for_the_second_half({"call": S, **rest}, {"libc": S, **rest})
    rank = history.added_to(Process(1, "app"), MEANINGS, brief=False)
    assert rank.communicating_ns == pytest.approx(1.8 * S, rel=0.02)
    assert (rank.history.states["user"][5], rank.history.communicating[-5]) == (25, 40)


def test_a_call_that_both_saw_counts_once():
    history = RankHistory()
    history.add_probed(0, 4 * S, 4 * S, 1.6 * S, blind=True)
    history.add_sampled(0, 4 * S, [("libc", 2 * S), ("own", 2 * S)])
    assert history.added_to(Process(1, "app"), MEANINGS, brief=True).communicating_ns == pytest.approx(1.6 * S)


def test_time_that_nobody_saw_gives_no_history():
    assert blind_for_the_second_half({}, {}).added_to(Process(1, "app"), MEANINGS, brief=False).active_ns is None
