"""Programs that a return probe would harm give the same output and status as untraced, and are still counted."""

import re
import subprocess
from contextlib import ExitStack

import pytest

from tests.drivers.harm import CALLS, FEW, LINKS, counted, pids, ready, untraced
from tests.harness import attached, trace

pytestmark = [pytest.mark.kernel, pytest.mark.slow_variants]

REASONS = {
    "throws": "may throw an exception from an MPI error handler",
    "switches": "switches stacks (ucontext)",
    "argobots": "switches stacks (Argobots)",
    "gopher": "is written in Go",
    "cancels": "cancels threads",
}
SAFE = ("ordinary", "jumps")


def together(names, command_of, mpi, env, *options):
    """One tracer on all of them at once. Returns its run, their PIDs, and the names of those that it harmed."""
    expected = {name: untraced(command_of(name, mpi), env) for name in names}
    with ExitStack() as stack:
        jobs = {name: stack.enter_context(ready(command_of(name, mpi), env)) for name in names}
        with attached("-p", pids(jobs.values()), "--lib", "mpi", *FEW, *options) as tracing:
            for job in jobs.values():
                job.act()
            harmed = {name for name, job in jobs.items() if job.finish() != expected[name]}
            return tracing.wait(), {name: job.pid for name, job in jobs.items()}, harmed


@pytest.mark.slow
@pytest.mark.parametrize(("mpi", "links"), [*(("openmpi", links) for links in LINKS), ("mpich", "session")])
def test_beside_processes_with_return_probes(command_of, own_mpi, mpi, links):
    run, pid_of, harmed = together([*SAFE, *REASONS], command_of, mpi, own_mpi, "--links", links)
    assert not harmed
    assert {name: counted(run, pid=pid) for name, pid in pid_of.items()} == dict.fromkeys(pid_of, CALLS)
    for name, pid in pid_of.items():
        assert run.process(pid=pid)["timing"] == ("exits" if name in REASONS else "return")
        barrier = run.rows(pid=pid)["MPI_Barrier"]
        assert barrier["total_ns"] > 0 and not barrier.get("untimed_calls")
    for name, reason in REASONS.items():
        assert re.search(rf"^{name} is timed at its functions' exits.* {re.escape(reason)}", run.notes, re.MULTILINE)


@pytest.mark.slow
def test_return_probes_would_have_harmed_them(command_of, own_mpi):
    options = ("--return-probes", "always", "--links", "multi")
    _, _, harmed = together([*SAFE, *REASONS], command_of, "openmpi", own_mpi, *options)
    # Go calls C on a system stack that never moves, so it is spared only as a precaution.
    assert harmed == REASONS.keys() - {"gopher"}


@pytest.mark.parametrize(("name", "mpi"), [*((name, "openmpi") for name in [*REASONS, "jumps"]), ("throws", "mpich")])
def test_as_a_started_command(command_of, own_mpi, name, mpi):
    command = command_of(name, mpi)
    run = trace(*command, options=(), env=own_mpi, stdin=subprocess.DEVNULL)
    assert (run.stdout, run.status) == untraced(command, own_mpi)
    assert counted(run, comm=name) == CALLS
    assert REASONS.get(name, "MPI_Barrier") in " ".join(run.stderr.split())


@pytest.mark.parametrize("links", LINKS)
def test_a_child_that_inherits_probes_and_then_loads_throwing_code(command_of, own_mpi, links):
    command = command_of("loads_later", "openmpi")
    run = trace(*command, options=("--links", links, *FEW), env=own_mpi, stdin=subprocess.DEVNULL)
    assert (run.stdout, run.status) == untraced(command, own_mpi)
    assert counted(run, timing="exits") == CALLS
