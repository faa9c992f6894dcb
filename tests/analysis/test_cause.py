"""The cause and the culprit, on ranks whose time is given. tests/answers/test_causes.py plants them in real jobs."""

from dataclasses import replace

import pytest

from ebpf_trace.analysis.cause import cause_of, judge
from ebpf_trace.analysis.efficiency import Waiting
from ebpf_trace.analysis.shares import Shares
from ebpf_trace.profile.model import Neighbour
from ebpf_trace.profile.stacks import STATES, Frame
from tests.made_up_jobs import SECOND, own, process, with_stacks

MAIN, MEMCPY = own("main", 1), Frame("memcpy", "libc.so.6")
USUAL = ((MAIN, own("relax", 10)), "user", 3), ((MAIN, own("pack", 20), MEMCPY), "user", 1)


def rank(number, *more, **fields):
    """Ten seconds: the usual work, these further rows, and waiting for the rest."""
    waiting = ((MAIN,), "waiting", 6 - sum(seconds for _, _, seconds in more))
    return with_stacks(process(rank=number, **fields), *USUAL, *more, waiting)


def cause(*late, lateness=0.5):
    found = cause_of(
        *([Waiting(each, 10**10, 0, {}, False) for each in part] for part in (late, [rank(7), rank(8)])), lateness, None
    )
    return found and (found.name, found.text)


def judged(own, typical, samples):
    none = dict.fromkeys(STATES[1:], 0)
    return judge(process(), *(Shares(none | lead, none, 0, samples, 1, True) for lead in (own, typical)), 0.2)[0]


def test_a_function_that_takes_longer_is_named_with_the_line_that_grew():
    late = rank(0, ((MAIN, own("relax", 12)), "user", 4.5))
    assert cause(late) == ("compute", "it spends 2.5 times as long in `relax` (solver.c:12)")


@pytest.mark.parametrize("function", ["relax", "stamp"])
def test_stacks_from_before_the_lateness_name_no_function(function):
    earlier = rank(0, ((MAIN, own(function, 12)), "user", 0.1))
    late = replace(rank(0, ((MAIN, own("relax", 12)), "user", 4.5)), stacks=earlier.stacks)
    assert cause(late) == ("compute", "it computes for longer than a typical rank")


def test_a_ratio_near_1_is_left_out():
    earlier = rank(0, ((MAIN, own("relax", 12)), "user", 0.4))
    late = replace(rank(0, ((MAIN, own("relax", 12)), "user", 2)), stacks=earlier.stacks)
    text = "it computes for longer than a typical rank, most of all in `relax` (solver.c:12)"
    assert cause(late, lateness=0.2) == ("compute", text)


def test_time_in_a_library_names_the_function_that_called_it():
    late = rank(0, ((MAIN, own("pack", 20), MEMCPY), "user", 5))
    assert cause(late) == ("compute", "it spends 6.0 times as long in `pack` (solver.c:20)")


def test_a_helper_is_named_with_the_caller_that_brought_the_extra_time():
    late = rank(0, ((MAIN, own("refine", 30), own("pack", 20), MEMCPY), "user", 5))
    assert cause(late)[1].endswith("in `pack` (solver.c:20), called from `refine` (solver.c:30)")


def test_work_that_is_spread_evenly_names_no_function():
    late = rank(0, *(((MAIN, own(name, 5)), "user", 1.6) for name in "abc"))
    assert cause(late) == ("compute", "it computes for longer than a typical rank")


def test_several_late_ranks_need_one_cause():
    asleep, busy = (((MAIN, own("load", 8)), state, 5) for state in ("sleep", "user"))
    assert cause(rank(0, asleep), rank(1, asleep)) == (
        "sleep",
        "they sleep in `load` (solver.c:8), for 50% of their time",
    )
    assert cause(rank(0, asleep), rank(1, busy)) is None


def test_a_difference_that_explains_little_of_the_lateness_is_no_cause():
    late = rank(0, ((MAIN, own("load", 8)), "io", 2))
    assert (cause(late, lateness=0.2)[0], cause(late, lateness=0.5)) == ("io", None)


def test_the_share_beside_a_function_is_that_functions_own():
    late = rank(0, ((MAIN, own("load", 8)), "sleep", 4), ((MAIN, own("log", 9)), "sleep", 1))
    assert cause(late) == ("sleep", "it sleeps in `load` (solver.c:8), for 40% of its time")


def test_what_chance_explains_does_not_rival_the_cause():
    own, typical = {"user": 0.23, "throttled": 0.16, "sleep": 0.6}, {"user": 0.17, "sleep": 0.6}
    assert [judged(own, typical, samples) for samples in (200, 10**5)] == ["throttled", None]


def test_work_that_chance_explains_takes_no_delay_as_its_own():
    own, typical = {"user": 0.06, "preempted": 0.6, "sleep": 0.3}, {"user": 0.045, "preempted": 0.42, "sleep": 0.3}
    assert [judged(own, typical, samples) for samples in (200, 10**5)] == ["preempted", "compute"]


def test_a_few_samples_too_many_on_the_cpu_do_not_excuse_a_neighbour():
    own, typical = {"user": 0.125, "preempted": 0.32, "sleep": 0.46}, {"user": 0.065, "preempted": 0.04, "sleep": 0.46}
    assert judged(own, typical, 175) == "preempted"


def test_too_few_samples_are_no_cause():
    late = rank(0, ((MAIN,), "io", 5))
    assert cause(replace(late, thread_times=(replace(late.thread_times[0], samples=20),))) is None


@pytest.mark.parametrize(
    ("neighbours", "text"),
    [
        ([(912, "backup", False)], "`backup` (PID 912) takes 48% of its CPU 14"),
        ([(912, "cc1", False), (913, "cc1", False)], "`cc1` takes 48% of its CPU 14"),
        ([(None, None, False)], "a process outside the job takes 48% of its CPU 14"),
        ([(101, "app", True)], "another rank of the job takes 48% of its CPU 14"),
        ([(1, "a", False), (2, "b", False), (3, "c", False)], "it waits for a CPU for 50% of its time"),
    ],
)
def test_a_neighbour_is_named_only_if_it_did_most_of_the_preempting(neighbours, text):
    rows = tuple(Neighbour(pid, comm, 14, int(4.8 * SECOND / len(neighbours)), ours) for pid, comm, ours in neighbours)
    assert cause(rank(0, ((MAIN, own("relax", 10)), "preempted", 5), neighbours=rows)) == ("preempted", text)
