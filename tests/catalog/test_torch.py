"""PyTorch from pip, with gloo and torchrun. Importing it takes seconds, so each job serves several tests."""

import time

import pytest

from ebpf_trace.linux import procfs
from tests.drivers.torchrun import PROGRAMS, TORCH_ENV, on_cue, python, torchrun
from tests.harness import attached, printed, trace, until
from tests.regions.marked import calls_by_region, passes

pytestmark = [pytest.mark.kernel, pytest.mark.slow]

BY_HAND = {
    "all_reduce_coalesced": (1, 20),
    "reduce": (1, 44),
    "gather": (1, 76),
    "scatter": (1, 92),
    "reduce_scatter": (1, 164),
    "all_to_all_single": (1, 372),
    "send": (1, 148),
    "recv": (1, 148),
    "monitored_barrier": (1, None),
}
"""Calls and bytes of the functions that DDP and FSDP do not call."""


def ranks(run):
    return sorted((each for each in run.processes if each["rank"] is not None), key=lambda each: each["rank"])


def await_blocked(pid):
    """Until its main thread has slept, without waking, for longer than the pause between two cues."""

    def is_blocked():
        before = procfs.ran_ns(pid)
        time.sleep(0.3)
        return procfs.stat(pid, pid).state == "S" and procfs.ran_ns(pid) == before

    until(is_blocked)


@pytest.fixture(scope="module")
def every_call():
    run = trace(*torchrun(PROGRAMS / "calls.py", ranks=3), env=TORCH_ENV)
    assert run.status == 0, run.stderr
    return run


def test_each_call_has_its_count_and_its_bytes(every_call):
    expected = BY_HAND | {
        "all_reduce": (4 + 6, 100 * (8 + 4 + 2 + 1) + 6 * 400),
        "all_gather_into_tensor": (1 + 4, 68 + 4 * 64),
        "reduce_scatter_tensor": (1 + 4, 116 + 4 * 64),
        "finalize_backward": (6, None),
    }
    for rank in range(3):
        rows = every_call.rows(rank=rank)
        assert {name: (rows[name]["calls"], rows[name]["bytes"]) for name in expected} == expected
        assert rows["barrier"]["calls"] == (1 if rank == 1 else 6)
        assert all(row["exact"] and not row["untimed_calls"] for row in rows.values() if row["lib"] == "torch")
        sent = [(peer["rank"], peer["bytes"]) for peer in every_call.process(rank=rank)["peers"]]
        assert sent == [((rank + 1) % 3, 148)]


def test_record_function_makes_regions(every_call):
    for process in ranks(every_call):
        inner = "by hand/a name that is too long for a string's own buffer"
        expected = {"by hand": 1, inner: 4, "ddp": 6, "ddp/DistributedDataParallel.forward": 6, "fsdp": 4, "first": 1}
        assert expected.items() <= passes(process).items()
        assert process["unpaired_markers"] == 0
        assert "omp_in_parallel" not in every_call.calls()
        assert calls_by_region(process, "all_reduce") == {inner: 4, "ddp": 6}
        waits = calls_by_region(process, "Work.wait")
        assert (waits[inner], waits["by hand"]) == (4, 13)
        assert (
            calls_by_region(process, "broadcast")["by hand"] == calls_by_region(process, "all_gather")["by hand"] == 1
        )


def test_calls_are_kept_by_process_group(every_call):
    for process in ranks(every_call):
        groups = {each["communicator"]["name"]: each for each in process["communicators"]}
        assert groups["default_pg"]["communicator"]["members"] == [[0, 3, 1]]
        if process["rank"] == 1:
            assert "ends" not in groups
        else:
            assert (groups["ends"]["communicator"]["members"], groups["ends"]["calls"]) == ([[0, 2, 2]], 5 + 5)


def test_an_attached_job_has_ranks_helpers_a_straggler_and_waits_that_name_their_collective(tmp_path):
    with on_cue(tmp_path) as job:
        with attached(
            "-p",
            job.process.pid,
            "--lib",
            "cuda",
        ) as tracing:
            tracing.await_words("give --lib cuda,torch")
            assert "No process maps cuda yet. The job uses PyTorch" in tracing.stop().notes
        with attached("-p", job.process.pid, "--probe", "libtorch_cpu:c10d::ProcessGroupGloo::allreduce") as tracing:
            job.do("lag 30")
            run = tracing.stop()
        assert [(each["rank"], each["world_size"]) for each in ranks(run)] == [(0, 2), (1, 2)]
        agent = run.process(pid=job.process.pid)
        assert agent["rank"] is agent["helper_of"] is None
        for process in ranks(run):
            assert run.process(helper_of=process["pid"])["rank"] is None
            rows = run.rows(rank=process["rank"])
            assert (rows["all_reduce"]["calls"], rows["all_reduce"]["bytes"]) == (30, 30 * 400)
            assert [row["calls"] for name, row in rows.items() if "ProcessGroupGloo" in name] == [30]
        assert run.findings["straggler"]["ranks"] == [1]
        assert "MPI" not in run.stdout and run.stdout.count("its helper") == 2

        with attached(
            "-p",
            job.process.pid,
        ) as tracing:
            job.do("differ")
            for process in ranks(run):
                await_blocked(process["pid"])
            run = tracing.stop()
        waits = [
            (call["name"], each["name"]) for p in ranks(run) for call in p["in_flight"] for each in call["requests"]
        ]
        assert waits == [("Work.wait", "barrier"), ("finalize_backward", "all_reduce")]


def test_a_job_catches_timeouts_and_a_dead_peer_as_if_untraced(tmp_path):
    """Its ranks have no launcher, so their default group says who they are."""
    with (
        on_cue(tmp_path, lambda *command: [python(), *command]) as job,
        attached("-p", job.process.pid, "--exact", "--return-probes", "always") as tracing,
    ):
        job.do("train 1")
        assert job.do("time_out") == ["caught"] * 2
        job.do("train 1")
        assert job.do("lose_peer") == ["caught"] * 3
        job.tell("end")
        assert job.process.wait() == 0
        run = tracing.wait()
    assert [(each["rank"], each["world_size"]) for each in ranks(run)] == [(0, 2), (1, 2)]
    assert run.process(helper_of=run.process(rank=0)["pid"])["rank"] is None
    rows = run.rows(rank=0)
    assert (rows["finalize_backward"]["calls"], rows["finalize_backward"]["untimed_calls"]) == (3, 1)
    # A receive from a dead peer fails in its wait, unless gloo knows of the death by then.
    assert rows["Work.wait"]["calls"] == rows["Work.wait"]["untimed_calls"] == 3 - rows["recv"]["untimed_calls"]


def test_every_kind_of_work_and_each_device_has_its_probes():
    [library] = python().parent.parent.glob("lib/*/site-packages/torch/lib/libtorch_cpu.so")
    listing = printed("list", "--lib", "c10d", library)
    assert all(name in listing for name in ("c10d4Work4wait", "8RecvWork4wait", "allreduce_CPU", "allreduce_CUDA"))
    assert "cannot be traced" not in listing
