"""Processes that start later, on a library whose probes are shared by more processes than SHARE_ABOVE."""

import signal
from contextlib import ExitStack, contextmanager

import pytest

from ebpf_trace.tracing.attach.link_group import SHARE_ABOVE
from tests.drivers.harm import CALLS, FEW, LINKS, SONAMES, counted, pids, ready, untraced
from tests.harness import attached, changed_bytes, until

pytestmark = [pytest.mark.kernel, pytest.mark.slow_variants]

LIBRARY = SONAMES["openmpi"]


@contextmanager
def bystander_of_a_crowd(command_of, env, *options):
    """A throwing program that has the shared probes in it, as it started while the tracer was stopped."""
    with ExitStack() as stack:
        crowd = [stack.enter_context(ready(command_of("ordinary", "openmpi"), env)) for _ in range(SHARE_ABOVE + 1)]
        tracing = stack.enter_context(attached("-p", pids(crowd), "--lib", "mpi", "--exact", *options))
        tracing.process.send_signal(signal.SIGSTOP)
        stack.callback(tracing.process.send_signal, signal.SIGCONT)
        bystander = stack.enter_context(ready(command_of("throws", "openmpi"), env))
        assert changed_bytes(bystander.pid, LIBRARY)
        yield bystander, crowd, tracing


@pytest.mark.parametrize("links", LINKS)
def test_it_is_freed_of_probes_and_the_job_keeps_its_own(command_of, own_mpi, links):
    options = ("--links", links, *FEW)
    with bystander_of_a_crowd(command_of, own_mpi, *options) as (bystander, crowd, tracing):
        tracing.process.send_signal(signal.SIGCONT)
        until(lambda: not changed_bytes(bystander.pid, LIBRARY))
        assert bystander.finish() == untraced(command_of("throws", "openmpi"), own_mpi)
        until(lambda: all(changed_bytes(job.pid, LIBRARY) for job in crowd))
        run = tracing.stop()
    assert bystander.pid not in [process["pid"] for process in run.processes]
    assert "Calls were missed while the probes were moved" in run.notes


@pytest.mark.parametrize(("links", "returns"), [("session", "auto"), ("multi", "never"), ("perf", "never")])
def test_it_may_throw_even_before_the_tracer_has_seen_it(command_of, own_mpi, links, returns):
    options = ("--links", links, "--return-probes", returns, *FEW)
    with bystander_of_a_crowd(command_of, own_mpi, *options) as (bystander, crowd, tracing):
        assert bystander.finish() == untraced(command_of("throws", "openmpi"), own_mpi)
        for job in crowd:
            job.act()
        tracing.process.send_signal(signal.SIGCONT)
        run = tracing.stop()
    assert [counted(run, pid=job.pid) for job in crowd] == [CALLS] * len(crowd)
    assert len(run.processes) == len(crowd)
