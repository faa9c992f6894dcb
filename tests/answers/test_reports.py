"""`report` and `diff` on the profiles of real runs."""

import csv
import io
import json
import re
import shutil
import subprocess
from urllib.parse import unquote

import hatchet
import pytest

from tests.harness import PATIENCE_S, mpirun, printed, trace
from tests.paths import marked

pytestmark = pytest.mark.kernel

MEASURING = """<iframe src="report.html" style="width: 1280px; height: 900px; border: 0"></iframe><pre></pre><script>
onload = () => {
    const page = frames[0].document;
    const drawn = selector => [...page.querySelectorAll(selector)].filter(each => {
        const box = each.getBoundingClientRect();
        return box.width > 0 && box.height > 0;
    });
    document.querySelector("pre").textContent = encodeURIComponent(JSON.stringify({
        text: page.body.innerText,
        headings: drawn("h2").map(each => each.innerText),
        tooltips: drawn("svg *").map(each => each.querySelector(":scope > title")?.textContent).filter(Boolean),
        scripts: page.scripts.length,
        loaded: frames[0].performance.getEntriesByType("resource").map(each => each.name),
        overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    }));
};
</script>"""


@pytest.fixture(scope="module")
def saved(build, tmp_path_factory):
    """`saved("late")` is the file of a traced run."""
    folder = tmp_path_factory.mktemp("profiles")

    def save(case):
        path = folder / f"{case}.json"
        if not path.exists():
            programs = {"neighbours": ("neighbours.c", 3)} | dict.fromkeys(("even", "slower"), ("slower_rank.c", 2))
            source, ranks = programs.get(case, ("mpi_faults.c", 2))
            run = trace(*mpirun("openmpi", build(source, compiler="mpicc.openmpi"), case, ranks=ranks))
            assert run.status == 0, run.stderr
            path.write_text(json.dumps(run.profile))
        return path

    return save


def rendered(profile, folder):
    """What Chromium makes of the page."""
    printed("report", profile, "-o", folder / "report.html")
    (folder / "measure.html").write_text(MEASURING)
    browser = [
        shutil.which("chromium") or pytest.skip("chromium is not installed: run `make setup`"),
        *("--headless", "--no-sandbox", "--disable-gpu", "--allow-file-access-from-files"),
        *("--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND", "--no-proxy-server"),
        *(f"--user-data-dir={folder}/browser", "--dump-dom", (folder / "measure.html").as_uri()),
    ]
    done = subprocess.run(browser, capture_output=True, text=True, timeout=PATIENCE_S)
    measured = re.search("<pre>(.+?)</pre>", done.stdout)
    assert measured, done.stderr
    return json.loads(unquote(measured[1]))


@pytest.mark.slow
def test_chromium_draws_the_plots_and_loads_nothing(saved, tmp_path):
    page = rendered(saved("neighbours"), tmp_path)
    assert (page["scripts"], page["loaded"], page["overflow"]) == (0, [], 0)
    assert {"Time by rank", "Latency", "Functions"} <= set(page["headings"])
    assert "rank 2 to rank 0: 29.3 KiB in 10 calls" in page["tooltips"]
    assert any(re.match(r"rank 1 on \S+: mpi point-to-point", text, re.IGNORECASE) for text in page["tooltips"])
    assert marked("neighbours.c", "on") in page["text"]


@pytest.mark.slow
def test_chromium_shows_a_programs_name_as_text(build, tmp_path):
    program = shutil.copy(build("mpi_faults.c", compiler="mpicc.openmpi"), tmp_path / "<script>x")
    (tmp_path / "run.json").write_text(json.dumps(trace(*mpirun("openmpi", program, "late")).profile))
    page = rendered(tmp_path / "run.json", tmp_path)
    assert page["scripts"] == 0 and "<script>x" in page["text"]
    assert page["text"].index("Rank 1 arrives last") < page["text"].index("Time by rank")


@pytest.mark.filterwarnings("ignore:::hatchet.*")
def test_hatchet_finds_each_ranks_calls_and_times(saved, tmp_path):
    printed("report", saved("late"), "--format", "tau", "-o", tmp_path / "tau")
    frame = hatchet.GraphFrame.from_tau(str(tmp_path / "tau")).dataframe.reset_index()
    loaded = frame[frame["name"] == "MPI_Allreduce"].set_index("rank")
    lines = csv.DictReader(io.StringIO(printed("report", saved("late"), "--format", "csv")))
    times_us = {int(line["rank"]): int(line["total_ns"]) / 1000 for line in lines if line["name"] == "MPI_Allreduce"}
    assert loaded["Calls"].to_dict() == {0: 12, 1: 12}
    assert loaded["time (inc)"].to_dict() == pytest.approx(times_us)


def test_a_report_repeats_the_runs_findings_and_counts_a_file_once(saved):
    [late] = json.loads(saved("late").read_text())["findings"]
    text = printed("report", saved("late"), saved("late"))
    assert late["text"] in text
    assert re.search(r"^MPI_Allreduce +mpi +24 ", text, re.MULTILINE)


def test_diff_passes_a_run_whose_ranks_only_wait_more(saved):
    before, after = saved("healthy"), saved("late")
    text = printed("diff", before, after, "--fail-above", "50")
    assert "Both are whole runs" in text
    assert text.index("\ncommunication") < text.index("\nMPI_Allreduce") < text.index("New: Rank 1")
    printed("diff", after, after, "--fail-above", "0")


def test_diff_fails_a_slower_run_and_names_the_programs_function(saved):
    before, after = saved("even"), saved("slower")
    text = printed("diff", before, after, "--fail-above", "50", status=1)
    place = re.escape(marked("slower_rank.c", "refine"))
    assert re.search(rf"The later run is slower: .* refine \({place}\) accounts for .* in rank 1\.", text)
    assert "The later run is faster" in printed("diff", after, before, "--fail-above", "0")
