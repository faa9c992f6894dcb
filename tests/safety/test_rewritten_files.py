"""A file is its content: no probe or source line is applied to another build, and no file is held for too long."""

import shutil
import subprocess

import pytest

from tests.cluster.nodes import node, run, serving, tell
from tests.harness import attached, changed_bytes, running, trace, until
from tests.paths import marked, system_library
from tests.regions.marked import include

pytestmark = pytest.mark.kernel
NO_LEASES = ("sh", "-c", 'exec 9>>"$0" && exec "$@"')
"""No lease can be had on a file that is open for writing, as on a file system that has none."""


FIRST, SECOND = marked("plugin.c", "first"), marked("plugin.c", "second")


def calls_by_line(process, function):
    sites = (each for each in process["call_sites"] if each["name"] == function)
    return {each["site"]["line"] and f"plugin.c:{each['site']['line']}": each["calls"] for each in sites}


@pytest.fixture
def builds(build, tmp_path):
    first, second = (build("plugin.c", "-shared", "-fPIC", *flags) for flags in ([], ["-DSECOND"]))
    return build("rewrites_plugin.c", "-fopenmp"), shutil.copy(first, tmp_path), second


def test_a_program_that_is_copied_over_gets_none_of_the_old_probes(build, tmp_path):
    shutil.copy(build("region_or_sum.c", "-fopenmp"), tmp_path / "app")
    script = f"for i in 1 2 3 4 5 6; do ./app; done; cp {build('region_or_sum.c', '-DSUM')} app; ./app"
    started = trace("sh", "-c", script, cwd=tmp_path)
    assert started.stdout.split() == ["2"] * 6 + ["170000"]
    sites = {site["site"]["function"] for process in started.processes for site in process["call_sites"]}
    assert (started.calls(), sites) == ({"GOMP_parallel": 6}, {"main"})


def test_nor_does_it_when_the_tracer_holds_nothing_up(build, tmp_path):
    app = shutil.copy(build("obedient.c", "-fopenmp", "-pthread"), tmp_path / "app")
    other = build("region_or_sum.c", "-DSUM")
    script = f"read _; for i in 1 2 3 4 5 6; do {app} region; done </dev/null; cp {other} {app}; {app}"
    with running("sh", "-c", script) as job, attached("-p", job.pid, ready="waiting") as tracing:
        assert job.communicate("\n")[0].split()[-1] == "170000"
        assert tracing.wait().status == 0


@pytest.mark.parametrize("leases", [True, False])
def test_a_plugin_that_is_rewritten_is_counted_in_both_builds(builds, leases):
    prefix = () if leases else (*NO_LEASES, builds[1])
    started = trace(*builds, options=("--exact", "--probe", f"{builds[1]}:work"), prefix=prefix)
    [process] = started.processes
    row = started.rows(pid=process["pid"])["work"]
    assert (started.status, started.stdout, row["calls"], row["exact"]) == (0, "100\n100\n", 200, True)
    assert calls_by_line(process, "work") == {FIRST: 100, SECOND: 100}


def test_so_is_one_in_a_process_that_is_not_held(builds):
    with running(*builds, "wait") as job:
        assert job.stdout.readline() == "done\n"
        with attached("-p", job.pid, "--exact", "--probe", f"{builds[1]}:work") as tracing:
            print(file=job.stdin, flush=True)
            assert [job.stdout.readline() for _ in range(2)] == ["100\n", "done\n"]
            until(lambda: changed_bytes(job.pid, "libplugin.so"))
            assert job.communicate("\n")[0] == "100\n"
            [process] = tracing.wait().processes
    lines = calls_by_line(process, "work")
    # Calls that could be either build's have no line.
    assert lines.keys() <= {FIRST, SECOND, None} and sum(lines.values()) <= 200
    assert lines.get(FIRST, 100) == 100 and lines.get(SECOND, 0) <= 100


def test_two_plugins_at_one_address_have_their_own_sites(build, tmp_path):
    plugins = [shutil.copy(build("plugin.c", "-shared", "-fPIC"), tmp_path / f"lib{name}.so") for name in "ab"]
    (tmp_path / "input").write_text("".join(f"plugin {path}\n" for path in (*plugins, plugins[0])))
    with open(tmp_path / "input") as words:
        [process] = trace(build("tenant.c", "-fopenmp", f"-I{include()}"), stdin=words).processes
    calls = {each["site"]["module"]: each["calls"] for each in process["call_sites"]}
    assert calls == {str(plugins[0]): 200, str(plugins[1]): 100}


def test_a_library_that_is_opened_for_writing_while_in_use_is_marked_and_probed_again(build, tmp_path):
    library = shutil.copy(system_library("libgomp.so.1"), tmp_path / "libgomp.so.1")
    with running(build("barriers_on_request.c"), env={"LD_LIBRARY_PATH": str(tmp_path)}) as job:
        tell(job, "load")
        with attached("-p", job.pid, "--exact") as tracing:
            tell(job, 3)
            open(library, "r+b").close()
            until(lambda: changed_bytes(job.pid, "libgomp.so.1"))
            tell(job, 4)
            stopped = tracing.stop()
    row = stopped.rows(pid=job.pid)["GOMP_barrier"]
    assert 3 <= row["calls"] <= 7 and not row["exact"] and "opened for writing" in stopped.notes


@pytest.mark.root
@pytest.mark.parametrize("runs", [1, 6])
def test_a_started_command_can_unmount_what_it_has_run(build, tmp_path, runs):
    app = build("region_or_sum.c", "-fopenmp")
    steps = [f"mount -t tmpfs none {tmp_path}", f"cp {app} {tmp_path}", *[f"{tmp_path}/{app.name}"] * runs]
    script = "; ".join([*steps, f"umount {tmp_path}"])
    started = trace("unshare", "--mount", "sh", "-ec", script)
    assert (started.status, started.calls()) == (0, {"GOMP_parallel": runs}), started.stderr
    assert all(site["site"]["line"] for process in started.processes for site in process["call_sites"])


def test_serve_lets_go_of_a_mount_when_its_processes_have_ended(build, tmp_path):
    with node() as there, serving(there) as served:
        run(*there, "mount", "-t", "tmpfs", "none", tmp_path, check=True)
        run(*there, "cp", build("barriers_on_request.c"), "/bin/sleep", tmp_path, check=True)
        run(*there, tmp_path / "sleep", "0.3", check=True)
        with running(*there, tmp_path / "barriers_on_request") as job:
            tell(job, "load")
            until(lambda: served.total("processes"))
            tell(job, 3)
            job.communicate()
        until(lambda: subprocess.run([*there, "umount", tmp_path], stderr=subprocess.DEVNULL).returncode == 0)
