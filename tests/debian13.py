"""Libraries that only Debian 13 has, unpacked once into .tools/debian13/ and never installed.

`python -m tests.debian13 PACKAGE...` fetches them beforehand, so that no download counts against a test's time limit.
"""

import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest

FOLDER = Path(__file__).parent.parent / ".tools/debian13"
_KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"


def unpacked(package):
    """The folder with a package's files. The test is skipped if it cannot be had."""
    folder = FOLDER / package
    if not folder.exists():
        print(f"Fetching {package} from Debian 13", file=sys.stderr)
        FOLDER.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=FOLDER) as name:
            scratch = Path(name)
            _run(scratch, "dpkg-deb", "--extract", _download(package, scratch), "files")
            with suppress(OSError):  # Another run was quicker.
                (scratch / "files").rename(folder)
    return folder.resolve()


def _download(package, scratch):
    """From the mirror that this machine uses, with package lists of its own."""
    mirrors = _run(scratch, "apt-get", "indextargets", "--format", "$(REPO_URI)", "Label: Debian").split()
    if not mirrors:
        pytest.skip(f"apt knows no mirror of Debian to fetch {package} from")
    (scratch / "sources.list").write_text(f"deb [signed-by={_KEYRING}] {mirrors[0]} trixie main\n")
    (scratch / "lists/partial").mkdir(parents=True)
    places = {"Etc::SourceList": "sources.list", "Etc::SourceParts": "none", "State::Lists": "lists", "Cache": ""}
    apt = ["apt-get", "-qq", *(f"-oDir::{key}={scratch / place}" for key, place in places.items())]
    _run(scratch, *apt, "update")
    _run(scratch, *apt, "download", f"{package}/trixie")
    return next(scratch.glob("*.deb"))


def _run(folder, *command):
    try:
        return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError) as error:
        pytest.skip(f"{command[0]} failed: {getattr(error, 'stderr', error)}")


if __name__ == "__main__":
    for each in sys.argv[1:]:
        try:
            unpacked(each)
        except pytest.skip.Exception as reason:
            print(f"{reason}\nThe tests that need it will be skipped.", file=sys.stderr)
