"""What runs on a node here is what the offline bundle installed, with no network, in layers over /usr and /etc."""

import subprocess
from pathlib import Path

import pytest

from tests.deploy.layers import CHECKOUT, UPPER, layered, unshared


@pytest.fixture(scope="session")
def bundle(tmp_path_factory):
    """Unpacked."""
    folder = tmp_path_factory.mktemp("bundle")
    result = subprocess.run(["make", "-sC", CHECKOUT, "bundle", f"DIST={folder}"], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    archive = result.stdout.strip()
    subprocess.run(["tar", "-xf", archive], cwd=folder, check=True)
    return Path(archive.removesuffix(".tar.gz"))


@pytest.fixture(scope="session")
def installed(bundle, tmp_path_factory):
    """A folder of the files that the bundle added, under usr/ and etc/."""
    folder = tmp_path_factory.mktemp("installed")
    result = unshared(*layered(), "umask 077", f"{bundle}/install.sh", f"cp -a {UPPER}/. {folder}")
    assert result.returncode == 0, result.stderr
    return folder


@pytest.fixture
def program(build):
    return build("barriers_on_cue.c", compiler="mpicc.openmpi")
