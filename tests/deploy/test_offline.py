"""The bundle's installer, with no network. The other tests of this folder trace with what it installs."""

import re
import shutil
import subprocess

import pytest

from tests.deploy.layers import CHECKOUT, UPPER, layered, unshared

pytestmark = [pytest.mark.root, pytest.mark.slow]


def test_its_compiled_wheels_are_for_the_nodes_python_and_rhel_9s_glibc(bundle):
    compiled = [path.stem for path in bundle.glob("wheels/*") if not path.stem.endswith("-any")]
    assert compiled
    for name in compiled:
        *_, python, abi, platforms = name.split("-")
        assert abi in ("abi3", "none") or python == "cp311"
        assert min(map(int, re.findall(r"manylinux_2_(\d+)", platforms)), default=17) <= 34


def test_what_it_installs_is_roots_and_readable_under_any_umask(installed):
    odd = ["!", "-type", "l", "(", "!", "-user", "root", "-o", "!", "-perm", "-o+r", "-o", "-perm", "/go+w", ")"]
    assert subprocess.check_output(["find", installed / "usr", installed / "etc", *odd], text=True) == ""
    assert (installed / "usr/bin/ebpf-trace").read_text().startswith("#!/usr/lib/ebpf-trace/bin/python -I\n")


def test_an_upgrade_and_a_removal_keep_the_sites_settings_and_nothing_else(bundle, installed):
    result = unshared(
        *layered(installed),
        "echo 'keep = 1' >/etc/ebpf-trace/serve.toml",
        f"{bundle}/install.sh >&2",
        "ebpf-trace --version >&2",
        "mkdir -p /var/cache/ebpf-trace/programs",
        f"{bundle}/install.sh uninstall",
        "ls /var/cache",
        "find /usr/bin /usr/lib /usr/lib/systemd/system /usr/libexec /usr/share -maxdepth 1 -name 'ebpf-trace*'",
        "cat /etc/ebpf-trace/serve.toml",
    )
    assert (result.returncode, result.stdout) == (0, "keep = 1\n"), result.stderr


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("truncate -s 99 wheels/click*; ./install.sh", "The bundle is damaged"),
        ("PYTHON=/no/python ./install.sh", "dnf install python3.11"),
        ("setarch linux32 ./install.sh", "Make one with NODE_ARCH="),
        ("PREFIX=/usr/src ./install.sh", "PREFIX must be /usr or /usr/local"),
        ("./install.sh remove", "Usage"),
        ("rm target; ./install.sh", "not an unpacked bundle"),
    ],
)
def test_a_refusal_names_its_cause_and_changes_nothing(bundle, tmp_path, line, words):
    shutil.copytree(bundle, tmp_path / "copy")
    result = unshared(*layered(), f"cd {tmp_path}/copy", f"trap 'find {UPPER} -mindepth 2' EXIT", line)
    assert (result.returncode, result.stdout, words in result.stderr) == (1, "", True), result.stderr


@pytest.mark.parametrize("setting", ["NODE_PYTHON=3.9", "NODE_ARCH=ppc64le"])
def test_no_bundle_is_made_for_a_node_that_could_not_run_it(setting, tmp_path):
    line = ["make", "-sC", CHECKOUT, "bundle", f"DIST={tmp_path}", setting]
    result = subprocess.run(line, capture_output=True, text=True)
    assert result.returncode and "{} is '{}'".format(*setting.split("=")) in result.stderr
