"""The findings that rest on the GPUs' own figures, and the cases in which they must keep quiet."""

import json
from dataclasses import replace

import pytest

from ebpf_trace.analysis.findings import with_findings
from ebpf_trace.profile import file
from ebpf_trace.profile.gpus import Gpu, Xid, in_use
from ebpf_trace.profile.merge import merge
from tests.profile.made_up import START, ns, process, profile, row

GIB = 1 << 30


def gpu(index, use=1.0, mhz=1900, host="node1", seconds=10, **fields):
    lowered = {key: ns(seconds * fields.pop(key)) for key in ("heat", "power_cap", "setting") if key in fields}
    usual = {"model": "X", "own_use": use, "foreign_use": 0, "memory_bytes": 20 * GIB, "power_limit_w": 700}
    figures = {"observed_ns": ns(seconds), "use": use, "clock_mhz": mhz, "max_clock_mhz": 1980, "lowered_ns": lowered}
    return Gpu(f"{host}-{index}", index, **usual | figures | fields)


def cuda(sync_s):
    return row("cuLaunchKernel", 0.01, 100, "launch", "cuda"), row("cuCtxSynchronize", sync_s, 100, "sync", "cuda")


def mpi_job(*gpus):
    """Rank 0 waits 4 s longer for its GPU, and the others for rank 0."""
    waits = [(9.5, 0.1)] + [(5.5, 4.1)] * (len(gpus) - 1)
    return [
        process(rank, *cuda(sync_s), row("MPI_Allreduce", mpi_s), gpus=(own,))
        for rank, (own, (sync_s, mpi_s)) in enumerate(zip(gpus, waits, strict=True))
    ]


def nccl_job(*gpus):
    calls = *cuda(9), row("ncclAllReduce", 0.01, lib="nccl")
    return [process(rank, *calls, gpus=(own,), host=own.uuid.split("-")[0]) for rank, own in enumerate(gpus)]


def findings(processes):
    return {each.kind: each for each in with_findings(profile(*processes)).findings if each.kind != "gpu_wait"}


PEERS = [gpu(index, 0.55) for index in (1, 2, 3)]


@pytest.mark.parametrize(
    ("own", "words"),
    [
        (gpu(0, mhz=1100, heat=1), "GPU 0's clock is lowered for heat (1,100 MHz on average, against 1,900 in the"),
        (gpu(0, mhz=1100, power_cap=1, power_limit_w=300), "GPU 0's clock is held down by a lower power limit"),
        (gpu(0, mhz=1100, setting=1), "GPU 0's clock is set lower"),
        (gpu(0, own_use=0.55, foreign_use=0.45), "other processes take 45% of GPU 0"),
    ],
)
def test_the_cause_is_the_gpu_where_its_figures_explain_the_lateness(own, words):
    [(kind, late)] = findings(mpi_job(own, *PEERS)).items()
    assert (kind, late.ranks, late.cause) == ("straggler", (0,), "gpu") and words in late.text


@pytest.mark.parametrize(
    "own",
    [
        gpu(0),
        gpu(0, mhz=1100, power_cap=1),
        gpu(0, mhz=1800, heat=1),
        gpu(0, mhz=1100, setting=1, model="Y"),
        gpu(0, 0.1, mhz=1100, setting=1),
        gpu(0, mhz=None, lowered_ns=None),
    ],
    ids=["more work", "at everyone's power cap", "too little", "another model", "mostly idle", "not supported"],
)
def test_otherwise_the_cause_stays_unknown(own):
    assert findings(mpi_job(own, *PEERS))["straggler"].cause is None


def test_gpus_that_wait_for_one_another_are_compared_across_hosts():
    gpus = [gpu(index, host=host) for host in ("a", "b") for index in (0, 1)]
    gpus[3] = gpu(1, mhz=1200, heat=0.9, host="b")
    [late] = findings(nccl_job(*gpus)).values()
    assert (late.kind, late.ranks, late.cause) == ("straggler", (3,), "gpu")
    assert "the clock of GPU 1 of b is lowered for heat" in late.text


@pytest.mark.parametrize(("use", "late"), [(0.7, (0,)), (0.98, None), (None, None)])
def test_a_host_that_waits_less_is_late_if_its_gpu_is_idle_meanwhile(use, late):
    first, *others = nccl_job(gpu(0, use), gpu(1), gpu(2), gpu(3))
    found = findings([replace(first, functions=(*cuda(6), first.functions[-1])), *others])
    assert {kind: each.ranks for kind, each in found.items()} == ({"straggler": late} if late else {})


def test_two_ranks_on_one_gpu_are_late_where_the_others_have_their_own():
    half = gpu(0, own_use=0.5)
    late = findings(nccl_job(half, half, gpu(2), gpu(3), gpu(4)))["straggler"]
    assert late.ranks == (0, 1) and "GPU 0 has more of the job's ranks than the others" in late.text
    assert findings(nccl_job(half, half, *[gpu(1, own_use=0.5)] * 2)) == {}


def test_clocks_that_differ_under_one_power_cap_are_healthy():
    assert findings(nccl_job(*(gpu(index, mhz=1400 + 150 * index, power_cap=1) for index in range(4)))) == {}


def test_if_all_gpus_are_hot_none_is_late():
    [slowed] = findings(nccl_job(*(gpu(index, mhz=1200, heat=0.8) for index in range(2)))).values()
    assert slowed.kind == "gpu_slowed" and slowed.text == (
        "The clocks of GPUs 0, 1 are lowered for heat 80% of the time, which slows ranks 0-1: "
        "1,200 MHz on average, of 1,980."
    )


@pytest.mark.parametrize(
    ("sync_s", "mpi_s", "uses", "starved"),
    [
        (0.1, 0.1, [0.1], True),
        (3.5, 0.1, [0.35], True),
        (0.1, 0.1, [0.95], False),
        (0.1, 0.1, [0.95, 0.1], False),
        (0.1, 7, [0.25], False),
        (9, 0.1, [0.2], False),
        (0.1, 0.1, [None], True),
    ],
    ids=["idle", "idle between syncs", "overlapped", "one of two busy", "waits for others", "in syncs", "unknown"],
)
def test_starved(sync_s, mpi_s, uses, starved):
    gpus = tuple(gpu(index, use) for index, use in enumerate(uses))
    found = findings([process(0, *cuda(sync_s), row("MPI_Allreduce", mpi_s), gpus=gpus)])
    assert ("gpu_starved" in found) == starved


def test_a_stray_context_is_known_by_its_use_or_else_by_its_memory():
    stray, own = gpu(0, own_use=0, memory_bytes=GIB // 2), gpu(3)
    assert in_use([stray, own]) == [own] and in_use([stray]) == [stray]
    unsampled = [replace(each, own_use=None) for each in (stray, own, gpu(4, memory_bytes=2 * GIB))]
    assert in_use(unsampled) == unsampled[1:]


def test_only_errors_on_a_gpu_in_use_are_findings():
    def with_xid(code, own):
        return replace(own, xids=(Xid(code, 1, START),))

    assert findings([process(3, gpus=(with_xid(31, gpu(0, own_use=0)), with_xid(45, gpu(3))))]) == {}
    assert "usually a fault of the program" in findings([process(3, gpus=(with_xid(31, gpu(3)),))])["gpu_xid"].text
    assert (
        "GPU 3, of rank 3, reported Xid 999 at" in findings([process(3, gpus=(with_xid(999, gpu(3)),))])["gpu_xid"].text
    )


def test_runs_that_follow_each_other_are_averaged_by_time_and_survive_a_file():
    first = gpu(0, 1.0, heat=0.5, xids=(Xid(31, 1, START),))
    second = gpu(0, 0.2, seconds=30, mhz=None, memory_bytes=GIB, lowered_ns=None, xids=(Xid(31, 2, START + 20),))
    runs = [
        profile(process(0, *cuda(1), gpus=(each,)), run_id=str(at), start_time=START + at, end_time=START + at + 10)
        for at, each in ((0, first), (10, second))
    ]
    text = file.to_json(merge(runs))
    [merged] = file.from_json(text).processes[0].gpus
    assert merged == replace(first, observed_ns=ns(40), use=0.4, own_use=0.4, xids=(Xid(31, 3, START + 20),))
    assert json.loads(text)["processes"][0]["gpus"][0]["power_w"] is None
