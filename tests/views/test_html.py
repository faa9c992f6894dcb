from dataclasses import replace
from html.parser import HTMLParser

from ebpf_trace.analysis.findings import with_findings
from ebpf_trace.profile.file import from_json, read
from ebpf_trace.profile.model import Peer
from ebpf_trace.views.html.page import to_html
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
