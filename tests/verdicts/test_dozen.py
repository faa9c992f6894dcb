"""A dozen of the jobs of `make verdicts`, traced for real. Their faults are strong, so a busy machine hides none."""

import pytest

from benchmarks.verdicts.jobs import job_of
from benchmarks.verdicts.kept import judge_again, kept_truths, run_and_keep
from benchmarks.verdicts.running import Programs

DOZEN = {
    215: "straggler/always, mpich, collectives (allreduce), 4 ranks, started, compute",
    328: "straggler/always, openmpi, collectives (allreduce), 6 ranks, visited, throttled",
    202: "straggler/onset, shmem, halo (wait), 3 ranks, started, sleep",
    1357: "straggler/onset, mpich, halo (sendrecv), 2 ranks, started, preempted",
    369: "straggler/periodic, mpich, polling (ibarrier, napping), 3 ranks, started, io",
    339: "imbalance/turns, openmpi, grid (allreduce), 6 ranks, attached, kernel",
    311: "openmp/threads, libgomp, barriers, 2 threads, attached, uneven",
    31: "hang/crossed, openmpi, grid (allreduce), 6 ranks, visited",
    63: "hang/hot, mpich, collectives (alltoall), 4 ranks, started",
    77: "hang/skipped, mpich, halo (waitall), 3 ranks, afterwards",
    67: "healthy/master, openmpi, farm (wildcard), 5 ranks, visited",
    94: "healthy/listener, mpich, pipeline (ssend), 2 ranks, visited",
}


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    return Programs(tmp_path_factory.mktemp("verdicts"))


def test_the_seeds_still_give_these_jobs():
    """A change to the generator can change every seed's job. `make verdicts ARGS=--list` helps to choose anew."""
    assert {seed: str(job_of(seed))[: len(words)] for seed, words in DOZEN.items()} == DOZEN


@pytest.mark.kernel
@pytest.mark.alone
@pytest.mark.slow_variants
@pytest.mark.parametrize("seed", DOZEN)
def test_the_verdict_is_right(programs, tmp_path, seed):
    result = run_and_keep(job_of(seed), programs, tmp_path)
    assert result.counts and result.right and not result.wrong, str(result)

    [(job, clock)] = kept_truths(tmp_path)
    assert judge_again(job, clock, tmp_path) == result
