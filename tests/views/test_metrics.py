"""The series that a run of profiles gives."""

import random
import re
from dataclasses import replace
from functools import cache

import pytest
from prometheus_client.openmetrics import parser as open_metrics
from prometheus_client.parser import text_string_to_metric_families

from ebpf_trace.profile.histogram import LATENCY
from ebpf_trace.profile.labels import labels_of
from ebpf_trace.profile.merge import fold
from ebpf_trace.profile.model import FunctionRow, InFlight, Kernel, Region, RegionCall
from ebpf_trace.views.prometheus import DETAILED, NODE, metrics
from ebpf_trace.views.prometheus.exposition import exposition
from ebpf_trace.views.prometheus.ledger import Ledger
from tests.made_up_jobs import SECOND, process, profile, row, solver
from tests.prometheus_server import check_metrics, samples, total

CALLS = "call_duration_seconds_count"
SERVERS_OWN = 7


@cache
def parsed(series):
    """The parser is slow, and most series are in every scrape."""
    [family] = text_string_to_metric_families(f"{series} 0\n")
    return family.samples[0].name, frozenset(family.samples[0].labels.items())


class Exporter:
    def __init__(self, limits=NODE):
        self.ledger, self.limits = Ledger(limits), limits

    def text(self, of):
        return exposition(self.ledger.update(of), self.limits.bounds_ns)

    def scrape(self, *processes, **fields):
        listed = [
            line.rpartition(" ") for line in self.text(profile(*processes, **fields)).splitlines() if line[0] != "#"
        ]
        found = {parsed(series): float(value) for series, _, value in listed}
        assert len(found) == len(listed) <= self.limits.series - SERVERS_OWN
        return found


def owner(job, uid=1000):
    return {"labels": {"slurm_job": str(job), "user": f"user{uid}"}, "uid": uid}


def greedy(job, uid=1000, ranks=128, functions=100, **fields):
    """A job that uses every series that it can."""
    every = {"errors": 1, "sized_bytes": 1, "unsized_calls": 1, "untimed_calls": 1, "spin_ns": 1, "sampled": True}
    rows = [row(f"f{n}", **every, estimated_calls=9, estimated_ns=9_000) for n in range(functions)]
    inside = (RegionCall("mpi", "f0", 1, 1),)
    names = {
        "kernels": tuple(Kernel(f"k{n}", 1, 1) for n in range(functions)),
        "regions": tuple(Region(f"r{n}", 1, 1, exact=False, functions=inside) for n in range(functions)),
    }
    fields |= owner(job, uid) | {"world_size": ranks, "overhead": 0.01}
    first = process(*rows, pid=job * 1000, rank=0, timing="exits", **names, **fields)
    return [first, *(process(rows[0], pid=job * 1000 + rank, rank=rank, **fields) for rank in range(1, ranks))]


def assert_none_fell(before, after):
    rising = ("_total", "_bucket", "_count", "_sum")
    assert [key for key in before if key[0].endswith(rising) and after.get(key, before[key]) < before[key]] == []


@pytest.mark.parametrize("limits", [NODE, DETAILED])
def test_bounds_are_the_schemes_own(limits):
    assert [LATENCY.upper(LATENCY.index(bound)) for bound in limits.bounds_ns] == sorted(set(limits.bounds_ns))


def test_le_is_inclusive_and_overflow_is_in_inf_alone():
    found = Exporter(DETAILED).scrape(process(row("MPI_Send", [0, 255, 256, 257, 1 << 38, (1 << 38) + 1, 1 << 50])))
    buckets = {le: total(found, "call_duration_seconds_bucket", le=le) for le in ("2.56e-07", "274.877906944", "+Inf")}
    assert buckets == {"2.56e-07": 3, "274.877906944": 5, "+Inf": 7}
    assert total(found, CALLS) == 7


def test_histograms_are_per_job():
    send = row("MPI_Send", [1_000], 100, errors=2, sized_bytes=800)
    ranks = (process(send, pid=pid, rank=pid % 2, **owner(pid // 2)) for pid in range(2, 6))
    found = Exporter().scrape(*ranks)
    of_job = {"slurm_job": "1", "user": "user1000", "lib": "mpi", "function": "MPI_Send"}
    names = (CALLS, "call_duration_seconds_sum", "errors_total", "bytes_total")
    assert [total(found, name, **of_job) for name in names] == [200, 0.0002, 4, 1600]
    assert total(found, CALLS, rank="0") is None


def test_what_is_unknown_has_no_series():
    found = Exporter().scrape(process(FunctionRow("omp", "GOMP_barrier", calls=5, untimed_calls=5, unsized_calls=5)))
    absent = ("errors_total", "bytes_total", "rank_wait_seconds_total", "world_size", "estimated_overhead_ratio")
    assert {total(found, name) for name in absent} == {None}
    assert [total(found, name) for name in (CALLS, "untimed_calls_total", "unsized_calls_total")] == [0, 5, 5]


def test_estimates_are_series_of_their_own():
    exporter = Exporter()
    polls = row("MPI_Test", [SECOND // 100], 100, category="poll")
    before = exporter.scrape(process(polls, rank=0))
    assert total(before, "inexact") is None
    for calls in (1000, 900, 1000):  # An estimate that is revised down and up again is not counted twice.
        sampled = replace(polls, sampled=True, exact=False, estimated_calls=calls, estimated_ns=calls * SECOND // 250)
        found = exporter.scrape(process(sampled, rank=0))
        assert total(found, "inexact", function="MPI_Test", reason="sampled") == 1
        assert [total(found, name) for name in (CALLS, "estimated_missed_calls_total")] == [100, 900]
        assert [total(found, f"rank_{kind}wait_seconds_total") for kind in ("", "estimated_missed_")] == [1, 3]


def test_a_hang_shows_as_waiting_and_as_the_oldest_call():
    region = InFlight("omp", "GOMP_parallel", 90 * SECOND, runs_user_code=True)
    hung = process(rank=3, seconds=100, in_flight=(region, InFlight("mpi", "MPI_Recv", 61 * SECOND, peer=0, depth=1)))
    brief = process(pid=101, rank=4, in_flight=(InFlight("mpi", "MPI_Send", 1_000),))
    exporter = Exporter()
    found = exporter.scrape(hung, brief)
    assert total(found, "oldest_call_age_seconds", rank="3", function="MPI_Recv", peer="0") == 61
    assert total(found, "rank_wait_seconds_total", rank="3") == 61
    assert found["ebpf_trace_oldest_call_age_seconds", frozenset({("rank", "4")})] == 1e-6
    assert total(exporter.scrape(replace(hung, ended=True)), "oldest_call_age_seconds") is None


def test_a_rank_counts_on_in_the_jobs_next_step():
    exporter = Exporter()
    first = process(row("MPI_Send", [SECOND]), rank=0)
    exporter.scrape(first)
    found = exporter.scrape(fold([first]), process(row("MPI_Send", [2 * SECOND]), pid=101, rank=0, seconds=5))
    assert [total(found, f"rank_{what}_seconds_total", rank="0") for what in ("wait", "observed")] == [3, 15]


def test_a_dropped_process_hides_no_later_calls():
    exporter = Exporter()
    exporter.scrape(process(row("MPI_Send", times=1000)), process(row("MPI_Send", times=1), pid=101))
    exporter.scrape(process(row("MPI_Send", times=1), pid=101))
    assert total(exporter.scrape(process(row("MPI_Send", times=6), pid=101)), CALLS) == 1006


@pytest.mark.standard
@pytest.mark.parametrize("seed", range(5))
def test_totals_stay_whole_and_no_counter_falls(seed):
    draw = random.Random(seed)
    exporter = Exporter(replace(NODE, series=500))
    running, ended, calls, before = {}, {}, 0, {}
    for pid in range(1, 60):
        running[pid] = (draw.randrange(6), {})
        for _, counts in running.values():
            name, number = f"f{draw.randrange(pid)}", draw.randrange(1, 100)
            counts[name] = counts.get(name, 0) + number
            calls += number
        processes = {
            pid: process(
                *(row(name, [pid**4], n) for name, n in counts.items()), pid=pid, rank=pid % 9, **owner(job, job % 2)
            )
            for pid, (job, counts) in running.items()
        }
        # The first process of each job stays, so that no job ends and takes its series away.
        for old in draw.sample(list(running), len(running) // 8):
            job = running[old][0]
            if old != min(pid for pid in running if running[pid][0] == job):
                del running[old]
                ended[job] = fold([processes.pop(old), *([ended[job]] if job in ended else [])])
        found = exporter.scrape(*processes.values(), *ended.values())
        assert total(found, CALLS) == calls
        assert_none_fell(before, found)
        assert {key for key in before if key[0].endswith("_count")} <= found.keys()
        before = found
    assert total(found, CALLS, function="other") > 0


def test_a_full_node_keeps_every_rank_and_its_busiest_functions():
    found = Exporter().scrape(*greedy(1))
    assert all(total(found, "rank_wait_seconds_total", rank=str(rank)) for rank in range(128))
    assert total(found, CALLS, function="f0") == 128
    assert total(found, CALLS) == 227
    assert total(found, CALLS, function="other") == total(found, "folded", what="function") < 40
    assert total(found, "kernel_launches_total") == 100


def test_names_are_bounded_even_with_room_to_spare():
    found = Exporter(replace(DETAILED, names=5)).scrape(*greedy(1, ranks=1, functions=30))
    assert (
        total(found, "region_calls_total", region="other")
        == total(found, "kernel_launches_total", kernel="other")
        == 25
    )


def test_one_user_cannot_crowd_out_another():
    exporter = Exporter()
    flood = [rank for job in range(1, 80) for rank in greedy(job, ranks=2, functions=20)]
    exporter.scrape(*flood)
    found = exporter.scrape(*flood, process(row("MPI_Send", times=7), pid=1, rank=0, **owner(99, uid=2000)))
    assert total(found, CALLS, user="user2000", function="MPI_Send") == 7
    assert total(found, CALLS) == 79 * 21 + 7
    assert total(found, "folded", what="job") > 0


def test_a_finished_job_is_scraped_once_and_then_gives_way():
    exporter = Exporter()
    exporter.scrape(*greedy(1))
    both = (*greedy(1, ended=True), *greedy(2, functions=30))
    assert total(exporter.scrape(*both), CALLS, slurm_job="1") == 227
    for _ in range(2):
        found = exporter.scrape(*both)
        assert total(found, CALLS) == total(found, CALLS, slurm_job="2") == 157
        assert total(found, CALLS, function="other") is None


def test_a_job_that_leaves_the_profile_frees_its_series():
    exporter = Exporter()
    for job in range(1, 6):
        found = exporter.scrape(*greedy(job, functions=40))
    assert total(found, CALLS) == total(found, CALLS, slurm_job="5") == 167
    assert total(found, CALLS, function="other") is None


def launched(number, *rows, rank=0, **fields):
    """A rank of ann's, outside Slurm."""
    ranked = process(*rows, pid=10 * number + rank, rank=rank, launch=str(number), labels={"user": "ann"}, **fields)
    return replace(ranked, uid=1, labels=labels_of(ranked))


@pytest.mark.standard
@pytest.mark.parametrize("each_scrape", [5, 200], ids=["a steady stream", "bursts"])
def test_a_churn_of_launches_stays_within_the_cap_and_counts_for_its_user(each_scrape):
    exporter, ended, last_seen, before = Exporter(), [], {}, {}
    for scrape in range(1, 1 + 1000 // each_scrape // 2):
        ended += (launched(len(ended) + 1, row("MPI_Send", times=3), ended=True) for _ in range(each_scrape))
        calm = process(row("MPI_Send", times=scrape), pid=1, rank=0, **owner(1, uid=2000))
        found = exporter.scrape(calm, *ended[-400:])
        assert total(found, CALLS, slurm_job="1", function="MPI_Send") == scrape
        assert_none_fell(before, found)
        before = found
        last_seen |= found
    assert total(last_seen, CALLS, user="ann") == 3 * len(ended)
    assert (total(last_seen, CALLS, launch="other") is None) == (each_scrape == 5)
    assert total(last_seen, "rank_wait_seconds_total", launch="other", rank="0") is None
    # Once the launches are forgotten, all their room is free again.
    assert total(exporter.scrape(calm), CALLS, user="ann") is None
    assert exporter.scrape(*greedy(2)).keys() == Exporter().scrape(*greedy(2)).keys()


def test_a_process_that_becomes_a_rank_is_not_counted_twice():
    def rankless(pid, calls):
        return process(row("GOMP_barrier", times=calls, lib="omp"), pid=pid, labels={"user": "ann"}, uid=1)

    exporter = Exporter()
    exporter.scrape(rankless(10, 100), rankless(99, 5))
    ranked = launched(1, row("GOMP_barrier", times=120, lib="omp"))
    found = exporter.scrape(ranked, rankless(99, 8))
    assert (total(found, CALLS, user="ann"), total(found, CALLS, **ranked.labels)) == (128, 20)


def test_losses_are_bounded_too():
    found = Exporter().scrape(lost={f"reason{n}": 1 for n in range(100)})
    assert total(found, "lost_total") == 100
    assert len(found) < 48


@pytest.mark.standard
def test_promtool_has_nothing_to_say():
    nasty = 'a"b\\c\nd\udcff\x1b{}' + "x" * 1000
    odd = process(row(nasty), kernels=(Kernel(nasty, 1, 1), Kernel(f"{nasty}2", 1, 1)), labels={"pod": nasty})
    text = Exporter().text(replace(solver(), processes=(*solver().processes, odd, *greedy(1, ranks=2, functions=30))))
    check_metrics(text)
    assert max(len(value) for _, labels in samples(text) for _, value in labels) == 200


def test_the_docs_list_every_metric(pytestconfig):
    page = (pytestconfig.rootpath / "docs/metrics.md").read_text()
    listed = set(re.findall(r"^\| `(\w+?)(?:_total)?` \| (counter|gauge|histogram) ", page, re.MULTILINE))
    defined = (metric for metric in vars(metrics).values() if isinstance(metric, metrics.Metric))
    assert listed == {(metric.name.removeprefix("ebpf_trace_"), metric.kind) for metric in defined}


def test_both_formats_give_back_the_same_series_whatever_a_name_holds():
    name = 'a"b},c="d\\'
    series = Ledger(DETAILED).update(profile(process(row(name), rank=0), *greedy(1, ranks=2, functions=3)))
    plain = text_string_to_metric_families(exposition(series, DETAILED.bounds_ns))
    strict = open_metrics.text_string_to_metric_families(exposition(series, DETAILED.bounds_ns, True) + "# EOF\n")
    listed = [(family.type, sample[:3]) for family in plain for sample in family.samples]
    assert listed == [(family.type, sample[:3]) for family in strict for sample in family.samples]
    assert name in {labels.get("function") for _, (_, labels, _) in listed}
