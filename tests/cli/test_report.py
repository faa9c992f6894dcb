import csv
import io
import json
import shutil
import subprocess
import sys
from pathlib import Path

import hatchet
import pytest

from ebpf_trace.profile.file import read, to_json
from ebpf_trace.profile.model import Region
from tests.made_up_jobs import sampled
from tests.profile.made_up import STORED, call, process, profile, row
from tests.profile.test_file import MINIMAL

pytestmark = pytest.mark.standard


def run(*arguments):
    command = [Path(sys.executable).with_name("ebpf-trace"), *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def report(*arguments):
    done = run("report", *arguments)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture
def nodes(tmp_path):
    """Each node alone is balanced. Only together do they show that the second is late."""
    folder = tmp_path / "nodes"
    folder.mkdir()
    for node, wait in enumerate((6, 1)):
        ranks = [process(2 * node + index, row("MPI_Allreduce", wait)) for index in (0, 1)]
        (folder / f"{node}.json").write_text(to_json(profile(*ranks, world=8, run_id=f"r{node}", host=f"node{node}")))
    return folder


def test_nodes_merge_into_one_answer_and_a_copy_counts_once(nodes, tmp_path):
    text = report(nodes)
    assert "Ranks 2-3 on node1 arrive last" in text
    copy = shutil.copy(nodes / "0.json", tmp_path / "copy.json")
    again = run("report", nodes, nodes / "1.json", copy)
    assert (again.stdout, "counted once" in again.stderr) == (text, True)


@pytest.mark.parametrize("form", ["text", "json", "csv", "html", "tau"])
def test_every_format_says_that_ranks_are_missing_and_takes_a_minimal_file(nodes, tmp_path, form):
    (tmp_path / "minimal.json").write_text(MINIMAL)
    for source, words in ((nodes, "4 of 8 ranks"), (tmp_path / "minimal.json", "MPI_Send")):
        out = tmp_path / "out"
        report(source, "--format", form, "--output", out)
        assert words in (out / "profile.0.0.0" if form == "tau" else out).read_text()


def test_a_json_report_is_a_profile_that_holds_its_parts(nodes, tmp_path):
    report(nodes, "-o", tmp_path / "all.json")
    assert read(tmp_path / "all.json").findings[0].ranks == (2, 3)
    assert json.loads(report(tmp_path / "all.json", nodes, "--format", "json")) == json.loads(
        (tmp_path / "all.json").read_text()
    )


def test_some_ranks_keep_the_whole_jobs_findings(nodes, tmp_path):
    text = report(nodes, "--rank", "0", "--rank", " 3-99")
    assert "Ranks 2-3 on node1 arrive last" in text and "All else is only of ranks 0, 3." in text
    assert [line[:6] for line in text.splitlines() if line.startswith("rank ")] == ["rank 0", "rank 3"] * 2
    assert {
        line["rank"] for line in csv.DictReader(io.StringIO(report(nodes, "--rank", "1,2", "--format", "csv")))
    } == {"1", "2"}
    assert "Only 1 of 8 ranks are shown" in report(nodes, "--rank", "1", "--format", "html")

    report(nodes, "--rank", "0,3", "-o", tmp_path / "some.json")
    assert report(tmp_path / "some.json") == text
    assert "cannot be merged" in run("report", tmp_path / "some.json", nodes).stderr


def test_the_folded_stacks_of_one_rank(tmp_path):
    (tmp_path / "p.json").write_text(to_json(sampled()))
    assert "\nmain;step;build_lists 7000000\n" in report(tmp_path / "p.json", "--format", "folded", "--rank", "2")


def test_looks_by_stuck_at_many_nodes_give_a_line_for_each_group(tmp_path):
    for rank, name in enumerate(("MPI_Barrier", "MPI_Recv", "MPI_Barrier")):
        look = profile(process(rank, call(name, 2), state="hung"), world=5, host=f"node{rank}")
        (tmp_path / f"{rank}.json").write_text(to_json(look))
    assert report(tmp_path).splitlines() == [
        "ebpf-trace stuck: app",
        "3 of 5 ranks on 3 hosts, 3 stuck",
        "",
        "ranks 0, 2: MPI_Barrier",
        "rank 1: MPI_Recv",
        "ranks 3-4: not seen (dead, or on another node)",
    ]


def test_csv_has_unknowns_empty_and_no_formulas(tmp_path):
    names = ["=1+1", "+a", "-a", " @a", "a;=1", 'a,"b"\n']
    path = tmp_path / "p.json"
    path.write_text(to_json(profile(process(0, *(row(name, 1) for name in names), call("MPI_Recv", 2), comm="=cmd"))))
    lines = list(csv.DictReader(io.StringIO(report(path, "--format", "csv"))))
    assert [line["name"] for line in lines] == ["'=1+1", "'+a", "'-a", "' @a", "a;'=1", 'a,"b"\\n', "MPI_Recv"]
    assert [lines[0][key] for key in ("comm", "calls", "total_ns", "bytes")] == ["'=cmd", "100", "1000000000", ""]
    assert (lines[-1]["calls"], lines[-1]["in_flight_ns"]) == ("0", "2000000000")


@pytest.mark.filterwarnings("ignore:::hatchet.*")
def test_hatchet_reads_the_tau_files(nodes, tmp_path):
    report(nodes, "--format", "tau", "--output", tmp_path / "tau")
    frame = hatchet.GraphFrame.from_tau(str(tmp_path / "tau")).dataframe.reset_index()
    found = {
        (line["name"], line["rank"]): (line["Calls"], line["time"], line["time (inc)"]) for _, line in frame.iterrows()
    }
    assert found["MPI_Allreduce", 1] == (100, 6e6, 6e6)
    assert found[".TAU application", 3] == (1, 9e6, 10e6)
    assert len(found) == 8


@pytest.mark.filterwarnings("ignore:::hatchet.*")
def test_hatchet_takes_odd_names_for_names(tmp_path):
    odd = process(None, row('a" => b [{x}]', 1), comm="a # <b>", regions=(Region("part C of [@] a/b", 1, 5),))
    (tmp_path / "p.json").write_text(to_json(profile(odd)))
    report(tmp_path / "p.json", "--format", "tau", "--output", tmp_path / "tau")
    names = hatchet.GraphFrame.from_tau(str(tmp_path / "tau")).dataframe["name"]
    assert sorted(names) == [".TAU application", "[region] part C_of @ a|b", "a' -> b [(x}]"]


def test_tau_replaces_its_own_earlier_files_and_no_others(nodes, tmp_path):
    out = tmp_path / "tau"
    report(nodes, "--format", "tau", "--output", out)
    report(nodes / "0.json", "--format", "tau", "--output", out)
    assert sorted(path.name for path in out.iterdir()) == ["profile.0.0.0", "profile.1.0.0"]
    (out / "profile.9.0.0").write_text("1 templated_functions")
    assert "did not write" in run("report", nodes, "--format", "tau", "--output", out).stderr
    assert len(list(out.iterdir())) == 3


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["{tmp}/gone.json"], 1, "gone.json: No such file"),
        (["{tmp}"], 1, "holds no *.json file"),
        ([__file__], 1, "not an ebpf-trace profile"),
        ([STORED, "--format", "tau"], 2, "--output FOLDER"),
        ([STORED, "--output", "{tmp}/no/report.html"], 1, "cannot write"),
        (["{tmp}/nodes", "--format", "csv", "--output", "{tmp}/nodes/0.json"], 2, "would replace the profile"),
        (["{tmp}/nodes", "--rank", "0", "--output", "{tmp}/nodes/0.json"], 2, "would replace the profile"),
        ([STORED, "--format", "folded"], 1, "has no stacks"),
        (["{tmp}/nodes", "--rank", "0,7"], 2, "has no rank 7\n"),
        (["{tmp}/nodes", "--rank", "4-999999999999"], 2, "It has ranks 0-3."),
        *(([STORED, "--rank", bad], 2, "is not a rank") for bad in ("", "1,,2", "3-1", "-1", "a\nb", "9" * 5000)),
    ],
)
def test_a_failure_is_two_lines_at_most(nodes, tmp_path, arguments, status, words):
    done = run("report", *(str(argument).format(tmp=tmp_path) for argument in arguments))
    assert (done.returncode, done.stdout) == (status, "")
    assert words in done.stderr
    assert len(done.stderr.splitlines()) <= 2


def test_diff_is_a_gate(nodes, tmp_path):
    fast, slow = nodes / "1.json", nodes / "0.json"
    assert run("diff", fast, slow).returncode == 0
    assert run("diff", slow, fast, "--fail-above", "10").returncode == 0
    assert run("diff", nodes, nodes, "--fail-above", "0").returncode == 0
    assert run("diff", fast, slow, "--fail-above", "nan").returncode == 2
    failed = run("diff", fast, slow, "--fail-above", "10%")
    assert (failed.returncode, "MPI_Allreduce +500.0%" in failed.stderr) == (1, True)
    (tmp_path / "empty.json").write_text(to_json(profile()))
    assert "no finished call" in run("diff", fast, tmp_path / "empty.json", "--fail-above", "10").stderr


def test_running_out_of_memory_is_a_clear_line(tmp_path):
    large = tmp_path / "large.json"
    large.write_bytes(STORED.read_bytes() + b" " * (120 << 20))
    ebpf_trace = Path(sys.executable).with_name("ebpf-trace")
    done = subprocess.run(["prlimit", "--as=200000000", ebpf_trace, "report", large], capture_output=True, text=True)
    large.unlink()
    assert (done.returncode, done.stderr.splitlines()[0]) == (1, "ebpf-trace: out of memory")
    assert "ulimit -v" in done.stderr and "Traceback" not in done.stderr
