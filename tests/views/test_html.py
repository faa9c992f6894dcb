from dataclasses import replace
from html.parser import HTMLParser

from ebpf_trace.analysis.findings import with_findings
from ebpf_trace.profile.file import from_json, read
from ebpf_trace.profile.model import Peer
from ebpf_trace.views.html.page import to_html
from tests.made_up_jobs import nasty_stacks, sampled
from tests.profile.made_up import STORED, process, profile, row


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.links, self.texts = set(), [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("href", "src")]

    def handle_data(self, text):
        self.texts.append(text)


def test_the_page_has_the_answer_the_plots_and_every_caveat():
    stored = read(STORED)
    texts = Page(to_html(stored)).texts
    assert texts.index(stored.findings[0].text) < texts.index("Time by rank") < texts.index("Functions")
    assert {"Only 4 of 6 ranks were seen.", "Lost: too_deep 3.", "MPI_Test ~", "Latency", "solver.c:88"} <= set(texts)
    assert "rank 1 to rank 2: 156 KiB in 100 calls" in texts
    assert "rank 2 to rank 0: ≥234 KiB in 105 calls" in texts
    assert "Not shown: 3 calls with 96 B, whose peer is not known." in texts


def test_no_name_becomes_markup():
    text = STORED.read_text(encoding="utf-8")
    for name in ("solver", "MPI_Send", "node1", "job 12", "halo", "saxpy", "too_deep", "collective", "4.1.4", "budget"):
        text = text.replace(name, '\\"></title><script src=x>')
    page = Page(to_html(with_findings(from_json(text))))
    assert ("script" in page.tags, page.links) == (False, [])
    assert any("<script src=x>" in text for text in page.texts)


def test_one_late_rank_of_4096_is_visible_on_a_small_self_contained_page():
    usual = process(0, row("MPI_Allreduce", 6))
    ranks = [replace(usual, rank=rank, peers=(Peer("mpi", (rank + 1) % 4096, 1, 8),)) for rank in range(4096)]
    ranks[2731] = process(2731, row("MPI_Allreduce", 0.1))
    text = to_html(profile(*ranks))
    page = Page(text)
    assert "rank 2731: compute 99.0%, 9.90 s" in page.texts
    assert [link[:22] for link in page.links] == ["data:image/png;base64,"]
    assert len(text) < 200_000


def between(texts, first, last):
    return texts[texts.index(first) : texts.index(last)]


def test_the_grey_bar_is_split_by_state():
    bars = between(Page(to_html(sampled())).texts, "Time by rank", "The late rank against a typical one")
    assert [text for text in bars if text.startswith("rank 2:")] == [
        "rank 2: mpi collective 5.0%, 500 ms",
        "rank 2: user ~85.1%, ~8.51 s",
        "rank 2: preempted ~5.0%, ~500 ms",
        "rank 2: I/O ~4.9%, ~490 ms",
    ]
    assert "compute" not in bars


def test_the_late_rank_stands_against_a_typical_one_and_each_has_a_flame_graph():
    page = Page(to_html(sampled()))
    against = between(page.texts, "The late rank against a typical one", "Flame graph")
    assert {"rank 2 (late)", "rank 0 (typical)"} <= set(against)
    first = against[against.index("By function") :][1:7]
    title = "build_lists (neigh.c:212)"
    assert first == [title, f"{title}: ~70%", "~70%", f"{title}: ~20%", "~20%", "+50 points"]
    late = between(page.texts, "Rank 2 (late)", "Rank 0 (typical)")
    assert {"main: ~100.0%, ~10.0 s", "step: ~93.8%, ~9.38 s", "build_lists: ~70.0%, ~7.00 s"} <= set(late)
    assert "~75% from residual (solver.c:60) < step < main" in page.texts
    assert (page.links, page.tags & {"script", "link", "img", "iframe"}) == ([], set())


def test_the_typical_rank_is_the_one_that_the_finding_compared():
    job = sampled()
    [finding] = job.findings
    assert (
        "rank 3 (typical)"
        in Page(to_html(replace(job, findings=(replace(finding, evidence={"typical_rank": 3}),)))).texts
    )
    assert "rank 0 (typical)" in Page(to_html(replace(job, findings=(replace(finding, evidence={}),)))).texts


def test_a_balanced_job_has_one_flame_graph_and_an_old_profile_none():
    texts = Page(to_html(sampled(late=None))).texts
    assert "Ranks 0, 2, of 4 processes" in texts and "The late rank against a typical one" not in texts
    texts = Page(to_html(read(STORED))).texts
    assert "compute" in texts and not {"Flame graph", "The late rank against a typical one"} & set(texts)


def test_no_frame_or_neighbour_becomes_markup():
    page = Page(to_html(nasty_stacks('"></title></text><script src=x>')))
    assert ("script" in page.tags, page.links) == (False, [])
    assert any("<script src=x>" in text for text in between(page.texts, "Flame graph", "Functions"))
