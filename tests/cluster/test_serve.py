"""The node exporter, always inside a PID namespace of its own."""

import json
import os
import re
import ssl
import tomllib
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest

from tests import harness
from tests.cluster.nodes import ROOT, as_user, run, serving, tell
from tests.harness import until
from tests.prometheus_server import check_metrics, get, total

pytestmark = pytest.mark.kernel
CALLS = "call_duration_seconds_count"
ALICE, BOB = 61001, 61002


def await_processes(served, number, **labels):
    until(lambda: served.total("processes", **labels) == number)


def test_it_traces_what_runs_and_what_comes_later(node, start):
    early, late, idle = start(job="11"), start(job="12", uid=ALICE, load=False), start(job="13", load=False)
    with serving(node, "--exact") as served:
        tell(early, 30)
        assert served.total(CALLS, slurm_job="11", user="root", function="GOMP_barrier") == 30
        assert served.total("inexact") is None

        tell(late, "load")
        await_processes(served, 1, slurm_job="12")
        tell(late, 20, "fork")
        await_processes(served, 2, slurm_job="12")
        tell(late, 5)
        assert served.total(CALLS, slurm_job="12", user=str(ALICE)) == 25
        assert served.total("inexact", slurm_job="12", reason="missed") == 1

        tell(early, "exec")
        await_processes(served, 0, slurm_job="11")
        assert served.total(CALLS, slurm_job="11") == 30
        assert served.total("processes", slurm_job="13") is None
        check_metrics(get(served.url))
        assert get(served.url.replace("metrics", "healthz")) == "ok\n"
        assert served.stop().status == 0
    tell(late, 1)
    tell(idle, 0)


def test_a_finished_job_leaves_a_profile_for_its_owner_and_then_its_series_go(node, start, public):
    shelf = public / "profiles"
    with serving(node, "--exact", "--keep", "1", "--profile-dir", shelf) as served:
        jobs = {ALICE: start(job="7", uid=ALICE), BOB: start(job="7", uid=BOB)}
        await_processes(served, 2, slurm_job="7")
        tell(jobs[ALICE], 12)
        tell(jobs[BOB], 3)
        jobs[ALICE].communicate()
        until(lambda: served.total(CALLS, user=str(ALICE)) is None)
        assert served.total(CALLS, user=str(BOB)) == 3
        assert not (shelf / str(BOB)).exists()

        again = start(job="7", uid=ALICE)
        await_processes(served, 1, user=str(ALICE))
        tell(again, 4)
        assert served.stop().status == 0

    def calls(name, uid):
        profile = json.loads(run(*as_user(uid), "cat", shelf / name).stdout)
        assert profile["job"] == "7"
        return [(process["uid"], row["calls"]) for process in profile["processes"] for row in process["functions"]]

    assert calls(f"{ALICE}/7/node1.json", ALICE) == [(ALICE, 12)]
    assert calls(f"{ALICE}/7/node1.2.json", ALICE) == [(ALICE, 4)]
    assert calls(f"{BOB}/7/node1.json", BOB) == [(BOB, 3)]
    assert "Permission denied" in run(*as_user(BOB), "cat", shelf / f"{ALICE}/7/node1.json").stderr
    assert " 16 " in run(harness.EBPF_TRACE, "report", shelf / f"{ALICE}/7").stdout


def test_a_job_keeps_its_totals_and_one_profile_over_its_steps(node, start, public):
    with serving(node, "--exact", "--profile-dir", public) as served:
        for steps in (1, 2):
            step = start(job="8")
            await_processes(served, 1, slurm_job="8")
            tell(step, 10)
            step.communicate()
            saved = public / "0/8/node1.json"
            until(lambda: saved.exists() and len(json.loads(saved.read_text())["processes"]) == steps)  # noqa: B023
            assert served.total(CALLS, slurm_job="8") == 10 * steps
    assert list(saved.parent.iterdir()) == [saved]


@pytest.fixture
def cgroup():
    mounts = run("findmnt", "-rno", "TARGET", "-t", "cgroup2").stdout.split() or ["/sys/fs/cgroup/pids"]
    folder = Path(mounts[0]) / f"ebpf-trace-serve-{os.getpid()}"
    folder.mkdir()
    yield folder
    for members in sorted(folder.glob("**/cgroup.procs"), key=lambda path: -len(path.parts)):
        until(lambda: not members.read_text())  # noqa: B023
        members.parent.rmdir()


def within(cgroup):
    cgroup.mkdir(parents=True, exist_ok=True)
    return "sh", "-c", f'echo $$ > {cgroup}/cgroup.procs && exec "$@"', "sh"


def path_of(layout):
    return tomllib.loads((ROOT / "tests/process/cgroups.toml").read_text())[layout]["text"].split()[0].split(":/")[1]


def test_labels_come_from_real_cgroups_of_each_layout(cgroup, node, start):
    """In a cgroup namespace, the exporter takes the test's cgroup for the root."""
    pod = "0f3c1d52-7a41-4c0e-9b55-6d2e8a1f90bc"
    layouts = [
        ("slurm-v1", "1", {"slurm_job": "4711"}),
        ("slurm-v2", "1", {"slurm_job": "4711"}),
        ("slurm-v2-opaque-id", None, {"slurm_job": "s5K1KKYAYG5D00"}),
        ("slurm-v2-opaque-id", "2", {"slurm_job": "2"}),
        ("a-job-forged-in-a-delegated-cgroup", None, {}),
    ]
    for uid, (layout, claimed, _) in enumerate(layouts, ALICE):
        start(job=claimed, uid=uid, inside=within(cgroup / path_of(layout)))
    named = ("env", "-u", "HOSTNAME", "POD_NAME=trainer-0", "POD_NAMESPACE=ml")
    start(inside=(*within(cgroup / path_of("pod-v1-cgroupfs")), *named))
    start(inside=(*within(cgroup / path_of("pod-v2-systemd")), *named[:3]))
    with serving((*node, *within(cgroup), "unshare", "--cgroup")) as served:
        found = {labels - {("timing", "return")} for name, labels in served.scrape() if name == "ebpf_trace_processes"}
    owners = [labels | {"user": str(uid)} for uid, (_, _, labels) in enumerate(layouts, ALICE)]
    owners += [{"pod": "trainer-0", "namespace": "ml"}, {"pod": pod}]
    assert found == {frozenset(labels.items()) for labels in owners}


def test_a_slurm_job_keeps_its_series_for_as_long_as_its_cgroup_has_a_process(cgroup, node, start):
    inside = within(cgroup / path_of("slurm-v2"))
    script, step, other = start(load=False, inside=inside), start(inside=inside), start(job="1")
    with serving((*node, *within(cgroup), "unshare", "--cgroup"), "--exact", "--keep", "0.1") as served:
        tell(step, 6)
        step.communicate()
        await_processes(served, 0, slurm_job="4711")
        other.communicate()
        await_processes(served, None, slurm_job="1")
        assert served.total(CALLS, slurm_job="4711") == 6
        script.communicate()
        await_processes(served, None, slurm_job="4711")


def test_a_config_file_narrows_it_to_a_cgroup_and_a_user(cgroup, node, start, tmp_path):
    config = tmp_path / "serve.toml"
    text = f'\ufeffcgroup = "{cgroup}"\r\nuser = [{ALICE}, " nobody "]\r\nmax_overhead = 50 \r\nlisten = "none"\r\n'
    config.write_bytes(text.encode())
    inside = within(cgroup)
    start(job="1", uid=ALICE), start(job="2", uid=BOB, inside=inside), start(job="3", uid=ALICE, inside=inside)
    with serving(node, "--config", config) as served:
        start(job="4", uid=ALICE), start(job="5", uid=BOB, inside=inside), start(job="6", uid=ALICE, inside=inside)
        await_processes(served, 1, slurm_job="6")
        found = served.scrape()
    assert {dict(labels).get("slurm_job") for _, labels in found} == {None, "3", "6"}
    assert total(found, "max_overhead_ratio") == 0.5


def test_one_user_cannot_take_every_slot(node, start):
    crowd = [start(uid=ALICE) for _ in range(5)]
    with serving(node, "--exact", "--max-processes", "5") as served:
        other = start(uid=BOB)
        await_processes(served, 1, user=str(BOB))
        for process in (*crowd, other):
            tell(process, 10)
        assert served.total(CALLS, user=str(ALICE)) == 40
        assert served.total(CALLS, user=str(BOB)) == 10
        assert served.total("lost_total", reason="table_full") == 10
        served.await_words("a user's share")


def test_it_holds_nothing_of_processes_without_a_library_and_serves_tls(node, start, tmp_path):
    pem = tmp_path / "both.pem"
    request = ("-x509", "-newkey", "ed25519", "-nodes", "-subj", "/CN=node", "-addext", "subjectAltName=IP:127.0.0.1")
    run("openssl", "req", *request, "-keyout", pem, "-out", pem, check=True)
    with serving(node, "--tls-cert", pem) as served:
        for _ in range(3):
            start(load=False)
        start(job="9")
        until(lambda: 'slurm_job="9"' in get(served.url, ssl.create_default_context(cafile=pem)))
        descriptors = Path(f"/proc/{served.exporter.pid}/fd")

        def pinned():
            return sum("pidfd" in os.path.realpath(link) for link in descriptors.iterdir())

        until(lambda: pinned() == 1)


@pytest.mark.slow
def test_a_node_of_128_ranks_has_at_most_3000_series_and_every_call(node, build, libcuda):
    exported = run("nm", "-D", "--defined-only", libcuda).stdout
    functions = re.findall(r" (cu(?:Graph|Stream|Tex|Mem)[A-Za-z]+)$", exported, re.MULTILINE)[:200]
    assert len(functions) == 200
    with ExitStack() as stack:
        ranks = []
        for rank in range(128):
            env = {"SLURM_JOB_ID": "5", "PMI_RANK": str(rank), "PMI_SIZE": "128"}
            ranks.append(stack.enter_context(harness.running(*node, build("calls_by_name.c"), libcuda, env=env)))
        for process in ranks:
            tell(process, "0 cuCtxSynchronize")
        served = stack.enter_context(serving(node, "--exact", "--func", ",".join(["cuCtxSynchronize", *functions])))
        for process in ranks:
            tell(process, "2 cuCtxSynchronize")
        tell(ranks[0], *(f"1 {name}" for name in functions))
        found = served.scrape()
        for process in ranks:
            process.stdin.close()
    assert len(found) <= 3_000
    assert total(found, CALLS) == 128 * 2 + 200
    assert total(found, CALLS, function="other") == total(found, "folded", what="function")
    assert 0 < total(found, CALLS, function="other") <= 150
    assert all(total(found, "rank_observed_seconds_total", rank=str(rank)) for rank in range(128))


def test_a_hot_function_is_sampled_and_its_missed_calls_are_estimated(node, build, libcuda):
    with harness.running(*node, build("calls_by_name.c"), libcuda) as job, serving(node) as served:
        print(10**15, "cuCtxSynchronize", file=job.stdin, flush=True)
        until(lambda: served.total("inexact", function="cuCtxSynchronize", reason="sampled"))
        until(lambda: (served.total("estimated_missed_calls_total") or 0) > served.total(CALLS))


def test_it_never_holds_a_process_and_sigterm_takes_the_probes_off(node, start):
    with serving(node) as served:
        job = start()
        await_processes(served, 1)
        [process] = psutil.Process(job.pid).children()  # of nsenter
        until(lambda: harness.changed_bytes(process.pid, "libgomp.so.1.0.0"))
        assert "\nTracerPid:\t0\n" in Path(f"/proc/{process.pid}/status").read_text()
        stopped = served.stop()
    assert (stopped.status, stopped.stdout) == (0, "") and "Traceback" not in stopped.stderr
    assert harness.changed_bytes(process.pid, "libgomp.so.1.0.0") == 0
    tell(job, 1)


def test_a_killed_exporter_harms_no_job(node, start):
    job = start()
    with serving(node) as served:
        print(500, file=job.stdin, flush=True)
        until(lambda: served.total(CALLS))
        exporter = served.exporter
        exporter.kill()
        psutil.wait_procs([exporter])
    assert (job.communicate()[0], job.returncode) == ("done\n", 0)


@pytest.mark.slow_variants
@pytest.mark.parametrize(
    ("options", "config", "status", "words"),
    [
        (("--user", "no-such-user"), "", 2, "There is no user 'no-such-user'"),
        (("--user", ""), "", 2, "There is no user ''"),
        (("--cgroup", ""), "", 1, "There is no cgroup"),
        (("--job", "../7"), "", 2, "not a Slurm job ID"),
        (("--listen", "none"), "", 2, "nothing would come of it"),
        (("--profile-dir", "/tmp"), "", 1, "by nobody else"),
        (("--profile-dir", "/dev/null/x"), "", 1, "cannot keep profiles in /dev/null/x"),
        (("--config", "/dev/zero"), "", 2, "larger than the limit"),
        ((), "usr = 'a'", 2, "unknown key 'usr'\nDid you mean user?"),
        ((), "user = []", 2, "user takes one or more values"),
        ((), "keep = 'soon'", 2, "serve.toml: keep: 'soon' is not a time"),
        ((), "keep = ", 2, "is not valid TOML"),
    ],
)
def test_bad_input_is_refused_with_its_cause(node, tmp_path, options, config, status, words):
    (tmp_path / "serve.toml").write_text(config)
    result = run(*node, harness.EBPF_TRACE, "serve", "--config", tmp_path / "serve.toml", "--listen", "0", *options)
    assert (result.returncode, words in result.stderr) == (status, True), result.stderr
