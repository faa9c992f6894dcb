"""The versions of CPython whose stacks the tests read, from conda-forge. `python -m tests.pythons` installs them."""

import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

FOLDER = Path(__file__).parent.parent / ".tools/pythons"
VERSIONS = ("3.10", "3.11", "3.12", "3.13", "3.14")


def conda_python(version):
    """The interpreter. The test is skipped if it cannot be had."""
    python = FOLDER.resolve() / version / "bin/python"
    if not python.exists() and shutil.which("micromamba"):
        print(f"Fetching Python {version} from conda-forge", file=sys.stderr)
        create = "micromamba create --quiet --yes --override-channels --channel conda-forge --prefix"
        subprocess.run([*create.split(), python.parents[1], f"python={version}"], check=False)
    if not python.exists():
        pytest.skip(f"Python {version} could not be fetched with micromamba")
    return python


def in_container(version, root, script, *files):
    """A command that runs the script as PID 1 of a container, with the other files beside it in /app."""
    others = " ".join(map(str, files))
    steps = f"""
        mount -t tmpfs none {root}; cd {root}
        mkdir -p usr/bin usr/lib opt/python app proc old; cp {script} {others} app
        mount --bind /usr/lib usr/lib; ln -s usr/lib lib; ln -s usr/lib/x86_64-linux-gnu lib64
        mount --bind {conda_python(version).parents[1]} opt/python
        cp opt/python/bin/python usr/bin/python3
        mount -t proc none proc; pivot_root . old
        PYTHONHOME=/opt/python exec /usr/bin/python3 /app/{script.name} "$@"
    """
    return "unshare", "--mount", "--pid", "--fork", "--kill-child", "sh", "-ec", steps, "sh"


if __name__ == "__main__":
    for each in VERSIONS:
        with suppress(pytest.skip.Exception):
            conda_python(each)
