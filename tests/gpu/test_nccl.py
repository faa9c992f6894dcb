"""NCCL jobs: their communicators, their waiting, and who is late. Jobs run on the doubles of libcuda and NCCL."""

import json
import sys
import time

import pytest
from elftools.elf.elffile import ELFFile

from tests.gpu.doubles import ranks, training
from tests.harness import attached, printed, running
from tests.paths import PROGRAMS
from tests.wheels import installed

pytestmark = pytest.mark.kernel
OPTIONS = ("--exact", "--lib", "cuda,nccl")
HALTED_S = 4


def communicators(process):
    """By size."""
    return {row["communicator"]["size"]: row for row in process["communicators"]}


def declared_offsets(library):
    """Of the fields of struct ncclComm, by the library's debug information."""
    with open(library, "rb") as file:
        for unit in ELFFile(file).get_dwarf_info(relocate_dwarf_sections=False).iter_CUs():
            for entry in unit.get_top_DIE().iter_children():
                if (name := entry.attributes.get("DW_AT_name")) and name.value == b"ncclComm" and entry.has_children:
                    fields = (each.attributes for each in entry.iter_children() if each.tag == "DW_TAG_member")
                    return {f["DW_AT_name"].value.decode(): f["DW_AT_data_member_location"].value for f in fields}
    raise AssertionError("no struct ncclComm")


def test_a_late_attach_reads_objects_as_the_real_libraries_lay_them_out(libcuda):
    [library] = installed("nccl").rglob("libnccl.so.2")
    offsets = json.dumps(declared_offsets(library))
    with running(sys.executable, PROGRAMS / "gpu/laid_out.py", libcuda, library, offsets) as job:
        assert job.stdout.readline() == "5 12\n"
        with attached("-p", job.pid, *OPTIONS) as tracing:
            job.stdin.write("\n")
            assert job.stdout.readline() == "called\n"
            process = tracing.stop().process()
    [row] = process["communicators"]
    assert (row["lib"], row["rank"], row["calls"], row["collectives"]) == ("nccl", 5, 5, 4)
    assert (row["communicator"]["size"], row["communicator"]["context"]) == (12, 0x0123456789AB)
    assert (row["begun"], row["launched"]) == (None, 41)
    names = {kernel["calls"]: kernel["name"] for kernel in process["kernels"]}
    assert names.pop(3).startswith("kernel 0x")
    assert names == {1: "saxpy(int, float, float*, float*)", 2: "triton_fused_0"}


def steps(program, folder, count, options=OPTIONS, **work):
    with ranks(program, folder, count, **work) as job, attached(*job.options, *options) as tracing:
        job.go(until="stepped")
        return tracing.stop()


def test_syncs_are_waiting_and_a_rank_that_never_waits_for_its_gpu_is_late(build, tmp_path):
    run = steps(training(build), tmp_path, 30, host_ms=(5, 120, 5))
    for rank in range(3):
        process = run.process(rank=rank)
        rows = communicators(process)
        assert [rows[3][key] for key in ("rank", "collectives", "begun", "launched")] == [rank, 30, 30, 30]
        assert ((rows[2]["rank"], rows[2]["begun"]) == (rank - 1, 1)) if rank else rows.keys() == {3}
        synced_ns = run.rows(rank=rank)["cuStreamSynchronize"]["total_ns"]
        starting_ns = process["observed_ns"] - process["active_ns"]
        assert 0.95 * synced_ns - starting_ns <= process["communicating_ns"] <= 1.02 * synced_ns + 1e7
    assert len({communicators(process)[3]["communicator"]["context"] for process in run.processes}) == 1
    assert run.findings["straggler"]["ranks"] == [1] and "gpu_wait" not in run.findings
    assert "cuStreamSynchronize (training.c:" in run.findings["straggler"]["text"]
    assert run.profile["efficiency"][0]["load_balance"] < 0.6

    (saved := tmp_path / "saved.json").write_text(json.dumps(run.profile))
    table = printed("report", saved).partition("Time by communicator")[2]
    assert "NCCL" in table and "ranks 0-2" in table and "ranks 1-2" in table


def test_a_sync_inside_pytorchs_wait_counts_once(build, tmp_path):
    run = steps(training(build, in_torch=True), tmp_path, 12, options=["--exact"], host_ms=(60,) * 3, gpu_ms=(40,) * 3)
    for rank in range(3):
        rows = run.rows(rank=rank)
        assert rows["Work.wait"]["calls"] == rows["cuStreamSynchronize"]["calls"] == 12
        assert 0.5 < run.process(rank=rank)["communicating_ns"] / rows["Work.wait"]["total_ns"] < 1.2


def test_more_gpu_work_on_one_rank_blames_nobody(build, tmp_path):
    """Rank 0 waits least, as its host has the most to do. All wait for the GPU of rank 2."""
    run = steps(training(build), tmp_path, 25, host_ms=(50, 0, 0), gpu_ms=(1, 1, 120))
    assert run.findings.keys() == {"gpu_wait"}
    assert "The host's calls cannot tell whether a rank is late" in run.findings["gpu_wait"]["text"]


def hang(program, folder, attach):
    """Rank 2 skips the last collective. We attach before the "start", before that "collective", or "after" it."""
    with ranks(program, folder, 41, last=(1, 1, 0)) as job:
        stages = [lambda: job.go(until="stepped"), job.go]
        before = ("start", "collective", "after").index(attach)
        for stage in stages[:before]:
            stage()
        with attached(*job.options, *OPTIONS) as tracing:
            for stage in stages[before:]:
                stage()
            time.sleep(HALTED_S)
            return tracing.stop()


@pytest.mark.slow_variants
@pytest.mark.parametrize(
    ("nccl", "attach", "place"),
    [
        ("static", "collective", "communicator of ranks 0-2"),
        ("shared", "after", "communicator of ranks 0-2"),
        ("old", "start", "communicators of all 3 ranks"),
    ],
)
def test_the_rank_with_fewer_collectives_is_named(build, tmp_path, nccl, attach, place):
    finding = hang(training(build, nccl), tmp_path, attach).findings["behind"]
    assert finding["text"] == f"Rank 2 has issued 41 collectives on the NCCL {place}, and its peers 42."
    assert finding["ranks"] == [2]


@pytest.mark.slow
def test_counts_that_began_with_the_attach_are_not_compared(build, tmp_path):
    run = hang(training(build, "old"), tmp_path, "collective")
    assert {(row["begun"], row["launched"]) for each in run.processes for row in each["communicators"]} == {
        (None, None)
    }
    assert "behind" not in run.findings
