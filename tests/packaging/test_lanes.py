"""scripts/lanes.sh, which CI's result rests on, with a small Makefile of the test's own."""

import subprocess
from pathlib import Path

import pytest

pytestmark = pytest.mark.standard

SCRIPT = Path(__file__).parents[2] / "scripts/lanes.sh"
MAKEFILE = """
speak:
\t@echo first; echo word >pipe; echo last
listen:
\t@cat pipe; printf '[%s]\\n' $(ARGS)
fail:
\t@echo why; exit 1
pass:
\t@echo fine
"""


def lanes(folder, *arguments):
    (folder / "Makefile").write_text(MAKEFILE)
    done = subprocess.run(
        [SCRIPT, *arguments], cwd=folder, env={"PATH": "/usr/bin:/bin"}, capture_output=True, text=True
    )
    return done.returncode, done.stdout


def test_lanes_run_side_by_side_and_each_is_printed_whole(tmp_path):
    subprocess.run(["mkfifo", tmp_path / "pipe"], check=True)  # Each end waits for the other.
    status, output = lanes(tmp_path, "2", "speak", "listen -m 'two words'")
    assert status == 0 and "\nfirst\nlast\n" in output and "\nword\n[-m]\n[two words]\n" in output


@pytest.mark.parametrize("targets", [("fail", "pass", "pass"), ("pass", "pass", "fail")])
def test_one_failure_fails_the_run_and_stops_no_other_lane(tmp_path, targets):
    status, output = lanes(tmp_path, "2", *targets)
    assert (status, output.count("\nwhy\n"), output.count("\nfine\n")) == (1, 1, 2)
    summary = [line.split()[0] for line in output.partition("Summary\n")[2].splitlines()]
    assert summary == ["FAILED" if target == "fail" else "passed" for target in targets]
