"""The rules of tests/conftest.py, tried on small suites."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.standard

CHECKOUT = Path(__file__).parents[2]

SUITE = """
import pytest

def test_passes(): pass

def test_skips(): pytest.skip("no tool")

@pytest.mark.skipif(True, reason="no tool")
def test_marked(): pass

@pytest.mark.gpu
def test_gpu(): pytest.skip("no GPU")

@pytest.mark.xfail
def test_known_fault(): assert False
"""

TIERS = """
import pytest

@pytest.fixture
def program(build): pass

def test_plain(): pass

def test_compiles(program): pass

@pytest.mark.kernel
def test_traces(): pass

@pytest.mark.standard
def test_needs_a_tool(): pass

@pytest.mark.kernel
@pytest.mark.slow
def test_takes_long(): pass

@pytest.mark.kernel
@pytest.mark.slow_variants
@pytest.mark.parametrize("letter", "ab")
@pytest.mark.parametrize("number", "12")
def test_variant(number, letter): pass
"""


def run_pytest(folder, *arguments, ci=""):
    """The lines that it prints, with this suite's settings and conftest.py."""
    shutil.copy(CHECKOUT / "tests/conftest.py", folder)
    settings = ("-c", CHECKOUT / "pyproject.toml", "--rootdir", folder, "--confcutdir", folder)
    return subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-ppytest_timeout", *settings, *arguments, folder],
        cwd=folder,
        env=os.environ | {"CI": ci, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTHONPATH": str(CHECKOUT)},
        capture_output=True,
        text=True,
    ).stdout.splitlines()


@pytest.mark.parametrize(
    ("ci", "outcome"),
    [("true", "1 failed, 1 passed, 1 skipped, 1 xfailed, 2 errors"), ("", "1 passed, 4 skipped, 1 xfailed")],
)
def test_ci_skips_nothing_but_gpu_tests(tmp_path, ci, outcome):
    (tmp_path / "test_suite.py").write_text(SUITE)
    (tmp_path / "test_module.py").write_text("import pytest\npytest.importorskip('no_such_module')\n")
    assert run_pytest(tmp_path, "--continue-on-collection-errors", ci=ci)[-1].startswith(outcome)


@pytest.mark.parametrize(
    ("tier", "names"),
    [
        ("quick", ["plain"]),
        ("standard", ["compiles", "traces", "needs_a_tool", "variant[1-a]"]),
        ("slow", ["takes_long", "variant[1-b]", "variant[2-a]", "variant[2-b]"]),
    ],
)
def test_each_test_is_in_one_tier(tmp_path, tier, names):
    (tmp_path / "test_suite.py").write_text(TIERS)
    lines = run_pytest(tmp_path, "--collect-only", "-m", tier)
    assert [line.partition("::test_")[2] for line in lines if "::" in line] == names
