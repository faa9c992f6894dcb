"""The files in released/ were written by commit 8b57d22. Users hold files like them, so never rewrite them.

They come from one MPI and OpenMP program of three ranks, which has region markers and calls a double of the CUDA
driver. traced.json is a whole run of 30 steps. hung.json is a trace of a deadlock, stuck.json is what `stuck` said of
that deadlock, and merged.json is `report` of those two.
"""

import csv
import json
from pathlib import Path

import pytest

from ebpf_trace.profile.file import read, to_json
from ebpf_trace.profile.merge import totals
from tests.harness import printed
from tests.profile.made_up import leaves

FOLDER = Path(__file__).with_name("released")
each_file = pytest.mark.parametrize("name", ["traced.json", "hung.json", "stuck.json", "merged.json"])


@each_file
def test_every_value_survives_reading_and_writing(name):
    stored = dict(leaves(json.loads((FOLDER / name).read_bytes())))
    written = dict(leaves(json.loads(to_json(read(FOLDER / name)))))
    assert len(stored) > 100
    assert {path: written.get(path, "missing") for path in stored} == stored


def test_the_traced_run_holds_what_the_program_did():
    processes = read(FOLDER / "traced.json").processes
    rows = {row.name: row for row in totals(processes)}
    assert (rows["MPI_Sendrecv"].calls, rows["MPI_Sendrecv"].bytes) == (90, 90 * 4096)
    assert (rows["pack"].errors, rows["pack"].group) == (3, "packing")
    assert rows["MPI_Iprobe"].sampled and rows["MPI_Iprobe"].estimated_calls > rows["MPI_Iprobe"].calls
    [first] = [process for process in processes if process.rank == 0]
    assert {(*region.parents, region.name) for region in first.regions} == {
        ("step",),
        ("step", "solve"),
        ("step", "halo"),
    }
    assert [(peer.rank, peer.calls) for peer in first.peers] == [(1, 30)]
    assert [(kernel.name, kernel.calls) for kernel in first.kernels] == [("stencil", 30)]
    assert [(str(body.site), len(body.thread_ns)) for body in first.parallel_regions] == [("solver.c:34", 2)]
    assert {site.name: str(site.site) for site in first.call_sites}["MPI_Sendrecv"] == "solver.c:43"


@pytest.mark.standard
@each_file
def test_every_report_format_runs(name, tmp_path):
    path, function = FOLDER / name, "MPI_Sendrecv" if name == "traced.json" else "MPI_Recv"
    stored = json.loads(path.read_bytes())
    text, page = printed("report", path), printed("report", path, "--format", "html")
    assert function in text and function in page
    assert function in {row["name"] for row in csv.DictReader(printed("report", path, "--format", "csv").splitlines())}
    findings = json.loads(printed("report", path, "--format", "json"))["findings"]
    assert findings == [finding | {"cause": None} for finding in stored["findings"]]
    # TAU's format has no place for a call in flight, so a look by `stuck` gives it nothing to write.
    printed("report", path, "--format", "tau", "--output", tmp_path / "tau", status=int(name == "stuck.json"))
    assert bool(list(tmp_path.glob("tau/profile.*"))) == (name != "stuck.json")
