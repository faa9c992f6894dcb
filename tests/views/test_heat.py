"""Heat maps of ranks against time, from made-up histories."""

import re
import time
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ebpf_trace.analysis.heat import heat_map
from ebpf_trace.profile.history import History
from ebpf_trace.views import clock
from ebpf_trace.views.html.page import to_html
from ebpf_trace.views.live.frame import Frame
from tests.made_up_jobs import START, history, process, profile, row, taking_turns
from tests.views.test_html import Page
from tests.views.test_screen import shown


@pytest.fixture(autouse=True)
def india(monkeypatch):
    """A zone that is no whole number of hours from UTC. START is 03:43:20 there."""
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "IST-5:30")
        time.tzset()
        yield
    time.tzset()


def ranks(*histories, recents=()):
    made = [process(row("MPI_Send"), pid=9 + rank, rank=rank, history=each) for rank, each in enumerate(histories)]
    return [replace(each, recent=recents[each.rank]) for each in made] if recents else made


def test_slices_of_other_starts_and_lengths_line_up():
    job = ranks(history([10, 30, 50, 70]), history([40, None], slice_ms=1000), history([90], start_s=1.5))
    fine, coarse = heat_map(job, 3, 4), heat_map(job, 3, 3)
    assert [band.shares for band in fine.bands] == [(0.1, 0.3, 0.5, 0.7), (0.4, 0.4, None, None), (None,) * 3 + (0.9,)]
    assert [band.shares for band in coarse.bands] == [(0.2, 0.6), (0.4, None), (None, 0.9)]


def test_a_share_is_of_the_time_that_the_rank_was_active():
    begun_late = History(int(START * 1000), 500, (40, 100), (20, 50))
    assert heat_map(ranks(begun_late, begun_late), 2, 2).bands[0].shares == (0.5, 0.5)


any_history = st.builds(
    lambda start_ms, slice_ms, pairs: History(start_ms, slice_ms, *(zip(*pairs, strict=True) if pairs else ((), ()))),
    st.integers(0, 2**45) | st.integers(0, 9000),
    st.integers(1, 2**40) | st.sampled_from([125, 500]),
    st.lists(st.tuples(st.integers(0, 100), st.integers(0, 100)), max_size=64),
)


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(st.lists(any_history, max_size=6), st.integers(1, 4), st.integers(2, 70), st.booleans())
def test_any_histories_fit_the_bounds_and_can_be_drawn(histories, bands, columns, recent):
    if found := heat_map(ranks(*histories), bands, columns, recent):
        assert len(found.bands) <= bands and {len(band.shares) for band in found.bands} == {found.columns}
        assert found.columns <= columns
        assert all(0 <= share <= 1 for band in found.bands for share in band.shares if share is not None)
    job = profile(*ranks(*histories))
    assert ("Ranks against time" in to_html(job)) == bool(found) == ("waiting, last" in shown(job, "3"))


def test_ticks_are_round_local_times():
    def labels(seconds):
        return [label for _, label in clock.ticks(int(START * 1000), int((START + seconds) * 1000), 4)]

    assert labels(30) == ["03:43:20", "03:43:30", "03:43:40"]
    assert labels(3 * 3600) == ["04:00", "05:00", "06:00"]
    assert labels(36 * 3600) == ["Wed 12:00", "Thu 00:00", "Thu 12:00"]


def test_the_live_map_shows_who_was_late_when_without_colour():
    text = shown(taking_turns(), "3")
    for rank in range(4):
        assert f"\n {rank} {'▅' * 15 * rank}{'▁' * 15}{'▅' * 15 * (3 - rank)} " in text
    assert re.search(r"\n   └03:43:20 {11}└03:43:30 {11}└03:43:40\n", text)


def test_a_short_change_in_a_long_run_shows_in_the_last_half_minute():
    day = history([70] * 60, slice_ms=1_024_000)
    calm, late = (history([70] * 50 + [share] * 10, start_s=61_410) for share in (70, 0))
    frame = Frame(profile(*ranks(day, day, recents=(calm, late))))
    assert f" 1 {'▅' * 50}{'▁' * 10}" in shown(frame, "3")
    assert "whole run" in shown(frame, "3t") and "▁▁" not in shown(frame, "3t")
    assert "The last half minute:" in to_html(frame.profile)


def test_the_page_has_a_tooltip_for_each_cell_of_a_small_job():
    texts = Page(to_html(taking_turns())).texts
    assert {"rank 2 at 03:43:35: 5%", "rank 0 at 03:43:35: 70%", "03:43:40"} <= set(texts)


def test_one_rank_of_4096_that_is_late_for_a_while_shows_and_is_named():
    job = taking_turns(4096, late=(None,) * 9 + (2731,))
    rows = re.findall(r"^ +(\d+-\d+) ([▁-▇]+)(.*)$", shown(job, "3"), re.MULTILINE)
    assert [each for each in rows if "▁" in each[1] or each[2]] == [("2560-3071", "▅" * 54 + "▁" * 6, " ◀2731")]
    page = to_html(job)
    assert [text for text in Page(page).texts if "◀" in text] == ["◀ rank 2731"]
    assert len(page) < 300_000
