"""Real programs that hang outside any known library, and healthy ones that look like them."""

import shutil
import sys

import pytest

from ebpf_trace.analysis import stack_tree
from ebpf_trace.analysis.findings import with_findings
from ebpf_trace.profile.file import read, to_json
from ebpf_trace.stuck.python_loops import waiting_loops
from tests.paths import PROGRAMS, marked
from tests.stuck.test_survey import hanging, kinds, lines, look

pytestmark = [pytest.mark.root, pytest.mark.slow_variants]

SCRIPT = PROGRAMS / "hang_anywhere.py"


def at(mark):
    return marked(SCRIPT.name, mark)


def looked_at(command, ranks=1):
    with hanging(command, ranks) as job:
        return look(job.pid)


@pytest.mark.parametrize(
    ("case", "waits_for", "mark"),
    [
        ("deadlock", "itself", "lock"),
        ("socket", "socket", "socket"),
        ("spins", "flag", "spins"),
        ("flag", "flag", "flag"),
    ],
)
def test_a_hang_in_c(build, case, waits_for, mark):
    profile = looked_at([build("hang_anywhere.c", "-pthread"), case])
    [process] = profile.processes
    assert (kinds(profile), process.waits_for) == ({"stuck"}, waits_for)
    assert str(process.site) == marked("hang_anywhere.c", mark)


@pytest.mark.parametrize("case", ["accepts", "counts"])
def test_a_healthy_c_program(build, case):
    assert looked_at([build("hang_anywhere.c", "-pthread"), case]).findings == ()


@pytest.mark.parametrize(
    ("case", "words"),
    [
        (
            "joins_a_hung_child",
            f"({at('join')}), waiting for a child process, with a child process in _hangs ({at('child')})",
        ),
        ("reads_a_socket", f"in reads_a_socket ({at('socket')}), waiting for a socket"),
        ("takes_two_locks", f"nothing is left to release, with a thread in other ({at('first')})"),
        ("reads_a_queue", f"in reads_a_queue ({at('queue')}), waiting for a lock"),
        ("spins", f"in spins ({at('spins')}), in a loop that only waits"),
        ("naps_on_a_flag", f"in naps_on_a_flag ({at('flag')}), in a loop that only waits"),
    ],
    ids=lambda value: value if value.isidentifier() else "",
)
def test_a_hang_in_python(case, words):
    [found] = looked_at([sys.executable, SCRIPT, case]).findings
    assert found.kind == "stuck" and words in found.text


@pytest.mark.parametrize(
    ("case", "waits_for"),
    [
        ("works_in_naps", None),
        ("computes", None),
        ("takes_long_naps", None),
        ("joins_a_working_child", None),
        ("sleeps", "sleep"),
        ("reads_its_input", "input"),
        ("serves", "events"),
    ],
)
def test_a_healthy_python_program(case, waits_for):
    profile = looked_at([sys.executable, SCRIPT, case])
    [process] = profile.processes
    assert (profile.findings, process.waits_for, process.quiet_ns > 0) == ((), waits_for, waits_for is not None)


def test_ranks_at_different_lines_make_one_tree(tmp_path):
    cases = ["reads_a_socket", "sleeps", "reads_a_socket"]
    profile = looked_at(["mpirun.mpich", "-n", "3", sys.executable, SCRIPT, *cases], 3)
    (tmp_path / "look.json").write_text(to_json(profile))
    profile = with_findings(read(tmp_path / "look.json"))
    assert [finding.ranks for finding in profile.findings] == [(0, 1, 2)]
    assert lines(profile) == [
        f"ranks 0, 2: in reads_a_socket ({at('socket')}), waiting for a socket",
        f"rank 1: in sleeps ({at('sleeps')}), asleep",
    ]
    assert stack_tree.lines(profile.processes) == [
        "Stacks of ranks 0-2:",
        f"  <module> ({at('main')})",
        f"  ├─ reads_a_socket ({at('socket')})  [ranks 0, 2]",
        "  │  waiting for a socket",
        f"  └─ sleeps ({at('sleeps')})  [rank 1]",
        "     asleep",
    ]


@pytest.mark.parametrize("other", ["works_in_naps", "reads_its_input"])
def test_a_rank_may_be_waiting_for_one_that_can_go_on(other):
    assert looked_at(["mpirun.mpich", "-n", "2", sys.executable, SCRIPT, "reads_a_socket", other], 2).findings == ()


def test_the_python_loops_that_only_wait():
    source = b"""
while not done.is_set(): time.sleep(0.1)
while True: sleep(1)
while True:
    if os.path.exists(path): break
while time.time() < end: pass
while count < 9: count += 1
while not done: step(); sleep(1)
while (line := queue.empty()): pass
for _ in range(9): sleep(1)
"""
    assert waiting_loops(source) == [(2, 2, False), (3, 3, True), (4, 5, False)]


def test_an_interpreter_that_cannot_be_read_gets_native_frames_and_a_note(build, tmp_path):
    """A C program under an interpreter's name is a double for a Python that pystack does not know."""
    shutil.copy(build("hang_anywhere.c", "-pthread"), tmp_path / "python3.99")
    profile = looked_at([tmp_path / "python3.99", "socket"])
    assert (kinds(profile), str(profile.processes[0].site)) == ({"stuck"}, marked("hang_anywhere.c", "socket"))
    assert "cannot be read, so its frames are native" in profile.notes[0]
