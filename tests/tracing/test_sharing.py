"""One link for many processes, and links of their own again when a bystander comes."""

from pathlib import Path

import pytest

from tests.harness import attached, changed_bytes, until

pytestmark = pytest.mark.kernel


def scopes(tracing):
    """The PIDs that the tracer's uprobe links are limited to. 0 is every process."""
    found = set()
    for path in Path(f"/proc/{tracing.process.pid}/fdinfo").iterdir():
        try:
            facts = dict(line.partition(":\t")[::2] for line in path.read_text().splitlines())
        except FileNotFoundError:
            continue
        if "uprobe_cnt" in facts:
            found.add(int(facts["pid"]))
    return found


def is_patched(pid):
    return changed_bytes(pid, "libgomp.so.1") > 0


def test_a_process_that_is_not_selected_has_no_probe_in_its_code(start):
    with start("sleepers", 8) as job, start() as other, attached("-p", job.pid) as tracing:
        assert len(scopes(tracing)) == 9 and 0 not in scopes(tracing)
        assert is_patched(job.pid) and not is_patched(other.pid)
        tracing.stop()
        assert not is_patched(job.pid)


def test_regrouping_neither_drops_nor_doubles_a_call(start):
    with start("sleepers", 8) as job, attached("-p", job.pid, "--exact") as tracing:
        job.do("block")
        job.await_sleepers()
        until(lambda: scopes(tracing) == {0})
        with start() as bystander:
            until(lambda: 0 not in scopes(tracing) and not is_patched(bystander.pid))
        job.do("unblock")
        job.do("spin")
        for _ in range(2):
            until(lambda: scopes(tracing) == {0})
            with start() as bystander:
                until(lambda: 0 not in scopes(tracing))
                bystander.do("ask", 10)
        turns = job.do("calm")
        rows = tracing.stop().rows(pid=job.pid)
    assert (rows["omp_get_thread_num"]["calls"], rows["omp_get_thread_num"]["exact"]) == (turns, True)
    assert (rows["omp_set_lock"]["calls"], rows["omp_set_lock"]["untimed_calls"]) == (2, 0)
