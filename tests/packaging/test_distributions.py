"""What is installed must work far from the checkout, under a Python that cannot import BCC."""

import json
import os
import re
import subprocess
import sys
import sysconfig
import tempfile
import zipfile
from itertools import takewhile
from pathlib import Path

import pytest

from tests.accounts import Accounts
from tests.harness import running

CHECKOUT = Path(__file__).parents[2]


def hatchling(source, target, folder):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", target, "-d", folder], cwd=source, check=True)
    (built,) = folder.iterdir()
    return built


def shipped(wheel):
    return {name for name in zipfile.ZipFile(wheel).namelist() if name.startswith("ebpf_trace/")}


def traced_ranks(command, folder):
    subprocess.run([*command, "demo", "--duration", "1", "-o", "demo.json"], cwd=folder, check=True)
    processes = json.loads((folder / "demo.json").read_text())["processes"]
    return sorted(process["rank"] for process in processes if process["functions"])


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from the sdist, as an installer would."""
    folder = tmp_path_factory.mktemp("distributions")
    sdist = hatchling(CHECKOUT, "sdist", folder / "sdist")
    subprocess.run(["tar", "-xf", sdist], cwd=folder, check=True)
    return hatchling(folder / sdist.name.removesuffix(".tar.gz"), "wheel", folder / "wheel")


@pytest.mark.standard
def test_the_wheel_holds_every_file_of_the_package_and_the_probes(wheel, tmp_path):
    expected = {
        str(Path(folder, name).relative_to(CHECKOUT))
        for folder, _, names in os.walk(CHECKOUT / "ebpf_trace", followlinks=True)
        for name in names
        if "__pycache__" not in folder
    }
    assert "ebpf_trace/probes/catalog/mpi.toml" in expected
    assert shipped(wheel) == shipped(hatchling(CHECKOUT, "wheel", tmp_path)) == expected


@pytest.fixture
def git_url(tmp_path):
    """A repository of the working tree as it is, committed or not."""
    git = ["git", f"--git-dir={tmp_path}/repository", "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for words in (["init", "-q"], ["add", "."], ["commit", "-qm", "All"]):
        subprocess.run([*git, f"--work-tree={CHECKOUT}", *words], cwd=CHECKOUT, check=True)
    return f"git+file://{tmp_path}/repository"


@pytest.mark.slow
@pytest.mark.kernel
@pytest.mark.parametrize("source", ["wheel", "git_url"])
def test_what_pip_installs_traces(source, request, tmp_path):
    python = tmp_path / "venv/bin/python"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv"], check=True)
    # Our own environment lends the dependencies. Named this way, it does not lend its link to the checkout.
    (site,) = tmp_path.glob("venv/lib/*/site-packages")
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    install = ["install", "-q", "--no-index", "--no-deps", "--no-build-isolation", "--ignore-installed"]
    subprocess.run([python, "-Im", "pip", *install, request.getfixturevalue(source)], check=True)
    where = "import ebpf_trace, importlib.util; print(ebpf_trace.PROBES, importlib.util.find_spec('bcc'))"
    assert subprocess.check_output([python, "-Ic", where], text=True) == f"{site}/ebpf_trace/probes None\n"
    assert traced_ranks([python, "-I", tmp_path / "venv/bin/ebpf-trace"], tmp_path) == [0, 1, 2, 3]


CUDA_CALLER = """
import ctypes, sys
cuda = ctypes.CDLL(sys.argv[1])
print("loaded", flush=True)
sys.stdin.read()
for _ in range(7):
    cuda.cuDriverGetVersion(ctypes.byref(ctypes.c_int()))
"""
INSTALL_AND_TRACE = """
make -sC "$1" install >&2
find /usr/local/bin/ebpf-trace /usr/local/lib/ebpf-trace ! -type l '(' ! -user root -o ! -perm -o+r -o -perm /go+w ')'
echo "raise SystemExit('PYTHONPATH was obeyed')" >click.py
PYTHONPATH=$PWD ebpf-trace --version >&2
sudo ebpf-trace --lib cuda -p "$2" >summary
make -sC "$1" uninstall
find /usr/local/bin /usr/local/lib /var/cache -maxdepth 1 -name 'ebpf*'
"""


@pytest.mark.slow
@pytest.mark.kernel
@pytest.mark.timeout(600)
def test_after_make_install_sudo_finds_it_and_uninstall_takes_it_away(libcuda):
    """As an ordinary user, over a /usr/local that only this test sees."""
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        accounts, top = Accounts(Path(folder)), f"{folder}/top"
        private = [
            f"mkdir {top} && mount -t tmpfs none {top} && mkdir -m 755 {top}/upper {top}/work",
            f"mount -t overlay -o lowerdir=/usr/local,upperdir={top}/upper,workdir={top}/work none /usr/local",
            "mount -t tmpfs -o mode=755 none /var/cache",
        ]
        with running(sys.executable, "-c", CUDA_CALLER, libcuda) as job:
            job.stdout.readline()
            line = [*accounts.prefix(setup=private), "sh", "-ec", INSTALL_AND_TRACE, "sh", CHECKOUT, job.pid]
            env = {"PATH": f"/usr/local/bin:{os.defpath}"}
            with running(*line, env=env, umask=0o077, stderr=subprocess.PIPE, start_new_session=True) as user:
                said = "".join(takewhile(lambda line: not line.startswith("ebpf-trace: tracing"), user.stderr))
                job.communicate()
                unexpected_files, said_later = user.communicate()
        assert (user.returncode, unexpected_files) == (0, ""), said + said_later
        assert re.search(r"cuDriverGetVersion +cuda +7 ", (accounts.home / "summary").read_text())


@pytest.mark.kernel
def test_make_demo_prints_a_summary_without_a_terminal():
    line = ["make", "-sC", CHECKOUT, "demo", "ARGS=--duration 1"]
    summary = subprocess.check_output(line, stdin=subprocess.DEVNULL, text=True)
    assert all(words in summary for words in ("4 ranks", "MPI_Allreduce", "GOMP_parallel"))


@pytest.mark.standard
def test_uninstall_leaves_a_folder_that_is_not_ours(tmp_path):
    theirs = tmp_path / "lib/ebpf-trace/notes.txt"
    theirs.parent.mkdir(parents=True)
    theirs.touch()
    result = subprocess.run(["make", "-C", CHECKOUT, "uninstall", f"PREFIX={tmp_path}"], capture_output=True, text=True)
    assert result.returncode and "not an installation" in result.stderr and theirs.exists()
