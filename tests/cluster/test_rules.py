"""Cases for `promtool test rules`, on the rules as they are shipped. There is a sample each minute."""

from functools import partial

import pytest
import yaml

from tests.cluster.rule_cases import FILES, alert, run_case, written
from tests.prometheus_server import RULES, promtool

pytestmark = pytest.mark.standard

JOB = {"slurm_job": "7", "user": "ann"}
NODE = {"job": "ebpf-trace", "instance": "a"}
MINUTES = 40


def series(name, values, **labels):
    return {"series": (name if name == "up" else f"ebpf_trace_{name}") + written(labels), "values": values}


def rank(number, wait_s, job=JOB, instance="a", missed_s=0, age="0x40", call=None, observed="0+60x40"):
    """A rank that waits so many seconds of each minute."""
    labels = {**job, "instance": instance, "rank": number}
    return [
        series("rank_observed_seconds_total", observed, **labels),
        series("rank_wait_seconds_total", wait_s if isinstance(wait_s, str) else f"0+{wait_s}x{MINUTES}", **labels),
        series("rank_estimated_missed_wait_seconds_total", f"0+{missed_s}x{MINUTES}", **labels),
        series("oldest_call_age_seconds", age, **labels, **call or {}),
    ]


def ranks(*waits_s, **more):
    """The first two are on node a, and the rest on b."""
    return [each for n, wait_s in enumerate(waits_s) for each in rank(n, wait_s, instance="ab"[n > 1], **more)]


def pop(*expected, at="10m"):
    """Each is a job's labels, its parallel efficiency, load balance and communication efficiency, in percent."""
    return [
        {
            "expr": f"round(100 * slurm_job:ebpf_trace_{name}:ratio_rate5m)",
            "eval_time": at,
            "exp_samples": [{"labels": written(job), "value": values[index]} for job, *values in expected],
        }
        for index, name in enumerate(("parallel_efficiency", "load_balance", "communication_efficiency"))
    ]


@pytest.fixture
def check(tmp_path):
    return partial(run_case, tmp_path)


def test_promtool_accepts_the_files():
    result = promtool("check", "rules", "--lint-fatal", *FILES)
    assert (result.returncode, result.stdout.count("SUCCESS")) == (0, 2), result.stderr


def test_pop_metrics_span_the_nodes(check):
    check(ranks(30, 30, 12, 36), *pop((JOB, 55, 69, 80)))


def test_sampled_waits_count_with_their_estimate(check):
    check(rank(0, 6, missed_s=30) + rank(1, 6), *pop((JOB, 65, 72, 90)))


def test_another_users_claim_to_the_id_is_another_job(check):
    other = JOB | {"user": "bob"}
    check(ranks(30, 30) + ranks(6, 6, job=other), *pop((JOB, 50, 100, 50), (other, 90, 100, 90)))


def test_two_launches_of_one_user_are_two_jobs(check):
    late, even = ({"launch": f"run-0000000{number}", "user": "ann"} for number in (1, 2))
    hung = rank(0, 60, {"launch": "run-00000003", "user": "ann"}, age="0+60x40", call={"lib": "mpi"})
    summary = "Rank 1 on a arrives last: the others lose 40% of their time waiting for it."
    stuck = "A process of this job has been in one call for 30m 0s."
    check(
        ranks(30, 6, job=late) + ranks(6, 6, job=even) + hung,
        *pop((late, 70, 78, 90), (even, 90, 100, 90)),
        alert("Straggler", "30m", summary, **late, instance="a", rank="1"),
        alert("JobStuck", "30m", stuck, launch="run-00000003", user="ann"),
    )


def test_the_pods_of_a_namespace_are_one_job(check):
    pods = rank(0, 30, {"namespace": "ml", "pod": "p0"}) + rank(1, 6, {"namespace": "ml", "pod": "p1"}, "b")
    check(pods, *pop(({"namespace": "ml"}, 70, 78, 90)))


@pytest.mark.parametrize(
    "inputs",
    [ranks(30), ranks(50, 6) + rank(0, 50, instance="b"), rank(0, 50) + rank("other", 6) + rank("", 6)],
    ids=["one rank", "two launches", "no ranks"],
)
def test_what_cannot_be_compared_is_not_judged(check, inputs):
    check(inputs, *pop(), alert("Straggler", "30m"))


def test_a_rank_that_has_ended_no_longer_counts(check):
    check(ranks(30, 30) + rank(2, 0, age="0x8 stale"), *pop((JOB, 50, 100, 50)))


def test_a_job_that_only_waits(check):
    check(ranks(60, 61), *pop((JOB, 0, 100, 0)))


def test_a_restarted_exporter_changes_no_efficiency(check):
    restarted = rank(1, "0+12x6 stale 6+12x30", instance="b", observed="0+60x6 stale 30+60x30", age="0x6 stale 0x30")
    check(rank(0, 36) + restarted, *pop((JOB, 60, 75, 80)), *pop((JOB, 60, 75, 80), at="12m"))


def test_a_straggler_is_named_after_a_quarter_of_an_hour(check):
    summary = "Rank 2 on b arrives last: the others lose 40% of their time waiting for it."
    check(
        ranks(36, 36, 12, 36),
        alert("Straggler", "14m"),
        alert("Straggler", "17m", summary, **JOB, rank="2", instance="b"),
    )


def test_with_gpu_collectives_only_a_rank_that_hardly_waits_is_a_straggler(check):
    labels = {**JOB, "instance": "a", "lib": "nccl", "function": "ncclAllReduce", "category": "collective"}
    nccl = [series("call_duration_seconds_count", "0+100x40", **labels)]
    check(ranks(36, 36, 12, 36) + nccl, alert("Straggler", "30m"))
    summary = "Rank 2 on b arrives last: the others lose 55% of their time waiting for it."
    check(ranks(36, 36, 3, 36) + nccl, alert("Straggler", "17m", summary, **JOB, rank="2", instance="b"))


def test_one_of_two_ranks_can_be_the_straggler(check):
    summary = "Rank 0 on a arrives last: the others lose 25% of their time waiting for it."
    check(ranks(3, 18), alert("Straggler", "17m", summary, **JOB, rank="0", instance="a"))


@pytest.mark.parametrize("waits_s", [(30, 30, 20, 30), (3, 3, 3, 57)], ids=["slightly uneven", "an idle master"])
def test_no_straggler(check, waits_s):
    check(ranks(*waits_s), alert("Straggler", "30m"))


def test_a_hang_is_stuck_after_ten_minutes_and_has_no_straggler(check):
    call = {"lib": "mpi", "function": "MPI_Recv", "category": "point-to-point", "peer": "1"}
    check(
        rank(0, 60, age="0+60x40", call=call) + rank(1, 0) + rank(2, 60, instance="b", age="0+60x40", call=call),
        alert("JobStuck", "10m"),
        alert("JobStuck", "11m", "A process of this job has been in one call for 11m 0s.", **JOB),
        alert("Straggler", "30m"),
    )


RECEIVES = {"lib": "mpi", "function": "MPI_Recv"}


def node(instance, quiet, stuck="0x40", start="0x40"):
    """The series by which an exporter tells of a job's progress."""
    labels = {**JOB, "instance": instance}
    gauges = {"quiet_seconds": quiet, "stuck_seconds": stuck, "processes": "1x40"}
    return [
        *(series(name, values, **labels) for name, values in gauges.items()),
        series("start_time_seconds", start, instance=instance),
    ]


@pytest.mark.parametrize(
    ("quiet", "stuck", "lasted"),
    [
        pytest.param("0x40", "0x40", None, id="the other node's rank works"),
        pytest.param("0x15 60+60x24", "0x40", "15m", id="and then stops"),
        pytest.param("0x40", "0+60x40", "30m", id="a deadlock on one node"),
    ],
)
def test_a_long_wait_is_stuck_only_if_nothing_moves(check, quiet, stuck, lasted):
    waiter = rank(0, 60, age="0+60x40", call=RECEIVES) + node("a", "0+60x40", stuck)
    summary = lasted and f"A process of this job has been in one call for {lasted} 0s."
    check(waiter + rank(1, 0, instance="b") + node("b", quiet), alert("JobStuck", "30m", summary, **JOB))


@pytest.mark.parametrize(
    ("age", "lasted"),
    [("0+60x14 stale 30+60x24", "20m"), ("0+60x14 stale 0 0 0 60+60x21", None)],
    ids=["it stays hung", "it moves, and hangs again"],
)
def test_a_restart_does_not_end_the_alert(check, age, lasted):
    restarted = rank(0, 60, age=age, call=RECEIVES) + node("a", age, age, start="0x14 stale 930x24")
    summary = lasted and f"A process of this job has been in one call for {lasted} 0s."
    check(restarted, alert("JobStuck", "20m", summary, **JOB))


def test_an_idle_thread_is_not_stuck(check):
    check(rank(0, 0, age="0+60x40", call={"lib": "libc", "function": "read"}), alert("JobStuck", "30m"))


def errors(values, function="cuLaunchKernel", lib="cuda"):
    return [series("errors_total", values, **JOB, instance="a", lib=lib, function=function)]


@pytest.mark.parametrize(
    "values", ["0x14 1x25", "_x15 1x25", "_x15 1 stale"], ids=["a later call", "the first call", "then the job ends"]
)
def test_a_cuda_error_fires_for_ten_minutes(check, values):
    labels = {**JOB, "instance": "a", "function": "cuLaunchKernel"}
    check(
        errors(values),
        alert("CudaErrors", "14m"),
        *(alert("CudaErrors", at, "cuLaunchKernel fails on a.", **labels) for at in ("15m", "23m")),
        alert("CudaErrors", "27m"),
    )


def test_expected_failures_and_those_of_mpi_are_no_cuda_errors(check):
    inputs = errors("0+9x20", "cuPointerGetAttribute") + errors("0+9x20", "MPI_Send", "mpi") + errors("0x20")
    inputs += errors("0+9x20", "cudaPeekAtLastError", "cudart") + errors("0+9x20", "cuCtxEnablePeerAccess")
    inputs += errors("0+9x20", "cuMemRetainAllocationHandle")
    check(inputs, alert("CudaErrors", "5m"), alert("CudaErrors", "15m"))


@pytest.mark.parametrize("values", ["0x14 3x25", "_x15 3x25"], ids=["later", "before the first scrape"])
def test_lost_data(check, values):
    summary = "Calls on a go unrecorded (table_full). The exporter's log names the cure."
    check(
        [series("lost_total", values, **NODE, reason="table_full"), series("lost_total", "0x40", **NODE, reason="x")],
        alert("DataLost", "14m"),
        alert("DataLost", "15m", summary, **NODE, reason="table_full"),
        alert("DataLost", "27m"),
    )


def test_folded_ranks_are_reported_and_folded_functions_are_not(check):
    summary = "a has no room for the series of every rank, and counts 4 as other."
    check(
        [series("folded", "4x20", **NODE, what=what) for what in ("rank", "function")],
        alert("SeriesFolded", "9m"),
        alert("SeriesFolded", "10m", summary, **NODE, what="rank", severity="info"),
    )


@pytest.mark.parametrize("job", ["ebpf-trace", "another name"])
def test_a_silent_exporter(check, job):
    ours = {"job": job, "instance": "a"}
    inputs = [series("up", "1x4 0x20", **ours), series("up", "0x25", job="node", instance="a")]
    check(
        inputs + [series("start_time_seconds", "1x4 stale", **ours)] * (job != "ebpf-trace"),
        alert("ExporterDown", "9m"),
        alert("ExporterDown", "10m", "a does not answer, so its jobs are not seen.", **ours),
    )


def test_the_docs_list_every_rule(pytestconfig):
    groups = [group for name in FILES for group in yaml.safe_load((RULES / name).read_text())["groups"]]
    names = [rule.get("record") or rule["alert"] for group in groups for rule in group["rules"]]
    page = (pytestconfig.rootpath / "docs/dashboards.md").read_text()
    assert [name for name in names if f"`{name}`" not in page] == []
