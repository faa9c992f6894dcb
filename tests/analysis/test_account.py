import pytest

from ebpf_trace.analysis.account import UNPLACED, Callers, by_function, split
from ebpf_trace.profile.model import CallSite, Location, ThreadTime
from ebpf_trace.profile.stacks import STATES, Frame
from tests.made_up_jobs import SECOND, lead, own, process, sampled, with_stacks


def chains(processes, function, line=None, name="MPI_Send"):
    site = CallSite("mpi", name, Location(function=function, line=line), 1, 1)
    return [([frame.function for frame in chain], round(share, 2)) for chain, share in Callers(processes).of(site)]


def test_the_split_is_the_lead_threads_and_its_shares_add_up():
    found = split(process(thread_times=(ThreadTime("worker", user_ns=9 * SECOND), *lead(waiting=1, user=2, io=1))))
    assert (tuple(found.times_ns), found.window_ns) == (STATES, 4 * SECOND)
    assert (found.share("user"), found.share("waiting", "io"), found.share(*STATES)) == (0.5, 0.5, 1)


@pytest.mark.parametrize("threads", [(), lead(), (ThreadTime("other", user_ns=5),)])
def test_a_process_with_no_sample_of_its_lead_has_no_split(threads):
    assert split(process(thread_times=threads)) is None


def test_time_outside_waits_is_charged_to_the_programs_functions_over_all_ranks():
    lists, pair, dump, *_ = found = by_function([*sampled().processes, process()])
    assert (lists.frame.function, lists.frame.place, lists.time_ns) == ("build_lists", "neigh.c:212", 13 * SECOND)
    assert lists.places_ns == {"neigh.c:212": 9.75 * SECOND, "neigh.c:215": 3.25 * SECOND}
    assert (pair.frame.function, pair.times_ns) == ("md::Pair::compute", {"user": 6 * SECOND, "preempted": 2 * SECOND})
    assert (dump.frame.function, list(dump.times_ns)) == ("dump", ["io"])
    assert len(found) == 5


def test_time_with_no_line_or_no_place_is_kept():
    job = with_stacks(process(), ([own("f")], "user", 5), ([own("f", 9)], "user", 1), ([], "sleep", 2))
    known, unplaced = by_function([job])
    assert (known.frame.line, known.time_ns, known.places_ns) == (9, 6 * SECOND, {"solver.c:9": SECOND})
    assert (unplaced.frame, unplaced.time_ns) == (UNPLACED, 2 * SECOND)


def test_a_wrappers_callers_come_from_whole_stacks_alone():
    ranks = sampled().processes
    assert chains(ranks, "sum_all(double*, int)", 88) == [
        (["residual", "step", "main"], 0.75),
        (["energy", "main"], 0.25),
    ]
    assert chains(ranks, "sum_all", 89) == chains([ranks[1]], "sum_all", 88) == []


def test_without_lines_the_called_function_tells_two_sites_apart():
    job = with_stacks(
        process(),
        ([own("a"), own("wrap"), Frame("PMPI_Send")], "waiting", 1),
        ([own("b"), own("wrap"), Frame("mpi_recv_")], "waiting", 1),
    )
    assert (chains([job], "wrap"), chains([job], "wrap", name="MPI_Recv")) == ([(["a"], 1)], [(["b"], 1)])


def test_a_site_in_inlined_code_is_found_under_the_function_that_holds_it():
    job = with_stacks(process(), ([own("main", 3), own("f", 5), own("send", 40, inlined=True)], "waiting", 1))
    assert chains([job], "f", 40) == [(["f", "main"], 1)]
