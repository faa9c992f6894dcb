"""`python unpack.py PAYLOAD` makes a throw-away environment from the payload, and runs the checks in it.

The node's own Python runs this, so it imports only the standard library. It installs nothing on the node.
"""

import ctypes
import glob
import json
import os
import platform
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[3]
CONTENTS = "contents.json"
_VERSION = "import sys; print(*sys.version_info[:2], sep='.')"
_COMMAND = "#!{python} -IXpycache_prefix={cache}\nimport sys\nfrom ebpf_trace.cli.main import main\nsys.exit(main())\n"


def _loading(folder, names):
    """One line of Python that loads these libraries. They are then found by name, whatever the environment is."""
    return f"import ctypes; [ctypes.CDLL(path) for path in {[str(folder / name) for name in names]!r}]\n"


def _is_installed(soname):
    try:
        return bool(ctypes.CDLL(soname))
    except OSError:
        return False


def _choose_python(versions):
    """The Python that runs the tracer, and its version."""
    for python in (sys.executable, *sorted(glob.glob("/usr/bin/python3.[1-9][0-9]"))):
        version = subprocess.run([python, "-Ic", _VERSION], capture_output=True, text=True).stdout.strip()
        if version in versions:
            return python, version
    sys.exit(
        f"The payload is for Python {', '.join(versions)}. Neither "
        f"{sys.executable} nor the system's is such a one. GPU_PYTHONS chooses the versions of `make gpu-payload`."
    )


def _check_fit(contents):
    def numbers(text):
        return [int(part) for part in text.split(".") if part]

    glibc = platform.libc_ver()[1]
    if contents["machine"] != platform.machine() or numbers(glibc) < numbers(contents["glibc"]):
        sys.exit(
            f"The payload is for {contents['machine']} with glibc {contents['glibc']} or later, and this node is "
            f"{platform.machine()} with {glibc}. Run `make gpu-payload` on a system that is no newer than the node's."
        )


def unpack(payload, contents, base, version, root):
    """Returns the environment's Python, and the libraries that the node lacks."""
    subprocess.run([base, "-Im", "venv", "--without-pip", root], check=True)
    python, site = root / "bin/python", root / f"lib/python{version}/site-packages"
    for name in contents["wheels"][version]:
        with zipfile.ZipFile(payload / "wheels" / name) as wheel:
            wheel.extractall(site)
    with tarfile.open(payload / "files.tar.xz") as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(root / "payload")
    libraries, folder = dict(contents["libraries"]), root / "payload/lib"
    binding = (root / "payload/bcc").rename(site / "bcc") / "libbcc.py"
    binding.write_text(_loading(folder, libraries.pop("libbcc.so.0")) + binding.read_text())
    (site / "checkout.pth").write_text(f"{CHECKOUT}\n")
    command = root / "bin/ebpf-trace"
    command.write_text(_COMMAND.format(python=python, cache=root / "cache"))
    command.chmod(0o755)
    return python, {name: below for name, below in libraries.items() if not _is_installed(name)}


def main(payload):
    contents = json.loads((payload / CONTENTS).read_text())
    _check_fit(contents)
    base, version = _choose_python(list(contents["wheels"]))
    print("Unpacking the payload", file=sys.stderr)
    with tempfile.TemporaryDirectory(prefix="ebpf-trace-gpu-") as folder:
        root = Path(folder)
        root.chmod(0o755)
        python, missing = unpack(payload, contents, base, version, root)
        env = os.environ | {
            "EBPF_TRACE_TEST_PROGRAMS": str(root / "payload/programs"),
            "EBPF_TRACE_TEST_TORCH_PYTHON": sys.executable,
            "PYTHONDONTWRITEBYTECODE": "1",
            "CI": "",
        }
        command = [python, "-m", "tests.gpu.node.checks", str(contents["bytes"])]
        return subprocess.run([*_supplying(missing, root), *command], cwd=CHECKOUT, env=env).returncode


def _supplying(missing, root):
    """A prefix for a command that is to find these libraries.

    The tracer's children run with no environment, so the command gets a loader's cache in a mount namespace.
    """
    if not missing:
        return []
    extra = root / "extra"
    extra.mkdir()
    for name in {name for below in missing.values() for name in below if not _is_installed(name)}:
        os.link(root / "payload/lib" / name, extra / name)
    script = '/sbin/ldconfig -X -C "$0/cache" "$0" && mount --bind "$0/cache" /etc/ld.so.cache; exec "$@"'
    return ["unshare", "--mount", "sh", "-c", script, extra]


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]).resolve()))
