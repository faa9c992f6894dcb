"""`python -m tests.gpu.node.pack FOLDER PYTHON_VERSION...` packs what `make test-gpu` needs on a node with no network.

That is this machine's BCC and libdw, wheels for each version of Python, and the CUDA test programs, ready built.
"""

import json
import platform
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
import tomllib
from pathlib import Path

from tests.conftest import compile_program
from tests.gpu.node.unpack import CHECKOUT, CONTENTS
from tests.gpu.programs import BUILDERS, run_time_libraries

MOST_BYTES = 60_000_000
TEST_TOOLS = ("pytest", "pytest-timeout")
_ON_EVERY_NODE = re.compile(r"lib(c|m|dl|rt|pthread|gcc_s|stdc\+\+)\.so")
_NEVER_CALLED = re.compile(r"lib(z3|icudata)\.so")
"""LLVM links a theorem prover and, through libxml2, Unicode tables. Compiling uses neither, and they weigh 15 MB."""


def output(*command):
    return subprocess.check_output(list(map(str, command)), text=True)


def pack_library(soname, folder):
    """Copies a system library and those that it needs. Returns their names, each after those that it needs itself."""
    path = Path(output("gcc", f"-print-file-name={soname}").strip())
    if not path.is_absolute():
        sys.exit(f"{soname} is not installed: run `make setup-test`.")
    folder.mkdir(parents=True, exist_ok=True)
    if _NEVER_CALLED.match(soname):
        symbols = [line.split()[-1] for line in output("nm", "-D", "--defined-only", path).splitlines()]
        source = "".join(f"void {name}(void) {{ __builtin_trap(); }}\n" for name in symbols if name[0] != "_")
        command = ["gcc", "-shared", "-s", f"-Wl,-soname,{soname}", "-o", folder / soname, "-xc", "-"]
        subprocess.run(command, input=source, text=True, check=True)
        return [soname]
    shutil.copyfile(path, folder / soname)
    needed = re.findall(r"NEEDED +(lib\S+)", output("objdump", "-p", path))
    below = [each for name in needed if not _ON_EVERY_NODE.match(name) for each in pack_library(name, folder)]
    return [*dict.fromkeys(below), soname]


def pack_wheels(version, folder):
    """Returns the names of that Python's wheels. One that serves several versions is kept once."""
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
    machine = platform.machine()
    platforms = [f"--platform=manylinux{name}_{machine}" for name in ("2014", *(f"_2_{n}" for n in range(17, 35)))]
    with tempfile.TemporaryDirectory() as scratch:
        pip = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check", "download", "--dest", scratch]
        output(
            *pip, "--only-binary=:all:", "--python-version", version, *platforms, *project["dependencies"], *TEST_TOOLS
        )
        shutil.copytree(scratch, folder, dirs_exist_ok=True, copy_function=shutil.copyfile)
        folder.chmod(0o755)
        return sorted(path.name for path in Path(scratch).iterdir())


def pack_programs(folder):
    folder.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as scratch:
        for name, builder in BUILDERS.items():
            shutil.copy(builder(lambda *words, **options: compile_program(scratch, *words, **options)), folder / name)
    for library in run_time_libraries():
        shutil.copy(library, folder)


def pack(folder, versions):
    shutil.rmtree(folder / "wheels", ignore_errors=True)
    (folder / CONTENTS).unlink(missing_ok=True)
    wheels = {version: pack_wheels(version, folder / "wheels") for version in versions}
    with tempfile.TemporaryDirectory() as scratch:
        stage = Path(scratch)
        module = output("/usr/bin/python3", "-Ic", "import bcc; print(bcc.__path__[0])").strip()
        shutil.copytree(module, stage / "bcc", ignore=shutil.ignore_patterns("__pycache__"))
        libraries = {name: pack_library(name, stage / "lib") for name in ("libbcc.so.0", "libdw.so.1", "libzstd.so.1")}
        pack_programs(stage / "programs")
        print("Compressing BCC, which takes a few minutes", file=sys.stderr)
        with tarfile.open(folder / "files.tar.xz", "w:xz") as archive:
            for part in sorted(stage.iterdir()):
                archive.add(part, part.name)
    size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    if size > MOST_BYTES:
        sys.exit(
            f"The payload has {size / 1e6:.0f} MB, over {MOST_BYTES / 1e6:.0f}. Name one Python: GPU_PYTHONS=3.12."
        )
    contents = {"wheels": wheels, "libraries": libraries, "bytes": size, "machine": platform.machine()}
    (folder / CONTENTS).write_text(json.dumps(contents | {"glibc": platform.libc_ver()[1]}, indent=1))
    print(f"{folder} has {size / 1e6:.1f} MB. Copy it to the node with the checkout, and run `make test-gpu` there.")


if __name__ == "__main__":
    pack(Path(sys.argv[1]), sys.argv[2:])
