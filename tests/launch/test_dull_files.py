"""A started command is not held for an unload, or for a file that is known to be of no interest."""

import os
import shutil
import time
from pathlib import Path

import pytest

from ebpf_trace.cli.options import settings_from
from ebpf_trace.kernel.hold_records import DullTable
from ebpf_trace.linux.maps import NO_FILE
from ebpf_trace.process.files import MappedFile
from ebpf_trace.tracing.attach.dull_files import SETTLED_NS, DullFiles
from ebpf_trace.tracing.parse.stored_answers import StoredAnswers
from tests.drivers.on_cue import barrier_counts
from tests.harness import OMP, trace
from tests.paths import marked

pytestmark = pytest.mark.kernel
FILES = 100


@pytest.fixture(scope="module")
def runtime(build):
    return build("dull.c", "-shared", "-fPIC", "-DRUNTIME", "-Wl,-Bsymbolic,-z,nodelete")


@pytest.fixture(scope="module")
def files(build, runtime, tmp_path_factory):
    """Dull libraries, and last one that is not. All are of one size, and old enough for their ctimes to be trusted."""
    folder, sources = tmp_path_factory.mktemp("dull"), [build("dull.c", "-shared", "-fPIC")] * FILES + [runtime]
    paths = [Path(shutil.copy(source, folder / f"lib{number}.so")) for number, source in enumerate(sources)]
    for path in paths:
        os.truncate(path, runtime.stat().st_size)
    time.sleep(SETTLED_NS / 1e9)
    return paths


@pytest.fixture
def load(build):
    def load(*steps, options=OMP, **keys):
        run = trace(build("loads_each.c", "-Wl,--no-as-needed", "-lgomp"), *steps, options=options, **keys)
        assert run.status == 0, run.stderr
        return run

    return load


def test_only_an_unknown_file_is_held_for_and_only_as_it_is_loaded(load, files, build):
    steps = (*files[10:-1], build("plugin.c", "-shared", "-fPIC"))
    first, second = load(*steps), load(*steps)
    assert len(steps) <= int(first.stdout) < 1.5 * len(steps) and int(second.stdout) < len(steps) / 4
    for run in (first, second):
        assert barrier_counts(run.profile) == [(100, True)]
        [site] = run.processes[0]["call_sites"]
        assert site["site"]["file"].endswith("plugin.c")


def test_a_dull_file_that_is_rewritten_with_its_size_and_mtime_is_held_for(load, files, runtime, tmp_path):
    victim, shift = files[0], tmp_path / "time"
    rewrite = f"!touch -r {victim} {shift} && cp {runtime} {victim} && touch -r {shift} {victim}"
    assert barrier_counts(load(*files[1:4], victim, rewrite, victim).profile) == [(100, True)]


def test_a_file_that_is_wrongly_known_as_dull_is_marked_and_then_forgotten(load, files, runtime, tmp_path):
    settings = settings_from(libs=["omp"], include=[], exclude=[], links=None, exact=True)
    table = DullFiles(DullTable(), StoredAnswers(settings).scope)
    table.note(MappedFile(os.open(files[-1], os.O_RDONLY), NO_FILE, "").content, is_dull=True)
    table.save()
    later = shutil.copy(runtime, tmp_path)
    first, second = (load(*files[1:4], files[-1], later) for _ in range(2))
    assert barrier_counts(first.profile) == [(100, False)]
    assert barrier_counts(second.profile) == [(200, True)]


def test_a_probed_file_with_no_lease_loses_its_probes_as_it_is_unloaded(load, files, build, tmp_path):
    first, second = (build("plugin.c", "-shared", "-fPIC", *flags) for flags in ([], ["-DSECOND"]))
    plugin = shutil.copy(first, tmp_path)
    no_lease = ("sh", "-c", 'exec 9>>"$0" && exec "$@"', plugin)
    options = ("--exact", "--probe", f"{plugin}:work")
    run = load(*files[1:4], plugin, f"!cp {second} {plugin}", plugin, options=options, prefix=no_lease)
    sites = (each for process in run.processes for each in process["call_sites"] if each["name"] == "work")
    lines = {f"plugin.c:{each['site']['line']}": each["calls"] for each in sites}
    assert lines == {marked("plugin.c", "first"): 100, marked("plugin.c", "second"): 100}
