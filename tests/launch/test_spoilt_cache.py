"""The real command counts exactly, whatever has happened to root's cache."""

import shutil

import pytest

from ebpf_trace.cache import FOLDERS
from tests.harness import OMP, trace

pytestmark = pytest.mark.kernel


@pytest.fixture
def run(omp_at_once, env, tmp_path):
    """Traces with `cache` and `run` in `tmp_path` as the two folders, after some commands in a private namespace."""
    program = shutil.copy(omp_at_once, tmp_path)  # A file that comes of age between two runs changes its shelf.
    steps = []
    for name, folder in (("cache", FOLDERS[0]), ("run", FOLDERS[1].parent)):
        (tmp_path / name).mkdir(mode=0o700)
        steps.append(f"mkdir -p -m 700 {folder}; mount --bind {tmp_path / name} {folder}")

    def run(*more):
        prefix = ("unshare", "--mount", "sh", "-ec", "\n".join([*steps, *more, 'exec "$@"']), "sh")
        done = trace(program, options=(*OMP, "--no-stacks"), env=env, prefix=prefix)
        assert (done.status, done.calls()) == (0, {"GOMP_parallel": 3, "GOMP_barrier": 6})
        return {path: path.stat().st_ino for path in tmp_path.glob("**/*/[0-9]*/*") if "needs" not in path.parts}

    return run


def test_a_library_on_an_overlay_is_parsed_once_and_garbage_is_replaced(run, gomp, public, tmp_path):
    (public / "empty").mkdir()
    overlay = f"mount -t overlay -o lowerdir={gomp.parent}:{public}/empty none {gomp.parent}"
    entries = run(overlay)
    assert {path.parts[-3] for path in entries} >= {"programs", "costs", "files", "contents", "dull"}
    assert run(overlay) == entries
    for path in entries:
        path.write_bytes(b"garbage")
    assert run(overlay).keys() == entries.keys()
    assert all(path.read_bytes() != b"garbage" for path in entries)


@pytest.mark.slow
def test_a_read_only_folder_gives_way_to_the_one_in_run(run, tmp_path):
    entries = run(f"mount -o remount,bind,ro {FOLDERS[0]}")
    assert entries and all(path.is_relative_to(tmp_path / "run") for path in entries)


@pytest.mark.slow
def test_a_full_folder_only_goes_unused(run):
    assert not run(f"mount -t tmpfs -o mode=700,size=4k none {FOLDERS[0]}", f"echo >{FOLDERS[0]}/filler")
