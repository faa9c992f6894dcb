"""Fixtures that every test package shares, the tier of each test, and the rule that CI skips nothing."""

import os
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Callable, Generator, Iterator
from functools import cache, partial
from pathlib import Path

import pytest

from tests.paths import PROGRAMS

LIBCUDA = Path(__file__).parent.parent / ".tools/cuda/cuda-compat/libcuda.so.1"
COMPILERS = {".c": "gcc", ".S": "gcc", ".cc": "g++", ".cpp": "g++", ".f": "gfortran", ".f90": "gfortran"}


def compile_program(root: str, source: str | Path, *flags: str | Path, compiler: str | None = None) -> Path:
    path = PROGRAMS / source
    compiler = compiler or COMPILERS[path.suffix]
    if not shutil.which(compiler):
        pytest.skip(f"{compiler} is not installed: run `make setup`")
    folder = Path(tempfile.mkdtemp(dir=root))
    folder.chmod(0o755)
    output = folder / (f"lib{path.stem}.so" if "-shared" in flags else path.stem)
    command = [compiler, "-O2", "-g", path, "-o", output, *flags]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if result.returncode:
        pytest.fail(f"{' '.join(map(str, command))}\n{result.stderr}", pytrace=False)
    return output


@pytest.fixture(scope="session")
def build() -> Iterator[Callable[..., Path]]:
    """`build("ring.c", "-fopenmp", compiler="mpicc.mpich")` compiles a file of tests/programs/, once per session.

    The flags come after `-O2 -g` and the source. The result is named `ring`, or `libring.so` with `-shared`.
    """
    # Not under pytest's own folder, which is private: tests also run these programs as other users.
    with tempfile.TemporaryDirectory(prefix="ebpf-trace-tests-") as root:
        os.chmod(root, 0o755)
        yield cache(partial(compile_program, root))


@pytest.fixture(scope="session")
def libcuda() -> Path:
    """NVIDIA's real driver library. It loads without a GPU, and its calls then return real error codes."""
    if not LIBCUDA.exists():
        pytest.skip("NVIDIA's libcuda is not in .tools/: install micromamba, then run `make setup`")
    return LIBCUDA


@pytest.fixture
def public() -> Iterator[Path]:
    """A folder that other users can enter, as they cannot pytest's."""
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        yield Path(folder)


def pytest_configure() -> None:
    """Under `nohup` or `&` these are ignored, and the programs that tests start and signal would inherit that."""
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)  # Unlike SIG_IGN, a handler does not survive an exec.


def _tier_of(item: pytest.Item) -> str:
    markers = {marker.name for marker in item.iter_markers()}
    is_later_variant = hasattr(item, "callspec") and any(item.callspec.indices.values())
    if "slow" in markers or ("slow_variants" in markers and is_later_variant):
        return "slow"
    if markers & {"standard", "kernel", "root"} or {"build", "libcuda"} & set(item.fixturenames):
        return "standard"
    return "quick"


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    """Gives each test the marker of its tier."""
    for item in items:
        item.add_marker(_tier_of(item))


def pytest_runtest_setup(item: pytest.Item) -> None:
    if os.geteuid() != 0:
        for marker in ("kernel", "root"):
            if item.get_closest_marker(marker):
                pytest.skip("needs root: run `make test`")


def _refuse_skip_in_ci(report: pytest.TestReport | pytest.CollectReport) -> None:
    if report.skipped and os.environ.get("CI") == "true" and not hasattr(report, "wasxfail"):
        _, _, reason = report.longrepr
        report.outcome = "failed"
        report.longrepr = f"CI skips nothing. {reason}"


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if not item.get_closest_marker("gpu"):
        _refuse_skip_in_ci(report)
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report() -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
    report = yield
    _refuse_skip_in_ci(report)
    return report
