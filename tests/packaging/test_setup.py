"""scripts/packages.sh against doubles of dpkg-query, apt-get and sudo, which only record what they are asked."""

import os
import subprocess
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "scripts/packages.sh"
DPKG = """\
installed,gcc,c-compiler
installed,libdw1t64,libdw1 (= 0.190-1), other
config-files,tmux,
"""


@pytest.fixture
def install(tmp_path):
    """Runs the script as an ordinary user, and gives what it asked sudo to do."""
    for name, body in {"dpkg-query": f"printf '{DPKG}'", "apt-get": "exit 1", "sudo": 'echo "$@"'}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)

    def run(listing):
        (tmp_path / "list.txt").write_text(listing)
        return subprocess.check_output(
            ["unshare", "--user", "--map-user=1000", SCRIPT, tmp_path / "list.txt"],
            env={"PATH": f"{tmp_path}:{os.defpath}"},
            text=True,
        )

    return run


@pytest.mark.root
def test_apt_is_left_alone_when_nothing_is_missing(install):
    assert install("# a comment\n\ngcc  # another\nlibdw1\nclang | gcc\n") == ""


@pytest.mark.root
def test_only_what_is_missing_is_installed(install):
    assert install("gcc\ntmux\ng++\ntmux\na | b").split()[2:] == ["--as-root", "tmux", "g++", "a|b"]
