"""The rules must name the cause that analysis/ names. Made-up ranks go through the exporter's code and `promtool`."""

import random
from collections import Counter

import pytest
from prometheus_client.parser import text_string_to_metric_families

from ebpf_trace.analysis.findings import with_findings
from ebpf_trace.profile.stacks import STATES
from ebpf_trace.views.prometheus import NODE
from ebpf_trace.views.prometheus.exposition import exposition
from ebpf_trace.views.prometheus.ledger import Ledger
from tests.cluster.made_up import sampled_rank
from tests.cluster.rule_cases import alert, run_case, written
from tests.made_up_jobs import profile

pytestmark = pytest.mark.standard

CAUSE = "rank:ebpf_trace_cause:ratio_rate5m"
JOB = {"slurm_job": "7", "user": "alice"}
LATE = "Rank 1 on b arrives last: the others lose 50% of their time waiting for it."


def exported(*phases, minutes=8):
    """Each phase lists the ranks, for so many minutes. Rank 1 is alone on node b. There is a sample each minute."""
    steps = {}
    for phase in phases:
        for process in (at(60) for at in phase):
            for family in text_string_to_metric_families(
                exposition(Ledger(NODE).update(profile(process)), NODE.bounds_ns)
            ):
                for name, labels, value, *_ in family.samples:
                    if "rank" in labels:
                        key = name + written(labels | {"instance": "ab"[process.rank == 1]})
                        steps.setdefault(key, []).extend([value] * minutes)
    return [
        {"series": key, "values": " ".join(f"{sum(each[:n]):.9f}" for n in range(len(each) + 1))}
        for key, each in steps.items()
    ]


def job(late, typical=None, name="7", size=3):
    return [sampled_rank(name, n, size, **(late if n == 1 else typical or {"user": 0.3})) for n in range(size)]


def causes(expected, at="7m"):
    """`expected` has the cause and its extra share, by job."""
    samples = [
        {"labels": written(JOB | {"slurm_job": name, "rank": 1, "instance": "b", "cause": cause}), "value": permille}
        for name, (cause, share) in expected.items()
        for permille in [round(1000 * share)]
    ]
    return {"expr": f"round(1000 * {CAUSE})", "eval_time": at, "exp_samples": samples}


def judged(ranks):
    [finding] = with_findings(profile(*(at(300) for at in ranks))).findings
    assert finding.ranks == (1,)
    return finding.cause, finding.evidence.get("extra_share")


PLANTED = [
    ("compute", {"user": 0.8}),
    ("kernel", {"user": 0.3, "kernel": 0.5}),
    ("io", {"user": 0.3, "io": 0.2, "kernel": 0.3}),
    ("sleep", {"user": 0.3, "sleep": 0.5}),
    ("preempted", {"user": 0.3, "preempted": 0.5}),
    ("throttled", {"user": 0.3, "throttled": 0.5}),
    ("compute", {"user": 0.3, "sleep": 0.5, "others": {"user": 0.5}}),
    ("sleep", {"user": 0.3, "sleep": 0.2, "preempted": 0.3, "by_job": 1}),
    (None, {"user": 0.55, "sleep": 0.25}),
    (None, {"user": 0.3, "sleep": 0.5, "samples_per_s": 0.05}),
    (None, {"waiting": 0.2, "samples_per_s": 0}),
]


def test_each_cause_is_named_across_nodes_and_an_unclear_one_is_not(tmp_path):
    jobs = {str(number): job(late, name=str(number)) for number, (_, late) in enumerate(PLANTED)}
    assert [judged(ranks)[0] for ranks in jobs.values()] == [cause for cause, _ in PLANTED]
    expected = {str(number): (cause, 0.5) for number, (cause, _) in enumerate(PLANTED) if cause}
    run_case(tmp_path, exported([each for ranks in jobs.values() for each in ranks]), causes(expected))


def drawn(draw, whole):
    """That share of the time, over a few states."""
    weights = {state: draw.random() for state in draw.sample(STATES[1:], draw.randint(1, 3))}
    return {state: whole * weight / sum(weights.values()) for state, weight in weights.items()}


@pytest.mark.slow_variants
@pytest.mark.parametrize("seed", range(8))
def test_the_rules_agree_with_the_finding(tmp_path, seed):
    draw, jobs = random.Random(seed), {}
    for name in map(str, range(30)):
        usual, threads, size = Counter(drawn(draw, draw.uniform(0.1, 0.3))), draw.random() < 0.4, draw.randint(2, 5)
        jobs[name] = [
            sampled_rank(
                name,
                number,
                size,
                **Counter(drawn(draw, 0.2) if draw.random() < 0.2 else usual)
                + Counter(drawn(draw, draw.uniform(0.45, 0.7) if number == 1 else 0.03)),
                others=drawn(draw, draw.uniform(0.1, 2)) if threads and draw.random() < 0.7 else None,
                by_job=draw.choice([0, draw.random(), 1]),
                samples_per_s=draw.choice([0.15, 50, 50]),
            )
            for number in range(size)
        ]
    expected = {name: verdict for name, ranks in jobs.items() if (verdict := judged(ranks))[0]}
    assert len({cause for cause, _ in expected.values()}) >= 4 and len(expected) < len(jobs)
    run_case(tmp_path, exported([each for ranks in jobs.values() for each in ranks], minutes=5), causes(expected, "5m"))


def test_the_alert_gives_the_cause_and_goes_on_firing_when_that_changes(tmp_path):
    asleep, unclear, held = (
        {"user": 0.3, "sleep": 0.5},
        {"user": 0.55, "sleep": 0.25},
        {"user": 0.3, "throttled": 0.5},
    )
    late = {**JOB, "rank": "1", "instance": "b"}
    more = "for 50% more of its time than a typical rank."
    run_case(
        tmp_path,
        exported(*map(job, (asleep, unclear, asleep, unclear, held)), minutes=6),
        alert("Straggler", "14m"),
        alert("Straggler", "18m", f"{LATE} Cause: sleep, {more}", **late),
        alert("Straggler", "24m", LATE, **late),
        alert("Straggler", "30m", f"{LATE} Cause: throttled, {more}", **late),
    )


def test_an_alert_has_only_its_own_jobs_cause_whatever_the_user_is_called(tmp_path):
    odd = "o'x\"} or vector(1) #\\é{{"
    ranks = [sampled_rank("7", n, 2, user=0.3, io=0.5 * n, owner=odd) for n in (0, 1)]
    theirs, ours = alert("Straggler", "17m", LATE, **JOB, rank="1", instance="b"), {**JOB, "user": odd}
    summary = f"{LATE} Cause: io, for 50% more of its time than a typical rank."
    theirs["exp_alerts"] += alert("Straggler", "17m", summary, **ours, rank="1", instance="b")["exp_alerts"]
    run_case(tmp_path, exported(ranks + job({"user": 0.55, "sleep": 0.25}), minutes=18), theirs)


def test_a_balanced_job_adds_no_series(tmp_path):
    recorded = '{__name__=~".+:ebpf_trace_(lateness|state|typical_state|cause.*):.+"}'
    run_case(tmp_path, exported(job({"sleep": 0.3})), {"expr": recorded, "eval_time": "7m", "exp_samples": []})
