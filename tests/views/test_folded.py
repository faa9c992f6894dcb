import re

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from ebpf_trace.errors import TraceError
from ebpf_trace.views.folded import to_folded
from tests.made_up_jobs import own, process, profile, sampled, solver, with_stacks


def test_a_line_is_a_stack_its_state_and_microseconds_over_all_ranks():
    times_us = {stack: int(time) for stack, time in map(str.split, to_folded(sampled()).splitlines())}
    assert times_us["main;step;build_lists"] == 9_000_000
    assert times_us["[no_callers];build_lists"] == 4_000_000
    assert times_us["main;dump;fsync;[io]"] == 980_000
    assert times_us["main;energy;sum_all;PMPI_Allreduce;[waiting]"] == 1_500_000
    assert sum(times_us.values()) == 40_000_000


def test_time_with_no_place_is_kept():
    assert to_folded(profile(with_stacks(process(rank=0), ([], "sleep", 2)))) == "[unknown];[sleep] 2000000\n"


@settings(derandomize=True, deadline=None, database=None)
@given(st.text(st.characters(codec="utf-8") | st.sampled_from("; \n\r\t\u2028\x85(:<"), max_size=30))
@example("")
@example("a;b 7\nc")
def test_no_name_adds_a_frame_a_count_or_a_line(name):
    [line] = to_folded(profile(with_stacks(process(rank=0), ([own("main"), own(name)], "user", 1)))).splitlines()
    assert re.fullmatch(r"main;[^;\s]+ 1000000", line) and line.isprintable()


def test_a_profile_without_stacks_is_an_error():
    with pytest.raises(TraceError, match="no stacks"):
        to_folded(solver())
