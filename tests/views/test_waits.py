"""Waiting, communicators, peers and requests, as the summary, the live view and the page show them."""

import re
from dataclasses import replace

import pytest

from ebpf_trace.analysis.findings import with_findings
from ebpf_trace.analysis.subset import only_ranks
from ebpf_trace.profile.communicators import Communicator, runs_of
from ebpf_trace.profile.file import from_json, to_json
from ebpf_trace.profile.model import CommunicatorTime, Efficiency, Finding, InFlight, PeerWait, Request
from ebpf_trace.views.html.page import to_html
from ebpf_trace.views.summary import summary_text
from ebpf_trace.views.waits import main_peer
from tests.made_up_jobs import SECOND, history, process, profile, row, taking_turns
from tests.views.test_html import Page
from tests.views.test_screen import shown

ROW = Communicator(3, runs_of([0, 1]), 2, "row")


def views(job, key):
    """The text of each view, with single spaces."""
    texts = summary_text(job), shown(job, key, 160, 50), " ".join(Page(to_html(job)).texts)
    return [re.sub(r"\s+", " ", text) for text in texts]


def test_the_parts_of_a_split_are_told_apart_by_their_members():
    for text in views(taking_turns(), "0"):
        assert '"row" ranks 0-1 200 24.2 s 40.3% 100%' in text and '"row" ranks 2-3 200 ' in text
        assert "(no name) ranks 1, 3 200 8.06 s 13.4% 0%" in text
        assert "rank 2 rank 0 100 4.03 s 13.4%" in text


def test_members_that_name_a_communicator_differently_share_its_row():
    named = (replace(ROW, name=name) for name in (None, "<b>\x1b[2J"))
    ranks = [
        process(
            row("MPI_Send"), pid=rank + 1, rank=rank, communicators=(CommunicatorTime(each, 3, SECOND, sampled=True),)
        )
        for rank, each in enumerate(named)
    ]
    text = summary_text(profile(*ranks), all_rows=True)
    assert re.search(r'\n"<b>\S+" +~ +ranks 0-1 +6 +2.00 s +~10.0% ', text) and "\x1b" not in text
    assert "&lt;b&gt;" in to_html(profile(*ranks))
    assert "Time by communicator" not in summary_text(profile(*ranks)), "one communicator says nothing"


def test_a_wildcard_and_an_unmapped_peer_are_no_rank():
    waits = PeerWait("mpi", None, 1, SECOND, wildcard=True), PeerWait("mpi", None, 1, 2 * SECOND)
    for text in views(profile(process(row("MPI_Recv"), rank=0, peer_waits=waits)), "0"):
        assert "unmapped rank 0 1 2.00 s" in text and "any rank rank 0 1 1.00 s" in text


def test_a_service_threads_wait_is_not_what_its_rank_mostly_waits_for():
    waits = PeerWait("mpi", None, 1, 10 * SECOND, wildcard=True), PeerWait("mpi", 3, 9, 2 * SECOND)
    assert main_peer(process(rank=0, peer_waits=waits, communicating_ns=2 * SECOND)).text == "rank 3 (20%)"


def test_the_summary_of_a_large_job_stays_short():
    text = summary_text(taking_turns(512))
    assert "Time by communicator (5 of 258)" in text and len(text.splitlines()) < 60


def test_the_factors_of_the_efficiencies_are_shown_and_estimates_marked():
    pop = Efficiency(None, 4, 4, 0.72, 0.45, 0.324, False, False, 0.5, 0.9, 0.8, 0.9)
    job = replace(taking_turns(), efficiency=(pop,))
    for text in views(job, "2"):
        assert "serialisation ~50% x transfer ~90% (estimated)" in text
        assert "within nodes 80% x between nodes 90%" in text
    for text in views(replace(job, efficiency=(replace(pop, upper_bound=True, sampled=True),)), "2"):
        assert "serialisation" not in text


def one_late(*late):
    """Four ranks, in 100 steps whose transfer takes 3 ms. `late` says for each half second whether rank 1 is."""

    def rank(number):
        shares = [70 if is_late and number != 1 else 1 for is_late in late]
        in_mpi_ns = sum(shares) * SECOND // 200
        calls = row("MPI_Allreduce", [3 * 10**6, in_mpi_ns // 50 - 3 * 10**6], 50, category="collective")
        times = {"active_ns": 30 * SECOND, "communicating_ns": in_mpi_ns, "history": history(shares)}
        return process(calls, pid=number + 1, rank=number, world_size=4, seconds=30, **times)

    return profile(*map(rank, range(4)), seconds=30)


def test_each_ranks_time_is_split_into_waiting_and_transfer():
    summary, live, page = views(with_findings(one_late(*[True] * 60)), "3")
    for text in (summary, page):
        assert re.search(r"rank 0 70% ~69% ~1% .*rank 1 1% 0% ~1% ", text)
    assert re.search(r"for others transfer .* 0 1 app 70% \S+ ~69% ~1% ", live)
    assert "arrives last" in summary.partition("Waiting and transfer (estimated)")[2]


def test_a_rank_shown_alone_keeps_the_split_that_took_all_ranks():
    waiter = process(row("MPI_Allreduce", [60 * 10**6], 100, category="collective"), pid=1, rank=0, world_size=2)
    late = process(row("MPI_Allreduce", [10**6], 100, category="collective"), pid=2, rank=1, world_size=2)
    alone = only_ranks(with_findings(profile(waiter, late)), [range(1)])
    for job in (alone, only_ranks(from_json(to_json(alone)), [range(1)])):
        assert re.search(r"\nrank 0 +60% +~59% +~1% +0%\n", summary_text(job))


def test_the_live_findings_efficiency_and_ranks_are_all_about_now():
    over, begun = one_late(*[True] * 40, *[False] * 20), one_late(*[False] * 46, *[True] * 14)
    assert with_findings(over).findings
    calm, late = (shown(with_findings(job, recent=True), "3", 120, 30) for job in (over, begun))
    assert "findings: last 6 s" in calm and "findings: last 6 s" in late
    assert "●" not in calm and "efficiency 99%" in calm
    assert re.findall(r"\n[ ▶]\d +\d +(\d+)%", calm) == ["1"] * 4
    assert "● Rank 1 " in late and "efficiency 47%" in late
    assert re.findall(r"\n[ ▶]\d +\d +(\d+)%", late) == ["70", "1", "70", "70"]
    assert "findings: whole run" in shown(with_findings(one_late(*[True] * 8), recent=True))


def test_a_waiting_call_shows_its_requests_and_a_look_gives_a_lower_bound():
    request = Request("MPI_Irecv", 0, 8, communicator=ROW)
    waits = InFlight("mpi", "MPI_Waitall", 40 * SECOND, "wait", 1, requests=(request,))
    looked = InFlight("mpi", "MPI_Barrier", 30 * SECOND, "collective", 1, communicator=ROW, looked=True)
    ranks = (
        process(pid=rank + 1, rank=rank, seconds=50, in_flight=(call,)) for rank, call in enumerate((looked, waits))
    )
    for text in views(profile(*ranks, seconds=50), "4"):
        assert 'for MPI_Irecv from rank 0, tag 8 on "row"' in text
        assert ">30.0 s" in text and ">40.0 s" not in text


@pytest.mark.parametrize("kind", ["imbalance", "mismatch", "long_wait"])
def test_each_kind_of_finding_is_shown(kind):
    job = replace(taking_turns(), findings=(Finding(kind, "Rank 2 is odd.", (2,)),))
    assert all("Rank 2 is odd." in text for text in views(job, "1"))
    assert re.search(rf"{kind} +Rank 2 is odd", shown(job, "2"))
