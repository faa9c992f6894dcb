"""`top` against a real Prometheus, which scrapes made-up jobs. test_two_nodes.py has a real one."""

import json
import re
import shlex
import socket
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from ebpf_trace.profile.communicators import Communicator, runs_of
from ebpf_trace.profile.model import InFlight, Kernel, Location, Region, RegionCall
from tests.accounts import Accounts
from tests.cluster.made_up import answering, exporter, rank
from tests.cluster.nodes import run, top
from tests.harness import EBPF_TRACE
from tests.made_up_jobs import SECOND, row
from tests.prometheus_server import Prometheus
from tests.views.terminals import Pty, Tmux

pytestmark = pytest.mark.slow

SENDS = row("MPI_Send", [3_000], 100, category="point-to-point", errors=1, sized_bytes=1024)
ODD_USER = "o'x\"} or vector(1) #\\é"
ESCAPES = "\x1b]0;title\x07\x1b[2J\u202e[bold]"
SPELLED = r"\x1b]0;title\x07\x1b[2J\u202e[bold]"
# Not from our exporter, which would have spelled the escapes out and would have no such values.
FORGED = "".join(
    f'ebpf_trace_{name}{{slurm_job="{job}",user="{ESCAPES}"{labels}}} {value}\n'
    for name, job, labels, value in [
        ("processes", ESCAPES, "", 1),
        ("processes", 66, "", 1),
        ("world_size", 66, "", "1e15"),
        ("rank_observed_seconds_total", 66, ',rank="0"', 100),
        ("rank_observed_seconds_total", 66, ',rank="1"', "1e300"),
        ("rank_observed_seconds_total", 66, f',rank="{ESCAPES}"', "NaN"),
        ("oldest_call_age_seconds", 66, f',rank="0",lib="mpi",function="{ESCAPES}",peer="{ESCAPES}"', 90),
        ("call_duration_seconds_bucket", 66, f',lib="{ESCAPES}",function="{ESCAPES}",le="+Inf"', 5),
        ("call_duration_seconds_bucket", 66, ',function="f",le="soon"', 5),
        ("call_duration_seconds_bucket", 66, ',function="g",le="-1"', 5),
        ("call_duration_seconds_bucket", 66, ',function="h",le="1e305"', 5),
        ("rank_quiet_seconds", 66, f',rank="0",whereabouts="{ESCAPES}"', 90),
        ("kernel_launches_total", 66, f',kernel="{ESCAPES}"', 3),
        ("region_calls_total", 66, f',region="{ESCAPES}"', 3),
    ]
)


def waits_in(function, seconds, peer=None):
    category = "collective" if peer is None else "point-to-point"
    return {"in_flight": (InFlight("mpi", function, seconds * SECOND, category, peer=peer),)}


def hung_in(function, category="collective", **fields):
    call = InFlight("mpi", function, 61 * SECOND, category, site=Location(file="/home/a/ocean.c", line=7), **fields)
    return {"in_flight": (call,), "quiet_ns": 61 * SECOND}


def ranks_of_nodes():
    ocean = Communicator(5, runs_of(range(3)), 3, "ocean")
    cuda = [
        row("cuLaunchKernel", times=7, lib="cuda", category="launch", errors=2),
        row("cuPointerGetAttribute", times=9, lib="cuda", errors=9),
        row("cuMemRetainAllocationHandle", times=9, lib="cuda", errors=9),
    ]
    marked = {
        "kernels": (Kernel("stencil", 7, 7_000),),
        "regions": (
            Region("step", 3, 8 * SECOND),
            Region("halo", 1, SECOND, functions=(RegionCall("mpi", "MPI_Test", 1, SECOND // 10),)),
            Region("solve", 6, 5 * SECOND, ("step",), functions=(RegionCall("mpi", "MPI_Allreduce", 1, 2 * SECOND),)),
        ),
    }
    polls = row("MPI_Test", category="poll", exact=False, sampled=True, estimated_calls=500, estimated_ns=500_000)
    slow = row("MPI_Bcast", [40 * SECOND], category="collective")
    return {
        "node1": [
            *(rank("81", number, 4, 0.6, SENDS) for number in (0, 1)),
            rank("81", 0, 1, 0.1, user="mallory"),
            rank("9", 0, 2, 0.1, **waits_in("MPI_Recv", 61, peer=1)),
            rank("83", 0, 2, 0.3, *cuda, polls, **marked),
            rank("84", 0, 2, user=ODD_USER),
            rank("85", 0, 2, 0.1, slow, **waits_in("MPI_Bcast", 30)),
            rank("86", 0, 1, ended=True),
            rank("87", 0, 2),
            *(rank("88", number, 3, 0.1, **hung_in("MPI_Allreduce", communicator=ocean)) for number in (0, 1)),
            rank("89", 0, 2, 0.1, **hung_in("MPI_Recv", "point-to-point", peer=1, tag=4)),
        ],
        "node2": [
            rank("81", 2, 4, 0.1, SENDS),
            rank("81", 3, 4, 0.6, SENDS),
            rank("9", 1, 2, 0.1, **waits_in("MPI_Recv", 60, peer=0)),
            rank("83", 1, 2, 0.3, *cuda, **marked),
            rank("85", 1, 2, 0.6),
            rank("88", 2, 3, 0.1, **hung_in("MPI_Barrier", communicator=ocean)),
            rank("89", 1, 2, 0.1, quiet_ns=0),
        ],
        "node3": [rank("87", 1, 2)],
    }


@pytest.fixture
def closed():
    """An address of ours where nothing listens."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{held.getsockname()[1]}"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """node3 has answered and then fallen silent. node4 has never answered."""
    with ExitStack() as stack:
        servers = {
            name: stack.enter_context(exporter(*ranks, lost={"table_full": 5 * (name == "node2")}))
            for name, ranks in ranks_of_nodes().items()
        }
        never = stack.enter_context(socket.socket())
        never.bind(("127.0.0.1", 0))
        ports = {name: server.port for name, server in servers.items()} | {"node4": never.getsockname()[1]}
        targets = {f"{name}:10435": f"127.0.0.1:{port}" for name, port in ports.items()}
        targets[ESCAPES] = stack.enter_context(answering(FORGED))
        prometheus = stack.enter_context(Prometheus(tmp_path_factory.mktemp("top"), targets))
        prometheus.wait_for("count(sum_over_time(up[1h]) >= 2) == 4")
        servers["node3"].close()
        prometheus.wait_for("count(up == 0) == 2")
        yield SimpleNamespace(url=prometheus.url, top=lambda *options: top(prometheus.url, *options))


def table(text, first):
    """The words of the line that starts with this one."""
    [words] = [line.split() for line in text.splitlines() if line.split()[:1] == [first]]
    return words[1:]


def test_it_lists_the_running_jobs_and_the_silent_nodes(cluster):
    listed = cluster.top()
    assert [line.split()[0] for line in listed.splitlines()[1:8]] == ["9", "66", "81", "81", "83", "84", "85"]
    assert re.search(r"^81 +alice +2 +4 +4 ", listed, re.MULTILINE)
    assert table(listed, "9") == ["alice", "2", "2", "2", "61.0", "s"]
    assert "\n86 " not in listed
    assert listed.endswith("Answering: 2 nodes.\nNo answer from node3, node4: jobs there are not seen.\n")


def test_a_user_narrows_the_list(cluster):
    assert [line.split()[:2] for line in cluster.top("--user", " mallory ").splitlines()[1:3]] == [
        ["81", "mallory"],
        [],
    ]
    assert "No Slurm job of nobody is being traced." in cluster.top("--user", "nobody")


def test_it_adds_up_the_nodes_and_names_the_straggler(cluster):
    summary = cluster.top("--job", "81")
    assert "job 81 of alice\n4 ranks on 2 hosts" in summary
    assert (
        "Rank 2 on node2 arrives last: the other 3 ranks wait 60% of their time in communication. "
        "The job waits longest in MPI_Allreduce."
    ) in summary
    assert re.search(r"Parallel efficiency 5[23]% = load balance 58% x communication 90%", summary)
    _, calls, _, *total, _, _, _, _, _, _, errors, size, unit = table(summary, "MPI_Send")
    assert (calls, total, errors, size, unit) == ("400", ["1.20", "ms"], "4", "4.00", "KiB")
    assert "No answer" not in summary


def test_losses_are_those_of_the_jobs_own_nodes_even_from_before_the_first_scrape(cluster):
    assert "Lost: table_full 5\n" in cluster.top("--job", "81")
    assert ", lost 0\n" in cluster.top("--job", "84")


def test_another_users_claim_to_the_id_is_kept_apart(cluster):
    assert "Processes of mallory also carry this job's ID." in cluster.top("--job", "81")
    theirs = cluster.top("--job", "81", "--user", "mallory")
    assert "job 81 of mallory\n1 rank on node1" in theirs and "MPI_Send" not in theirs


def test_a_deadlock_across_nodes(cluster):
    summary = cluster.top("--job", "9")
    assert "Deadlock: rank 0 waits for rank 1 in MPI_Recv, and rank 1 waits for rank 0 in MPI_Recv." in summary
    assert "Stuck for 61 s" in summary


def test_a_mismatch_across_nodes(cluster):
    summary = " ".join(cluster.top("--job", "88").split())
    assert re.search(r"Mismatch.* rank 2 is in MPI_Barrier", summary)
    assert 'ranks 0-1: MPI_Allreduce on "ocean" (ocean.c:7); rank 2: MPI_Barrier on "ocean" (ocean.c:7).' in summary


def test_a_wait_for_a_rank_that_works_on_another_node_is_not_a_hang(cluster):
    summary = " ".join(cluster.top("--job", "89").split())
    assert "rank 0: MPI_Recv from rank 1, tag 4 (ocean.c:7). Meanwhile rank 1 makes progress." in summary
    assert "Stuck" not in summary


def test_a_wait_no_longer_than_earlier_ones_is_not_a_hang(cluster):
    summary = cluster.top("--job", "85")
    assert re.search(r"Calls in flight\n.*\n.*MPI_Bcast", summary) and "Stuck" not in summary


def test_cuda_errors_kernels_regions_and_marks(cluster):
    summary = cluster.top("--job", "83")
    assert "CUDA calls fail: cuLaunchKernel (4).\n" in summary and "arrives last" not in summary
    assert table(summary, "14") == ["14.0", "us", "1.00", "us", "stencil"]
    assert re.search(r"^step/solve +12 +10.0 s .* 40% MPI_Allreduce$", summary, re.MULTILINE)
    assert "In solve, 40% is MPI_Allreduce.\nIn halo, at least 10% is MPI_Test." in summary
    assert table(summary, "MPI_Test")[:3] == ["~", "mpi", "1"] and "~500" in table(summary, "MPI_Test")


def test_a_job_that_has_ended_can_still_be_read(cluster):
    summary = cluster.top("--job", "86")
    assert "MPI_Allreduce" in summary and "None of the job's traced processes is running" in summary


def test_a_node_of_the_job_that_fell_silent_is_a_finding(cluster):
    summary = cluster.top("--job", "87")
    assert "1 of 2 ranks" in summary
    assert "No answer from node3: the job's processes there are not seen." in summary


def test_a_node_that_never_answered_may_hold_the_missing_ranks(cluster):
    assert "The missing ranks may be on a node that does not answer: node3, node4." in cluster.top("--job", "84")


def test_a_name_stays_text_in_a_query(cluster):
    assert f"job 84 of {ODD_USER}\n" in cluster.top("--job", "84")
    assert f"job 84 of {ODD_USER}\n" in cluster.top("--job", "84", "--user", ODD_USER)
    result = run(EBPF_TRACE, "top", "--prometheus", cluster.url, "--job", "81", "--user", 'x",user=~".*')
    assert result.returncode == 1 and 'No node reports job 81 of x",user=~".*:' in result.stderr


@pytest.mark.parametrize("options", [(), ("--job", "66")])
def test_forged_labels_stay_text_in_a_summary(cluster, options):
    text = cluster.top(*options)
    assert SPELLED in text and text.replace("\n", "").isprintable()


def test_forged_labels_stay_text_in_every_pane(cluster):
    with Pty([EBPF_TRACE, "top", "--prometheus", cluster.url, "--job", "66"]) as pty:
        pty.expect(rb"\x1b]0;title")
        for key, name in enumerate(("findings", "ranks", "flight", "sites", "kernels", "regions", "detail", "time"), 2):
            pty.press(b"%d" % key)
            pty.expect(f"{key} {name}".encode())
        pty.press(b"q")
        assert pty.finish() == (0, "") and pty.restored()
    assert b"\x1b]0;" not in pty.output and "\u202e".encode() not in pty.output


@pytest.mark.root
def test_it_needs_no_root(cluster, public):
    result = run(*Accounts(public).prefix("untrusted"), EBPF_TRACE, "top", "--prometheus", cluster.url, "--job", "81")
    assert (result.returncode, result.stderr) == (0, "") and "Rank 2 on node2 arrives last" in result.stdout


def test_the_live_view_shows_rates_a_silent_node_and_a_lost_server(tmp_path):
    with (
        exporter(rank("5", 0, 2, 0.8)) as first,
        exporter(rank("5", 1, 2, 0.2)) as second,
        Tmux(tmp_path) as tmux,
    ):
        targets = {"node1:10435": f"127.0.0.1:{first.port}", "node2:10435": f"127.0.0.1:{second.port}"}
        with Prometheus(tmp_path, targets) as prometheus:
            line = shlex.join([str(EBPF_TRACE), "top", "--prometheus", prometheus.url, "--job", "5"])
            tmux.press(f"{line}; echo status $?", "Enter")
            tmux.expect("Rank 1 on node2 arrives last")
            tmux.expect(r"MPI_Allreduce +(99\d|1\.0\dk) +(49|50)\.\d%")
            second.close()
            assert "1 of 2 ranks" in tmux.expect("No answer from node2")
        assert "MPI_Allreduce" in tmux.expect("cannot be reached")
        tmux.press("q")
        tmux.expect("status 0")
        assert tmux.restored()


def test_a_password_is_sent_and_never_shown(tmp_path):
    # "p@ss word", hashed with bcrypt at the lowest cost.
    users = {"basic_auth_users": {"ann": "$2b$04$EQYCj02z0wYUyj98p1McKudZEgtD5qKMqs6vd656PuHynItX3qgVe"}}
    (tmp_path / "web.yml").write_text(json.dumps(users))
    with Prometheus(tmp_path, [], flags=[f"--web.config.file={tmp_path}/web.yml"]) as prometheus:
        address = prometheus.url.removeprefix("http://")
        assert "No Slurm job is being traced." in top(f"http://ann:p%40ss%20word@{address}/")
        refused = run(EBPF_TRACE, "top", "--prometheus", f"ann:secret@{address}")
    assert refused.returncode == 1 and f"{prometheus.url} answers 401 Unauthorized" in refused.stderr
    assert "secret" not in refused.stderr


def test_an_answer_with_a_warning_is_marked(tmp_path):
    """Like Thanos, Prometheus answers with what it has, and a warning, when a store that it reads from fails."""
    with (
        exporter(rank("81", 0, 1, 0.5)) as node,
        answering("a store that cannot be read") as store,
        Prometheus(
            tmp_path,
            [node.url.split("/")[2]],
            remote_read=[{"url": f"http://{store}/read", "read_recent": True}],
        ) as prometheus,
    ):
        prometheus.wait_for("ebpf_trace_processes")
        listed, shown = top(prometheus.url), " ".join(top(prometheus.url, "--job", "81").split())
        missing = failure("--prometheus", prometheus.url, "--job", "82")[1]
    assert all("only part of the data" in text and "remote_read" in text for text in (listed, shown, missing))
    assert "calls may have been missed" in shown and "has ended" not in missing


@pytest.mark.parametrize(
    ("keys", "marked"),
    [({"isPartial": True}, True), ({"warnings": [ESCAPES]}, True), ({"warnings": ["PromQL info: style"]}, False)],
)
def test_other_servers_words_for_a_partial_answer(keys, marked):
    with answering(json.dumps({"data": {"result": [{"metric": {}, "value": [1, "1"]}]}, **keys})) as address:
        listed = top(address)
    assert ("only part of the data" in listed) == marked and "\x1b" not in listed


def failure(*options):
    result = run(EBPF_TRACE, "top", *options)
    assert result.stdout == "" and len(result.stderr.splitlines()) <= 2, result
    return result.returncode, result.stderr.splitlines()[0].removeprefix("ebpf-trace: ")


@pytest.mark.parametrize("options", [(), ("--job", "81")])
def test_an_unreachable_server(closed, options):
    assert failure("--prometheus", closed, *options) == (1, f"http://{closed} cannot be reached: Connection refused.")


@pytest.mark.parametrize(
    "url",
    ["", "file:///dev/null", "http://", "127.0.0.1:port", "http://[::1", "127.0.0.1:99999", "127.0.0.1:0", "a b:1"],
)
def test_a_bad_url(url):
    assert failure("--prometheus", url) == (2, "--prometheus is not an HTTP address.")


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        ("<html>", 200, "does not answer as Prometheus does."),
        ('{"data": {"result": []}}', 200, "does not answer as Prometheus does."),
        ("", 503, "answers 503 Service Unavailable."),
        ('{"error": "too many\\u001b samples"}', 422, r"refused a query: too many\x1b samples."),
    ],
)
def test_another_kind_of_server(body, status, words):
    with answering(body, status) as address:
        assert failure("--prometheus", address) == (1, f"http://{address} {words}")


def test_an_address_copied_from_the_browser(cluster):
    assert "Answering: 2 nodes." in top(f" {cluster.url}/graph?g0.expr=up ")


def test_a_bad_or_unknown_job_or_user(cluster):
    assert failure("--prometheus", cluster.url, "--job", '1"}') == (2, """'1"}' is not a Slurm job ID.""")
    assert failure("--prometheus", cluster.url, "--user", " ") == (2, "--user is empty.")
    status, words = failure("--prometheus", cluster.url, "--job", "404")
    assert status == 1 and words.startswith("No node reports job 404:")
