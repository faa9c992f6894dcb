"""Hung jobs of PyTorch and mpi4py are reported with the user's own lines."""

import pytest

from tests.answers.test_hangs import once_stuck, watched
from tests.cluster.nodes import node, serving
from tests.drivers.ranks import launched
from tests.drivers.torchrun import TORCH_ENV, python, torchrun
from tests.harness import mpirun, printed, running, until
from tests.paths import PROGRAMS, marked
from tests.prometheus_server import get

pytestmark = [pytest.mark.kernel, pytest.mark.slow]


def at(mark):
    return marked("torch/hangs.py", mark).removeprefix("torch/")


def test_a_slow_loader_then_a_hung_one_then_a_skipped_barrier(tmp_path):
    def stuck_after(word, job):
        while (line := job.stdout.readline()) != f"{word}\n":
            assert line
        return lambda: printed("stuck", "-p", job.pid)

    def once_it_says(words, stuck):
        return until(lambda: words in (answer := stuck()) and answer)

    with running(*torchrun(PROGRAMS / "torch/hangs.py", tmp_path), env=TORCH_ENV) as job:
        answer = once_it_says("Long wait", stuck_after("slow", job))
        assert f"rank 0: finalize_backward ({at('backward')}). Meanwhile rank 1 makes progress." in answer

        (tmp_path / "hang").touch()
        answer = once_it_says("Stuck: 2 of 2 ranks", stuck_after("hung", job))
        assert f"({at('loader')}), waiting for a pipe, with a child process in __getitem__ ({at('worker')})" in answer

        with watched(job) as (tracing, metric):
            (tmp_path / "skip").touch()
            answer = once_it_says("Mismatch", stuck_after("skipped", job))
            until(lambda: metric("stuck_seconds"))
            found = tracing.stop().findings
    for text in (answer, found["mismatch"]["text"]):
        assert f"rank 0 is in barrier ({at('barrier')})" in text
        assert f"rank 1 is in all_reduce ({at('backward')})" in text


def test_a_deadlock_in_mpi4py():
    words = f"rank 1 waits for rank 0 in MPI_Recv ({marked('deadlocked.py', 'receive')})"
    with node() as there, launched([*there, *mpirun("openmpi", python(), PROGRAMS / "deadlocked.py")]) as job:
        with serving(there) as served:
            until(lambda: served.total("stuck_seconds"))
            until(lambda: "deadlocked.py" in get(served.url))
        assert words in printed("stuck", "-p", job.pid)
        assert words in once_stuck(job).findings["deadlock"]["text"]
