"""A root of Debian's arm64 packages, with this project's Python environment in it.

Nothing here runs arm64 code: the packages are unpacked, and the little that their scripts would do is done by hand.
"""

import hashlib
import shutil
import subprocess
import sys
import tempfile
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.qemu.guest import CHECKOUT, Root
from tests.qemu.packages import TOOLS, Archive, extract, made_once, output_of

ARCHIVE = Archive("bookworm", "arm64")
PYTHON = "/opt/venv/bin/python"
_VERSION, _GLIBC_MINOR = "3.11", 36
_LISTS = ("run", "demo", "arm64")
_TEST_WHEELS = ("pytest", "pytest-timeout", "pyelftools", "hypothesis")
_SITE = f"opt/venv/lib/python{_VERSION}/site-packages"
_PROJECT = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
_LINKS = {
    "etc/ld.so.cache": "/run/ld.so.cache",  # init.sh makes it
    "usr/bin/cc": "gcc",
    "usr/bin/mpicc": "mpicc.openmpi",
    "usr/bin/mpirun": "mpirun.openmpi",
    "opt/venv/bin/python": "/usr/bin/python3",
}
_TEXTS = {
    "etc/hosts": "127.0.0.1 localhost\n",
    "opt/venv/pyvenv.cfg": "home = /usr/bin\n",
    "opt/venv/bin/ebpf-trace": f"#!{PYTHON}\nimport sys\nfrom ebpf_trace.cli.main import main\nsys.exit(main())\n",
    f"{_SITE}/checkout.pth": "/checkout\n",
    f"{_SITE}/ebpf_trace-{_PROJECT['version']}.dist-info/METADATA": "Name: {name}\nVersion: {version}\n".format(
        **_PROJECT
    ),
}


def root():
    """It is built again when this file, a list of packages or a dependency changes."""
    lines = (line for name in _LISTS for line in (CHECKOUT / f"scripts/packages/{name}.txt").read_text().splitlines())
    packages = [line.split()[0] for line in lines if line and not line.startswith("#")]
    wheels = [*_PROJECT["dependencies"], *_TEST_WHEELS]
    digest = hashlib.sha256(repr((packages, wheels, Path(__file__).read_text())).encode()).hexdigest()
    folder = TOOLS / "roots" / f"arm64-{digest[:12]}"
    with made_once(folder) as scratch:
        if scratch:
            print("Unpacking Debian's arm64 packages", file=sys.stderr)
            _unpack(packages, scratch)
            _install(wheels, scratch)
            _configure(scratch)
    return Root(folder, Path("/checkout"), PYTHON)


def _unpack(packages, folder):
    for name in ("bin", "sbin", "lib"):
        (folder / "usr" / name).mkdir(parents=True)
        (folder / name).symlink_to(f"usr/{name}")
    with tempfile.TemporaryDirectory() as downloads, ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda deb: extract(deb, folder), ARCHIVE.download_with_dependencies(packages, Path(downloads))))


def _install(wheels, folder):
    platforms = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, _GLIBC_MINOR + 1))]
    options = [f"--platform={each}_aarch64" for each in platforms]
    options += [f"--python-version={_VERSION}", "--only-binary=:all:", "--no-compile"]
    output_of(sys.executable, "-m", "pip", "install", "--quiet", f"--target={folder / _SITE}", *options, *wheels)


def _configure(folder):
    for name in ("checkout", "opt/venv/bin"):
        (folder / name).mkdir()
    for name, target in _LINKS.items():
        (folder / name).symlink_to(target)
    for name, text in _TEXTS.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    (folder / "opt/venv/bin/ebpf-trace").chmod(0o755)
    for name in ("passwd", "group"):
        shutil.copy(folder / f"usr/share/base-passwd/{name}.master", folder / "etc" / name)
    # Bytecode is the same on every processor, and compiling it under emulation would slow each start of Python.
    libraries = [folder / each for each in ("opt/venv/lib", "usr/lib/python3", f"usr/lib/python{_VERSION}")]
    command = [sys.executable, "-m", "compileall", "-qq", "-s", folder, "-p", "/", "-x", "/tests?/|/lexers/[a-z]"]
    subprocess.run([*command, *libraries], check=False)
