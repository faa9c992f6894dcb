"""A column is one declaration in the model. Sums, the file and CSV follow from it."""

import json
import subprocess
import sys
from dataclasses import dataclass, is_dataclass
from pathlib import Path
from shutil import copytree
from typing import Annotated, get_args

import pytest

import ebpf_trace
from ebpf_trace.profile import sums
from ebpf_trace.profile.columns import columns_of
from ebpf_trace.profile.model import FunctionRow, Process, Profile, RegionCall
from tests.profile.made_up import START, process


def added_classes(cls):
    yield cls
    for column in columns_of(cls):
        if sums.TABLE in column.declarations:
            yield from added_classes(get_args(column.hint)[0])


def test_every_field_that_is_added_up_has_a_rule():
    classes = [Profile, *added_classes(Process)]
    assert {FunctionRow, RegionCall} < set(classes) and all(map(is_dataclass, classes))
    for cls in classes:
        assert list(sums.rules_of(cls)) == [column.name for column in columns_of(cls)]
    assert all(sums.KEY in sums.rules_of(cls).values() for cls in classes[2:])


def test_a_field_with_no_rule_is_refused():
    @dataclass(frozen=True)
    class Forgotten(FunctionRow):
        faults: int = 0

    with pytest.raises(TypeError, match=r"Forgotten\.faults does not declare how it adds up"):
        sums.combine([Forgotten("mpi", "MPI_Send", faults=1), Forgotten("mpi", "MPI_Send", faults=2)])


def test_a_value_that_the_caller_owes_is_demanded():
    with pytest.raises(TypeError, match="needs a value for folded"):
        sums.add([process(0), process(1)], ended=True)


@pytest.mark.parametrize(
    ("rule", "values", "total"),
    [
        (sums.SUM_OF_KNOWN, [1, None, 2], 3),
        (sums.SUM_OF_KNOWN, [None, None], None),
        (sums.SUM_IF_ALL_KNOWN, [1, None, 2], None),
        (sums.MIN, [3, None, 0], 0),
        (sums.EARLIEST, [0, 5, 7], 5),
        (sums.COMMON, [4, None], None),
        (sums.COMMON_IF_KNOWN, [4, None], 4),
        (sums.SUM_BY_POSITION, [(1,), (2, 3)], (3, 3)),
    ],
)
def test_rules_keep_unknown_values_unknown(rule, values, total):
    @dataclass
    class Row:
        value: Annotated[object | None, rule]
        name: Annotated[str, sums.KEY] = "same"

    assert sums.add(list(map(Row, values))).value == total


def test_one_line_of_the_model_makes_a_column(tmp_path):
    """On a copy of the source. Two runs in a row traced one process, so `report` adds their rows."""
    model = copytree(Path(ebpf_trace.__file__).parent, tmp_path / "ebpf_trace") / "profile/model.py"
    line = "    faults: Annotated[Count | None, sums.SUM_OF_KNOWN] = None\n"
    model.write_text(model.read_text().replace("    @property\n    def bytes(", f"{line}    @property\n    def bytes("))

    def report(form, *faults):
        for run, number in enumerate(faults):
            rows = [{"lib": "mpi", "name": "MPI_Send", "calls": 1, "faults": number}]
            times = {"start_time": START + run, "end_time": START + run + 1}
            processes = [{"pid": 9, "start_time": START, "functions": rows}]
            (tmp_path / f"{run}.json").write_text(json.dumps({"format": 1, **times, "processes": processes}))
        command = [sys.executable, "-m", "ebpf_trace", "report", ".", "--format", form]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    assert json.loads(report("json", 2, 3).stdout)["processes"][0]["functions"][0]["faults"] == 5
    heading, row = report("csv", 2, 3).stdout.splitlines()
    assert heading.endswith(",coverage,lost,faults") and row.endswith(",5")
    assert "functions[0].faults: expected int >= 0" in report("json", 2, -3).stderr
