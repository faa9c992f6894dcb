"""A sampled row that has no estimate is a lower bound in every output, and in all that is worked out from it."""

from dataclasses import replace

from ebpf_trace.analysis.compare import compare, run_of
from ebpf_trace.analysis.findings import with_findings
from ebpf_trace.profile.merge import totals
from ebpf_trace.profile.model import FunctionRow
from ebpf_trace.views import tau
from ebpf_trace.views.diff import to_text
from ebpf_trace.views.html.page import to_html
from tests.made_up_jobs import SECOND, process, profile, row
from tests.prometheus_server import total
from tests.views.test_metrics import Exporter
from tests.views.test_summary import fields, summary

BOUNDS = {"sampled": True, "exact": False, "least_calls": 5000, "least_ns": 6 * SECOND, "most_ns": 10 * SECOND}
POLLS = row("MPI_Test", category="poll", **BOUNDS)
ESTIMATED = replace(POLLS, estimated_calls=5500, estimated_ns=7 * SECOND)


def job(first, second):
    ranks = (process(each, row("MPI_Send"), pid=100 + rank, rank=rank) for rank, each in enumerate((first, second)))
    return with_findings(profile(*ranks))


def unseen(name, category, most_s):
    return FunctionRow("mpi", name, category, **BOUNDS | {"least_calls": 0, "least_ns": 0, "most_ns": most_s * SECOND})


def test_the_reports_say_at_least():
    bounded = job(POLLS, POLLS)
    text = summary(bounded)
    assert fields(text, "MPI_Test")["share"] == ">60.0%"
    assert "Parallel efficiency at most 40%" in text and "at least" in text
    assert "&gt;60.0%" in to_html(bounded) and "&lt;40%" in to_html(bounded)
    assert all('"MPI_Test [at least]" 5000 ' in text for _, text in tau.to_files(bounded))
    assert fields(summary(job(ESTIMATED, ESTIMATED)), "MPI_Test")["share"] == "~70.0%"


def test_a_short_wait_with_no_estimate_still_leaves_one_of_the_efficiency():
    short = replace(POLLS, least_ns=SECOND // 10, most_ns=SECOND)
    assert "Parallel efficiency ~99%" in summary(job(short, short))


def test_a_sum_has_an_estimate_only_if_every_part_has():
    (both,) = totals([process(ESTIMATED), process(POLLS)])
    assert (both.estimated_calls, both.estimated_ns) == (None, None)
    assert (both.least_calls, both.least_ns, both.most_ns) == (10_000, 12 * SECOND, 20 * SECOND)


def test_the_metrics_name_what_is_only_a_lower_bound():
    found = Exporter().scrape(process(replace(POLLS, estimated_ns=7 * SECOND), rank=0))
    assert total(found, "inexact", reason="sampled", lower_bound="calls") == 1
    assert total(found, "estimated_missed_calls_total") == 4999


def test_a_rank_is_late_only_if_it_cannot_have_been_waiting_unseen():
    (late,) = job(POLLS, unseen("MPI_Test", "poll", 4)).findings
    assert late.ranks == (1,) and "waits at least 60% of its time" in late.text
    assert not job(POLLS, unseen("MPI_Recv", "p2p", 10)).findings


def test_growth_from_a_lower_bound_is_no_regression():
    bounded, estimated = run_of(job(POLLS, POLLS)), run_of(job(ESTIMATED, ESTIMATED))
    assert not compare(bounded, estimated).regressions(0.1)
    assert ">60.0%" in to_text(compare(bounded, estimated))
    shorter = replace(ESTIMATED, estimated_ns=3 * SECOND)
    worse = compare(run_of(job(shorter, shorter)), bounded).regressions(0.1)
    assert [change.name for change in worse] == ["communication", "MPI_Test"]
