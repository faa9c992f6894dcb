"""Runs every check that a GPU node is for, and prints one table. `unpack.py` starts it."""

import os
import platform
import re
import subprocess
import sys
import tempfile
import time
from contextlib import redirect_stdout
from pathlib import Path
from typing import NamedTuple

import pytest

from benchmarks import cuda
from benchmarks.bench import Bench, Unmeasurable
from ebpf_trace.text import printable
from tests.gpu.machine import TORCH_PYTHON, driver, torch_version
from tests.harness import EBPF_TRACE

PASSED, FAILED, NOT_RUN = "passed", "FAILED", "not run"
_NEEDED_TO_TRACE = ("privileges", "kernel", "events", "BCC", "probes")
_LONGEST_DETAIL = 160


class Row(NamedTuple):
    check: str
    result: str
    detail: str = ""


def node(payload_bytes):
    found, torch = driver(), torch_version()
    cuda_version = (
        f"driver for CUDA {found.version // 1000}.{found.version % 1000 // 10}" if found.version else "no driver"
    )
    yield Row("GPU", f"{found.gpus} x {found.first_gpu}" if found.gpus else "none", cuda_version)
    system = platform.freedesktop_os_release().get("PRETTY_NAME", "")
    yield Row("System", f"Linux {platform.release()}", f"{system}, {len(os.sched_getaffinity(0))} cores")
    yield Row("Python", platform.python_version(), os.path.realpath(sys.executable))
    yield Row(
        "PyTorch",
        torch[0] if torch else "none",
        TORCH_PYTHON + ", which cannot use a GPU" * bool(torch and not torch[1]),
    )
    yield Row("Payload", f"{payload_bytes / 1e6:.1f} MB")


def doctor():
    done = subprocess.run([EBPF_TRACE, "doctor"], capture_output=True, text=True)
    lines = re.findall(r"^(\S+) +(\S+) +(.*)", done.stdout, re.MULTILINE)
    for status, name, detail in lines:
        result = {"ok": PASSED, "FAIL": FAILED}.get(status, NOT_RUN)
        yield Row(f"doctor: {name}", NOT_RUN if name == "GPUs" and not driver().gpus else result, detail)
    if done.returncode and not any(status == "FAIL" for status, _, _ in lines):
        yield Row("doctor", FAILED, _last_line(done.stderr))


def _last_line(text):
    return text.strip().rpartition("\n")[2]


class Tests:
    """A pytest plugin that gives each test a row. With an `obstacle` to tracing, it skips those that trace."""

    def __init__(self, obstacle):
        self.rows = {}
        self._obstacle = obstacle

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item):
        if self._obstacle and item.get_closest_marker("kernel"):
            pytest.skip(self._obstacle)

    def pytest_runtest_logreport(self, report):
        if not report.passed or report.when == "call":
            self._add(report)

    def pytest_collectreport(self, report):
        if not report.passed:
            self._add(report)

    def _add(self, report):
        file, _, test = report.nodeid.partition("::")
        check = f"{Path(file).stem.removeprefix('test_')}: {test.removeprefix('test_')}".replace("_", " ")
        if report.skipped:
            self.rows[check] = Row(check, NOT_RUN, report.longrepr[2].removeprefix("Skipped: "))
        elif report.failed:
            errors = re.findall(r"^E +(\S.*)", report.longreprtext, re.MULTILINE) or [_last_line(report.longreprtext)]
            self.rows[check] = Row(check, FAILED, errors[-1 if "Traceback" in errors[0] else 0])
        else:
            self.rows[check] = Row(check, PASSED)


def tests(obstacle):
    """Only the files that have such tests are imported, as the others need packages that the payload lacks."""
    files = sorted(
        str(path) for path in Path("tests").rglob("test_*.py") if re.search(r"mark\.gpu\b", path.read_text())
    )
    plugin = Tests(obstacle)
    with redirect_stdout(sys.stderr):
        options = ["-q", "-m", "gpu", "-p", "no:cacheprovider", "--capture=sys", "--continue-on-collection-errors"]
        status = pytest.main([*options, *files], plugins=[plugin])
    yield from plugin.rows.values()
    if status not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
        yield Row("pytest", FAILED, f"it ended with status {int(status)}")


def benchmark(obstacle):
    if obstacle or not driver().version:
        yield Row("benchmark", NOT_RUN, obstacle or "needs NVIDIA's driver")
        return
    try:
        with tempfile.TemporaryDirectory() as scratch:
            for figure in cuda.run(Bench(Path(scratch), quick=False)):
                yield Row(f"benchmark: {figure.what}", figure.row().split("|")[2].strip())
    except (Unmeasurable, subprocess.SubprocessError, AssertionError) as error:
        yield Row("benchmark", FAILED, _last_line(str(error)))


def table(rows):
    cells = [[printable(cell).replace("|", "/")[:_LONGEST_DETAIL] for cell in row] for row in rows]
    cells.insert(0, ["Check", "Result", "Detail"])
    widths = [max(len(row[column]) for row in cells) for column in range(2)] + [len("Detail")]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in cells)


def main(payload_bytes):
    start = time.monotonic()
    rows = [*node(payload_bytes), *doctor()]
    needed = [f"doctor: {name}" for name in _NEEDED_TO_TRACE]
    obstacle = next((row.detail for row in rows if row.check in needed and row.result == FAILED), None)
    rows += [*tests(obstacle), *benchmark(obstacle)]
    counts = {result: sum(row.result == result for row in rows) for result in (PASSED, FAILED, NOT_RUN)}
    summary = ", ".join(f"{count} {result.lower()}" for result, count in counts.items())
    verdict = FAILED if counts[FAILED] else PASSED if driver().gpus else "nothing ran on a GPU"
    print("\n" + table([*rows, Row("All", verdict, f"{summary}, in {time.monotonic() - start:.0f} s")]))
    return bool(counts[FAILED])


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1])))
