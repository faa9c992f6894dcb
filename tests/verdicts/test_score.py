"""The scorer, on made-up findings."""

import json
import subprocess
import sys
from dataclasses import asdict, replace
from pathlib import Path

import pytest

from benchmarks.verdicts.cost import Clock
from benchmarks.verdicts.jobs import Job
from benchmarks.verdicts.score import Result, tables, targets
from ebpf_trace.profile.model import Finding

HEALTHY = Job(7, "healthy/plain", "openmpi", "halo", "wait", 4)
SLOW = replace(HEALTHY, kind="straggler/always", fault="always", cause="io", late=(2,))
TURNS = replace(SLOW, kind="imbalance/turns", fault="turns", late=(0, 1, 2))
MISMATCH = replace(HEALTHY, kind="hang/mismatch", fault="mismatch", late=(2,))
CYCLE = replace(HEALTHY, kind="hang/receives", fault="receives", late=(1, 2))
LOCKS = replace(HEALTHY, kind="openmp/threads", library="libgomp", fault="locks", cause="sleep")


def said(kind, *ranks, cause=None):
    return Finding(kind, "A sentence.", ranks, cause=cause)


def result(job, *findings, cost=0.3):
    return Result(job, Clock(2, cost), findings)


RIGHT = said("straggler", 2, cause="io")


@pytest.mark.parametrize(
    ("job", "findings", "right", "wrong"),
    [
        (SLOW, [RIGHT], True, False),
        (SLOW, [], False, False),
        (SLOW, [said("straggler", 2)], False, False),
        (SLOW, [said("straggler", 2, cause="sleep")], False, True),
        (SLOW, [said("straggler", 1, 2, cause="io")], False, True),
        (SLOW, [said("imbalance", 2, cause="io")], False, True),
        (SLOW, [RIGHT, said("stuck", 0)], False, True),
        (SLOW, [RIGHT, said("straggler", 0, cause="io")], False, True),
        (TURNS, [said("imbalance", 0, 1, 2, cause="io")], True, False),
        (TURNS, [said("imbalance", 0, 1, cause="io")], False, True),
        (LOCKS, [said("omp_locks"), said("omp_oversubscribed")], True, False),
        (LOCKS, [said("omp_barriers")], False, True),
        (HEALTHY, [], True, False),
        (HEALTHY, [said("omp_oversubscribed")], True, False),
        *((HEALTHY, [said(kind)], False, True) for kind in ("straggler", "imbalance", "stuck", "deadlock", "mismatch")),
        (CYCLE, [said("stuck")], True, False),
        (CYCLE, [RIGHT], False, True),
    ],
)
def test_right_and_wrong(job, findings, right, wrong):
    scored = result(job, *findings)
    assert (scored.right, scored.wrong, scored.remark == "miss") == (right, wrong, not right)


def test_a_hang_is_explained_by_the_finding_of_its_kind():
    assert result(MISMATCH, said("stuck", 0, 1, 2, 3)).remark == "found, but not explained"
    assert result(MISMATCH, said("mismatch", 0, 1, 2, 3)).remark == "found, but not explained"
    assert result(MISMATCH, said("mismatch", 2)).remark is None
    assert result(replace(MISMATCH, ranks=2, late=(1,)), said("mismatch", 0, 1)).remark is None
    assert result(CYCLE, said("deadlock", 0, 1)).remark == "found, but not explained"
    assert result(CYCLE, said("deadlock", 1, 2)).remark is None


def test_a_cheap_fault_may_go_unnamed_but_a_wrong_sentence_is_shown():
    assert result(SLOW, cost=0.09).remark is None
    assert result(SLOW, cost=0.10).remark == "miss"
    assert result(SLOW, said("straggler", 1), cost=0.09).remark == "wrong sentence"


@pytest.mark.parametrize(
    ("good", "bad", "enough"),
    [
        (result(SLOW, RIGHT), result(SLOW), 19),
        (result(HEALTHY), result(HEALTHY, RIGHT), 99),
    ],
)
def test_a_target_allows_one_miss_in_so_many(good, bad, enough):
    cheap = [result(SLOW, cost=0.05)] * 50
    assert all(target.met for target in targets([bad, *[good] * enough, *cheap]))
    assert [target.met for target in targets([bad, *[good] * (enough - 1), *cheap])].count(False) == 1


def test_no_hang_may_be_missed():
    assert [target.met for target in targets([result(CYCLE), *[result(CYCLE, said("stuck"))] * 999])] == [1, 0, 1]


def test_the_table_by_kind():
    results = [result(SLOW, RIGHT), result(SLOW, said("straggler", 2)), result(SLOW, said("straggler", 0), cost=0)]
    [row] = [line for line in tables(results) if "straggler/always" in line]
    assert row.replace("|", " ").split() == ["straggler/always", "3", "2", "1", "2", "2", "1"]


def verdicts(*arguments):
    line = [sys.executable, "-m", "benchmarks.verdicts", *map(str, arguments)]
    return subprocess.run(line, capture_output=True, text=True, cwd=Path(__file__).parents[2])


@pytest.mark.standard
def test_the_command_judges_a_kept_folder_again(tmp_path):
    assert "holds no such job" in verdicts("--again", tmp_path).stderr

    (tmp_path / "7.json").write_bytes((Path(__file__).parents[1] / "profile/format1.json").read_bytes())
    (tmp_path / "7.truth").write_text(json.dumps({"job": asdict(LOCKS), "clock": {"run_s": 2, "cost": 0.3}}))
    missed = verdicts("--again", tmp_path)
    assert missed.returncode == 1 and "Seed 7, miss: openmp/threads" in missed.stdout and "MISSED" in missed.stdout

    (tmp_path / "7.truth").write_text(json.dumps({"job": asdict(LOCKS), "clock": {"run_s": 2, "cost": 0.01}}))
    assert verdicts("--again", tmp_path).returncode == 0

    (tmp_path / "7.json").write_text("{")
    assert "cannot be judged" in verdicts("--again", tmp_path).stderr
