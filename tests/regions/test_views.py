"""Regions in CSV, in `diff` and in TAU's files, from made-up profiles."""

import csv
import io
from dataclasses import replace

import pytest

from ebpf_trace.analysis.compare import compare, run_of
from ebpf_trace.profile.model import Region
from ebpf_trace.views.csv import to_csv
from ebpf_trace.views.diff import to_text
from ebpf_trace.views.tau import to_files
from tests.profile.made_up import process, profile, row

STEP = Region("step", 100, 4 * 10**9, phase=True)
SOLVE = Region("solve", 200, 2 * 10**9, ("step",))


def job(*regions, ranks=2):
    rows = (row("MPI_Allreduce", 2), row("MPI_Send", 1))
    return profile(*(process(rank, *rows, regions=regions) for rank in range(ranks)))


def lines(of):
    return list(csv.DictReader(io.StringIO(to_csv(of))))


def test_csv_has_a_line_for_each_region_of_each_process():
    found = [list(line.values())[-5:] for line in lines(job(STEP, replace(SOLVE, exact=False))) if not line["name"]]
    assert found == 2 * [
        ["step", "100", "4000000000", "true", "true"],
        ["step/solve", "200", "2000000000", "false", "false"],
    ]


def test_regions_change_no_column_and_no_sum_of_the_functions():
    plain, marked = lines(job()), lines(job(STEP, Region("MPI_Send", 7, 7)))
    columns = list(plain[0])
    assert list(marked[0])[: len(columns)] == columns and "region" not in columns
    assert [{key: line[key] for key in columns} for line in marked if line["name"]] == plain
    for key in ("calls", "total_ns", "self_ns"):
        assert sum(int(line[key]) for line in marked) == sum(int(line[key]) for line in plain)


@pytest.mark.parametrize("name", ["=1+1", "+5", "-a", "@a", "007", "3/4", "1e5", "12:30", "50%", "TRUE", "#N/A", "'a"])
def test_a_name_that_a_spreadsheet_would_interpret_stays_text(name):
    names = [name, "2d solve", 'a,"b"\n;=1']
    found = [line["region"] for line in lines(job(*(Region(each, 1, 1) for each in names), ranks=1))]
    assert found[2:] == [f"'{name}", "2d solve", 'a,"b"\\n;\'=1']


def test_diff_adds_a_table_of_regions_and_changes_nothing_else():
    slower = (replace(STEP, total_ns=7 * 10**9), replace(SOLVE, total_ns=5 * 10**9, exact=False))
    comparison = compare(run_of(job(STEP, SOLVE)), run_of(job(*slower, Region("compute\x1b", 10, 10**9), ranks=4)))
    plain = to_text(compare(run_of(job()), run_of(job(ranks=4))))
    assert [line.split() for line in to_text(comparison).removeprefix(plain).strip().splitlines()] == [
        ["Region", "Before", "After", "Change", "Calls/s"],
        ["region", "step", "40.0%", "70.0%", "+75.0%", "10", "->", "10"],
        ["region", "step/solve", "+", "20.0%", "50.0%", "-", "20", "->", "20"],
        ["region", "compute\\x1b", "0.0%", "10.0%", "new", "0", "->", "1.0"],
        ["+", "not", "exact", "in", "one", "of", "the", "runs"],
    ]
    assert not comparison.regressions(0.1)


def test_regions_of_one_run_alone_are_not_called_new():
    assert to_text(compare(run_of(job()), run_of(job(STEP)))).endswith("\n\nOnly the later run has regions.\n")


def test_taus_files_have_no_empty_section_of_user_events():
    """pprof reports one as an error, for each file."""
    assert [text.splitlines()[-1] for _, text in to_files(job(STEP))] == 2 * ["0 aggregates"]
