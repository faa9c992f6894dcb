"""Another user's job, as hard to reach as they come: its files are that user's alone, and its library is deleted."""

import os
import shutil
import subprocess
from contextlib import contextmanager

from tests import harness
from tests.cluster.nodes import as_user, tell
from tests.paths import system_library

UID = 61001
PROFILE = f"{UID}/7"
"""Where its profile goes, below --profile-dir."""


def lay_out(home, build):
    """The program is barriers_on_request.c, whose lines are only in a debug file beside it."""
    home.mkdir(mode=0o700)
    program = build("barriers_on_request.c")
    subprocess.run(["objcopy", "--only-keep-debug", program, "job.debug"], cwd=home, check=True)
    subprocess.run(["objcopy", "--strip-all", "--add-gnu-debuglink=job.debug", program, "job"], cwd=home, check=True)
    shutil.copy(system_library("libgomp.so.1"), home / "libgomp.so.1")
    for path in (home, *home.iterdir()):
        os.chown(path, UID, UID)


@contextmanager
def started(prefix, home):
    """`home` is the folder that was laid out, as it is named behind the prefix."""
    variables = ("env", f"LD_LIBRARY_PATH={home}", "SLURM_JOB_ID=7")
    with harness.running(*prefix, *as_user(UID), *variables, f"{home}/job") as job:
        tell(job, "load")
        subprocess.run([*prefix, "rm", f"{home}/libgomp.so.1"], check=True)
        yield job


def call_sites(profile):
    """Of GOMP_barrier: the file's name and the calls."""
    sites = [site for process in profile["processes"] for site in process["call_sites"]]
    return [(os.path.basename(site["site"].get("file") or ""), site["calls"]) for site in sites]
