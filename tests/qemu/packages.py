"""Debian's packages of any release and processor. They are unpacked under .tools/, and never installed."""

import fcntl
import re
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path

TOOLS = (Path(__file__).parents[2] / ".tools").resolve()
KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"


class Unavailable(Exception):
    pass


def output_of(*command, **popen):
    result = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL, **popen)
    if result.returncode:
        raise Unavailable(f"{' '.join(map(str, command))}\n{result.stdout}{result.stderr}")
    return result.stdout


@contextmanager
def made_once(folder):
    """Yields a scratch folder that then becomes `folder`, or None if that exists. Runs side by side take turns."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with open(f"{folder}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if folder.exists():
            yield None
            return
        scratch = Path(f"{folder}.part")
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir()
        yield scratch
        scratch.rename(folder)


def sources(release):
    """The lines of a sources.list for a release, on the mirrors that this machine's apt uses."""
    listing = output_of("apt-get", "indextargets", "--format", "$(LABEL) $(REPO_URI)", "Origin: Debian")
    mirrors = dict(line.rsplit(maxsplit=1) for line in listing.splitlines())
    if "Debian" not in mirrors:
        raise Unavailable("this machine's apt has no Debian mirror. Add one, and run `apt-get update`.")
    suites = {"Debian": release, "Debian-Security": f"{release}-security"}
    return [f"deb [signed-by={KEYRING}] {mirrors[label]} {suites[label]} main" for label in suites if label in mirrors]


@dataclass(frozen=True)
class Archive:
    """A release for one processor. Its apt has a state of its own, so the machine's is left as it is."""

    release: str
    architecture: str

    def unpack(self, package, *patterns):
        """A folder with those files of a package, which is a name or a .deb file."""
        folder = TOOLS / "debian" / f"{self.release}-{self.architecture}" / Path(package).name.removesuffix(".deb")
        with made_once(folder) as scratch, tempfile.TemporaryDirectory() as downloads:
            if scratch:
                deb = Path(package) if package.endswith(".deb") else self._download(package, Path(downloads))
                extract(deb, scratch, *patterns)
        return folder

    def download_with_dependencies(self, packages, folder):
        (folder / "partial").mkdir()
        options = ("--yes", "--download-only", "--no-install-recommends", f"-oDir::Cache::Archives={folder}")
        self._apt("apt-get", "install", *options, *packages)
        return sorted(folder.glob("*.deb"))

    def _download(self, package, folder):
        # A kernel's metapackage names the build of the day.
        build = re.search(r"Depends: (linux-image-\S+)", self._apt("apt-cache", "depends", package))
        self._apt("apt-get", "download", build[1] if build else package, cwd=folder)
        return next(folder.glob("*.deb"))

    def _apt(self, program, *arguments, **popen):
        return output_of(program, *_updated_state(self)[1], *arguments, **popen)


@cache
def _updated_state(archive):
    """The folder, which lasts as long as this process, and the options that point apt to it."""
    state = tempfile.TemporaryDirectory(prefix="ebpf-trace-apt-")
    folder = Path(state.name)
    (folder / "lists/partial").mkdir(parents=True)
    (folder / "status").touch()
    (folder / "sources.list").write_text("\n".join([*sources(archive.release), ""]))
    settings = {
        "Dir::State": folder,
        "Dir::State::status": folder / "status",
        "Dir::Cache": folder,
        "Dir::Cache::pkgcache": "packages.bin",
        "Dir::Etc::SourceList": folder / "sources.list",
        "Dir::Etc::SourceParts": "-",
        "APT::Architecture": archive.architecture,
        "APT::Architectures": archive.architecture,
        "APT::Sandbox::User": "root",
        "Acquire::Languages": "none",
        "Acquire::Retries": 3,
        "Acquire::IndexTargets::deb::DEP-11::DefaultEnabled": "false",
    }
    options = ["-qq", *(f"-o{name}={value}" for name, value in settings.items())]
    output_of("apt-get", *options, "--error-on=any", "update")
    return state, options


def extract(deb, folder, *patterns):
    """The files that match, or all of them."""
    tar = ["tar", "-xC", folder, "--keep-directory-symlink", "--exclude=./usr/share/doc", "--wildcards", *patterns]
    with subprocess.Popen(["dpkg-deb", "--fsys-tarfile", deb], stdout=subprocess.PIPE) as archive:
        status = subprocess.run(tar, stdin=archive.stdout).returncode
    if archive.returncode or status:
        raise Unavailable(f"cannot unpack {' '.join(patterns) or 'the files'} from {deb.name}")
