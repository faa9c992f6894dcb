"""A count stays exact however the tracer's threads are scheduled. strace delays them, as a busy machine would."""

import json

import pytest

from ebpf_trace.linux import procfs
from tests.drivers.on_cue import barrier_counts
from tests.harness import OMP, delayed, ptracer_of, started, until

pytestmark = pytest.mark.kernel


@pytest.fixture
def output(tmp_path):
    return tmp_path / "profile.json"


def test_a_process_that_ends_while_its_regions_body_is_being_probed(build, output):
    """The region lasts 0.1 s, so the process is gone when the kernel is asked for the link."""
    program = build("obedient.c", "-fopenmp", "-static-pie")
    with started("sh", "-c", 'echo $$; exec "$0" ""', program, options=(*OMP, "-o", output)) as command:
        tracer = ptracer_of(pid := int(command.stdout.readline()))
        assert command.stdout.readline() == "0\n"
        with delayed(procfs.threads(tracer), "bpf", "500ms"):
            print("region", file=command.stdin, flush=True)
            command.stdin.close()
            until(lambda: not procfs.stat(pid))
        command.wait()
    assert barrier_counts(json.loads(output.read_text())) == [(2, True)]


def barriers_with_a_slow_holder(output, *program, env=None):
    line = ("sh", "-c", 'echo $$; read _; exec "$0" "$@"', *program)
    with started(*line, options=(*OMP, "-o", output), env=env) as command:
        tracer = ptracer_of(int(command.stdout.readline()))
        with delayed(procfs.threads(tracer), "waitid", "250ms"):
            command.communicate("\n")
    return barrier_counts(json.loads(output.read_text()))


def test_a_static_program_that_waits_long_for_its_first_hold(build, output):
    program = build("omp_at_once.c", "-fopenmp", "-static")
    assert barriers_with_a_slow_holder(output, build("spawns.c"), "vfork", 1, program) == [(6, True)]


def test_a_forked_child_that_waits_long_for_its_first_hold(dlopen_then_call, env, output):
    assert barriers_with_a_slow_holder(output, dlopen_then_call, "fork", env=env) == [(50, True), (100, True)]
