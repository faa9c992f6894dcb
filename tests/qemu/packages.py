"""Debian packages that are unpacked under .tools/ and never installed: a guest's kernel, and its busybox."""

import re
import subprocess
import tempfile
from pathlib import Path

UNPACKED = Path(__file__).resolve().parents[2] / ".tools/kernels"


class Unavailable(Exception):
    pass


def unpack(package, *patterns):
    """A folder with those files of a package, which is a .deb file or a name that apt knows."""
    folder = UNPACKED / Path(package).name.removesuffix(".deb")
    if not folder.exists():
        UNPACKED.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=UNPACKED) as name:
            scratch = Path(name)
            deb = Path(package) if package.endswith(".deb") else _download(package, scratch)
            files = scratch / "files"
            files.mkdir()
            with subprocess.Popen(["dpkg-deb", "--fsys-tarfile", deb], stdout=subprocess.PIPE) as archive:
                tar = subprocess.run(["tar", "-xC", files, "--wildcards", *patterns], stdin=archive.stdout)
            if archive.returncode or tar.returncode:
                raise Unavailable(f"{package} does not hold {' '.join(patterns)}")
            files.rename(folder)
    return folder


def _download(package, folder):
    # A kernel's metapackage names the build of the day.
    depends = subprocess.run(["apt-cache", "depends", package], capture_output=True, text=True).stdout
    build = re.search(r"Depends: (linux-image-\S+)", depends)
    command = ["apt-get", "-qq", "download", build[1] if build else package]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if result.returncode:
        raise Unavailable(
            f"{result.stderr.strip()}\nRun `apt-get update`, or give --kernel a Debian kernel's .deb file."
        )
    return next(folder.glob("*.deb"))
