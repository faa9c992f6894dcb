from dataclasses import replace

import pytest

from ebpf_trace.analysis.efficiency import waiting
from ebpf_trace.analysis.findings import with_findings
from ebpf_trace.profile.model import CallSite
from tests.profile.made_up import at, call, ns, process, profile, row


def ranks(*waits, **fields):
    sites = (CallSite("mpi", "MPI_Allreduce", at(88), 100, ns(1)),)
    return [process(rank, row("MPI_Allreduce", wait), call_sites=sites, **fields) for rank, wait in enumerate(waits)]


def findings(*processes, **fields):
    return with_findings(profile(*processes, **fields)).findings


def test_the_late_rank_is_named_with_the_pop_metrics():
    judged = with_findings(profile(*ranks(6.1, 6.1, 0.5, 6.1)))
    (late,), (pop,) = judged.findings, judged.efficiency
    assert (late.kind, late.ranks, late.sampled) == ("straggler", (2,), False)
    assert late.text == "Rank 2 arrives last: the other 3 ranks wait 61% of their time in MPI_Allreduce (solver.c:88)."
    assert (pop.communication_efficiency, pop.parallel_efficiency) == pytest.approx((0.95, 0.53))
    assert pop.load_balance == pytest.approx(0.53 / 0.95)


@pytest.mark.parametrize(("waits", "late"), [((5, 0.1), (1,)), ((0.1, 5, 0.2, 5), (0, 2))])
def test_up_to_half_of_the_ranks_can_be_late(waits, late):
    assert [finding.ranks for finding in findings(*ranks(*waits))] == [late]


@pytest.mark.parametrize(
    "processes",
    [
        pytest.param(ranks(1, 1.5, 0.5, 1), id="noise"),
        pytest.param(ranks(9, 9, 9, 9), id="all communicate"),
        pytest.param(ranks(9.9, 0.1, 0.1, 0.1), id="an idle master"),
        pytest.param(ranks(0.05, 0.001, seconds=0.06), id="too short to tell"),
        pytest.param([*ranks(5, 5), process(2, row("MPI_Allreduce", 15), seconds=30)], id="watched for longer"),
        pytest.param([*ranks(5, 5), process(2, row("MPI_Allreduce", 1), seconds=2)], id="watched less long"),
        pytest.param([*ranks(5, 5), process(2)], id="perhaps in a call since before tracing"),
        pytest.param([process(0, row("MPI_Init", 0.1, 1)), process(1, row("MPI_Init", 8, 1))], id="a late start"),
        pytest.param([process(n, row("MPI_Allreduce", 1), row("MPI_Finalize", 5, 1)) for n in (0, 1)], id="a slow end"),
        pytest.param(
            [process(0, row("MPI_Bcast", 0.001, 1), seconds=1), process(1, row("MPI_Bcast", 0.6, 1), seconds=1)],
            id="one rank reads the input",
        ),
    ],
)
def test_a_healthy_job_has_no_straggler(processes):
    assert findings(*processes) == ()


def test_a_rank_that_works_on_while_the_others_are_in_finalize_is_late():
    (late,) = findings(*ranks(0.1), process(1, row("MPI_Allreduce", 0.1), call("MPI_Finalize", 6)))
    assert late.text == "Rank 0 arrives last: the other rank waits 61% of its time in MPI_Finalize."


def test_a_call_in_flight_and_the_gaps_between_polls_are_waiting_and_count_once():
    polls = row("MPI_Test", 1, category="poll", spin_ns=ns(3))
    assert waiting(process(0, row("MPI_Recv", 1), call("MPI_Recv", 2))).waiting_ns == ns(3)
    assert waiting(process(0, polls, call("MPI_Test", 2, polling=True))).waiting_ns == ns(4)
    assert waiting(process(0, polls, call("MPI_Test", 6, polling=True))).waiting_ns == ns(6)
    assert waiting(process(0, call("MPI_Recv", 2), call("MPI_Send", 1, depth=1))).waiting_ns == ns(2)
    assert waiting(process(0, row("MPI_Recv", 80))).share == 1


def test_sampled_polls_use_the_estimate_and_say_so():
    polls = row("MPI_Test", 0.01, category="poll", sampled=True, exact=False, estimated_ns=ns(7))
    (late,) = findings(process(0, polls), process(1, row("MPI_Send", 0.1)))
    assert (late.ranks, late.sampled) == ((1,), True)
    assert late.text.endswith("waits 70% of its time in MPI_Test (estimated from sampled calls).")


@pytest.mark.parametrize(("windows", "late"), [(0, False), (3, False), (20, True)])
def test_a_few_windows_that_happened_to_meet_a_poll_prove_nothing(windows, late):
    polls = row("MPI_Test", 0.01, category="poll", sampled=True, exact=False, estimated_ns=ns(7), windows=windows)
    assert bool(findings(process(0, polls), process(1, row("MPI_Send", 0.1)))) == late


def test_partial_coverage_and_the_late_host_are_said():
    first, second, third = ranks(6, 6, 1, host="node1")
    (late,) = findings(first, second, replace(third, host="node2"), world=8192)
    assert late.text.startswith("Rank 2 on node2 arrives last")
    assert late.text.endswith("judging by 3 of 8,192 ranks.")


def test_jobs_are_judged_apart():
    assert findings(*ranks(8, 8, job="1"), *ranks(1, 1, job="2"), world=2) == ()
    (late,) = findings(*ranks(8, 8, job="1"), *ranks(1, 6, job="2"), world=2)
    assert late.text.startswith("[job 2] Rank 0 arrives last")
