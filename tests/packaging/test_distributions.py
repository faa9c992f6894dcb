"""What is installed must work far from the checkout, under a Python that cannot import BCC."""

import json
import os
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[2]


def hatchling(source, target, folder):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", target, "-d", folder], cwd=source, check=True)
    (built,) = folder.iterdir()
    return built


def shipped(wheel):
    return {name for name in zipfile.ZipFile(wheel).namelist() if name.startswith("ebpf_trace/")}


def traced_ranks(command, folder, **environment):
    subprocess.run(
        [*command, "demo", "--duration", "1", "-o", "demo.json"], cwd=folder, env=os.environ | environment, check=True
    )
    processes = json.loads((folder / "demo.json").read_text())["processes"]
    return sorted(process["rank"] for process in processes if process["functions"])


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from the sdist, as an installer would."""
    folder = tmp_path_factory.mktemp("distributions")
    sdist = hatchling(CHECKOUT, "sdist", folder / "sdist")
    subprocess.run(["tar", "-xf", sdist], cwd=folder, check=True)
    return hatchling(folder / sdist.name.removesuffix(".tar.gz"), "wheel", folder / "wheel")


def test_the_wheel_holds_every_file_of_the_package_and_the_probes(wheel, tmp_path):
    expected = {
        str(Path(folder, name).relative_to(CHECKOUT))
        for folder, _, names in os.walk(CHECKOUT / "ebpf_trace", followlinks=True)
        for name in names
        if "__pycache__" not in folder
    }
    assert "ebpf_trace/probes/catalog/mpi.toml" in expected
    assert shipped(wheel) == shipped(hatchling(CHECKOUT, "wheel", tmp_path)) == expected


@pytest.mark.kernel
def test_the_wheel_traces(wheel, tmp_path):
    python = tmp_path / "venv/bin/python"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv"], check=True)
    subprocess.run(
        [sys.executable, "-m", "pip", "--python", python, "install", "-q", "--no-index", "--no-deps", wheel], check=True
    )
    # Our own environment lends the dependencies. Named this way, it does not lend its link to the checkout.
    (site,) = tmp_path.glob("venv/lib/*/site-packages")
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    where = "import ebpf_trace, importlib.util; print(ebpf_trace.PROBES, importlib.util.find_spec('bcc'))"
    assert subprocess.check_output([python, "-Ic", where], text=True) == f"{site}/ebpf_trace/probes None\n"
    assert traced_ranks([python, "-I", tmp_path / "venv/bin/ebpf-trace"], tmp_path) == [0, 1, 2, 3]


@pytest.mark.kernel
def test_make_install_gives_an_isolated_command_and_uninstall_takes_it_away(tmp_path):
    prefix = tmp_path / "prefix"
    subprocess.run(["make", "-C", CHECKOUT, "install", f"PREFIX={prefix}"], umask=0o077, check=True)
    assert all(path.stat().st_mode & 0o006 == 0o004 for path in prefix.rglob("*") if not path.is_symlink())
    (tmp_path / "click.py").write_text("raise SystemExit('PYTHONPATH was obeyed')")
    assert traced_ranks([prefix / "bin/ebpf-trace"], tmp_path, PYTHONPATH=str(tmp_path)) == [0, 1, 2, 3]
    subprocess.run(["make", "-C", CHECKOUT, "uninstall", f"PREFIX={prefix}"], check=True)
    assert sorted(prefix.rglob("*")) == [prefix / "bin", prefix / "lib"]


def test_uninstall_leaves_a_folder_that_is_not_ours(tmp_path):
    theirs = tmp_path / "lib/ebpf-trace/notes.txt"
    theirs.parent.mkdir(parents=True)
    theirs.touch()
    result = subprocess.run(["make", "-C", CHECKOUT, "uninstall", f"PREFIX={tmp_path}"], capture_output=True, text=True)
    assert result.returncode and "not an installation" in result.stderr and theirs.exists()
