"""Processes under a seccomp filter, which some kernels kill at a return probe."""

import subprocess

import pytest

from ebpf_trace.kernel.features import link_kinds, seccomp_stops_returns
from tests.drivers.harm import CALLS, FEW, counted, pids, ready, untraced
from tests.harness import attached, trace

pytestmark = pytest.mark.kernel


@pytest.mark.slow
def test_a_filtered_process_beside_an_unfiltered_one(command_of, own_mpi):
    commands = [command_of(name, "mpich") for name in ("filtered", "ordinary")]
    expected = untraced(commands[0], own_mpi)
    for kind in link_kinds():
        with (
            ready(commands[0], own_mpi) as filtered,
            ready(commands[1], own_mpi) as other,
            attached("-p", pids([filtered, other]), "--exact", "--links", kind, *FEW) as tracing,
        ):
            for job in (filtered, other):
                job.act()
            assert filtered.finish() == other.finish() == expected
            run = tracing.wait()
        assert counted(run, pid=filtered.pid) == counted(run, pid=other.pid) == CALLS
        assert run.process(pid=other.pid)["timing"] == "return"
        at_exits = run.process(pid=filtered.pid)["timing"] == "exits"
        assert at_exits == ("under a seccomp filter" in run.notes) == seccomp_stops_returns()


def test_a_started_command_that_installs_a_filter(command_of, own_mpi):
    command = command_of("filtered", "mpich")
    run = trace(*command, env=own_mpi, stdin=subprocess.DEVNULL)
    assert (run.stdout, run.status) == untraced(command, own_mpi)
    assert counted(run, comm="ordinary") == CALLS
    assert (run.process(comm="ordinary")["timing"] == "exits") == seccomp_stops_returns()
