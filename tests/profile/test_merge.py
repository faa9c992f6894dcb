from dataclasses import replace

import pytest

from ebpf_trace.errors import TraceError
from ebpf_trace.profile import inputs
from ebpf_trace.profile.file import from_json, read, to_json
from ebpf_trace.profile.histogram import count
from ebpf_trace.profile.jobs import jobs_of
from ebpf_trace.profile.merge import coverage, fold, merge, totals
from ebpf_trace.profile.model import FunctionRow
from tests.profile.made_up import START, STORED, call, ns, process, profile, row


def node(number, calls=100, **fields):
    ranks = [process(2 * number + index, row("MPI_Barrier", 1, calls), pid=index + 1) for index in (0, 1)]
    return profile(*ranks, world=6, **{"run_id": f"run{number}", "host": f"node{number}", "lost": {"full": 1}} | fields)


def calls(merged):
    return sum(total.calls for total in totals(merged.processes))


def test_nodes_merge_in_rank_order_and_keep_their_hosts():
    merged = merge([node(2), node(0)])
    assert [(each.rank, each.host) for each in merged.processes] == [
        (0, "node0"),
        (1, "node0"),
        (4, "node2"),
        (5, "node2"),
    ]
    assert (merged.host, merged.lost, coverage(merged)) == (None, {"full": 2}, "4 of 6 ranks")
    assert coverage(merge([merged, node(1)])) is None


def test_a_run_counts_once_however_it_is_given():
    both = from_json(to_json(merge([node(0), node(1)])))
    assert merge([node(0), node(0)]) == node(0)
    assert merge([node(1), both, node(0), both]) == both
    assert calls(merge([node(0, calls=300, end_time=START + 30), node(0)])) == 600


def test_merged_profiles_that_overlap_in_part_are_refused():
    with pytest.raises(TraceError, match="both hold run run1"):
        merge([merge([node(0), node(1)]), merge([node(1), node(2)])])


def test_two_tracers_on_one_process_count_once_and_windows_in_a_row_add_up():
    beside = merge([node(0), node(0, run_id="beside")])
    assert (calls(beside), len(beside.processes)) == (200, 2)
    assert "two runs at once" in beside.notes[0]
    later = merge([node(0), node(0, run_id="later", start_time=START + 20, end_time=START + 30)])
    assert (calls(later), later.processes[0].observed_ns, later.notes) == (400, ns(20), ())


def test_a_look_by_stuck_adds_its_state_to_the_traced_process():
    look = profile(process(0, call("MPI_Recv", 1), pid=1, state="hung"), world=6, host="node0", end_time=START + 11)
    first = merge([node(0), look]).processes[0]
    assert (first.state, first.in_flight[0].name, first.functions[0].calls) == ("hung", "MPI_Recv", 100)


def test_totals_keep_estimates_apart_and_unknowns_unknown():
    sampled = row("MPI_Test", 1, 10, exact=False, sampled=True, estimated_calls=1000, estimated_ns=ns(100))
    counted = row("MPI_Test", 2, 5, spin_ns=ns(1), sized_bytes=40)
    (total,) = totals([process(0, sampled), process(1, counted), process(2, FunctionRow("mpi", "MPI_Test", calls=3))])
    assert (total.calls, total.total_ns, total.untimed_calls, count(total.latency)) == (18, ns(3), 3, 15)
    assert (total.exact, total.estimated_calls, total.estimated_ns) == (False, 1008, ns(103))
    assert (total.bytes, total.sized_bytes, total.errors) == (None, 40, None)


def test_folding_keeps_totals_whole_in_any_order():
    processes = read(STORED).processes
    at_once = fold(processes * 2)
    assert fold([fold(processes), fold(processes[:2]), *processes[2:]]) == at_once
    assert (at_once.pid, at_once.rank, at_once.folded, at_once.job) == (None, None, 12, "12")
    assert totals([at_once]) == totals(processes * 2)
    assert (at_once.call_sites[0].calls, at_once.kernels[0].calls, at_once.regions[0].functions[0].calls) == (
        600,
        80,
        200,
    )
    assert sum(peer.calls for peer in at_once.peers) == 616
    assert at_once.parallel_regions[0].thread_ns == (ns(5.8), ns(5.6))


@pytest.mark.parametrize(
    "second", [{"job": "13"}, {"launch": "b"}, {"comm": "other"}, {"start_time": START}, {"uid": 7}]
)
def test_jobs_are_told_apart(second):
    both = profile(*(process(rank, pid=rank + 1) for rank in (0, 1)), world=2)
    others = tuple(replace(each, pid=each.pid + 10, **second) for each in both.processes)
    jobs = jobs_of(replace(both, processes=both.processes + others))
    assert sorted([each.pid for each in job.processes] for job in jobs) == [[1, 2], [11, 12]]
    assert len({job.name for job in jobs}) == 2


@pytest.mark.parametrize(
    ("launches", "pids"),
    [
        ([("a", 0), (None, 1)], [[1, 2]]),
        ([("a", 0), (None, 0)], [[1], [2]]),
        ([("a", 0), ("b", 0), (None, 1)], [[1], [2], [3]]),
        ([("a", 0), ("b", 1), (None, 1)], [[1, 3], [2]]),
    ],
)
def test_a_rank_with_no_launch_joins_the_only_one_that_lacks_it(launches, pids):
    ranks = (
        replace(process(rank, pid=pid), launch=launch, world_size=2) for pid, (launch, rank) in enumerate(launches, 1)
    )
    assert sorted([each.pid for each in job.processes] for job in jobs_of(profile(*ranks))) == pids


def test_a_launcher_and_differently_named_ranks_make_no_second_job():
    jobs = jobs_of(profile(process(None, comm="mpirun"), process(0, comm="ocean"), process(1, comm="air")))
    assert [(job.name, job.ranks) for job in jobs] == [(None, ()), (None, (0, 1))]


def test_a_file_is_read_once_under_any_name(tmp_path):
    (tmp_path / "a.json").write_text(to_json(node(0)))
    (tmp_path / "b.json").symlink_to("a.json")
    (tmp_path / "._a.json").write_bytes(b"\0")
    (tmp_path / "job.log").write_text("done")
    assert inputs.profile_files([tmp_path, tmp_path / "b.json"]) == [tmp_path / "a.json"]


def test_too_much_input_in_all_is_refused_before_any_is_read(tmp_path):
    for name in "abcde":
        with (tmp_path / f"{name}.json").open("w") as sparse:
            sparse.truncate(500 << 20)
    with pytest.raises(TraceError, match="2 GiB in all"):
        inputs.profile_files([tmp_path])
