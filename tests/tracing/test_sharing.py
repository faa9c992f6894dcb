"""One link for many processes, and links of their own again when a bystander comes."""

import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.harness import attached, changed_bytes, trace, until
from tests.tracing.scrapes import LISTEN, calls, scrape

pytestmark = pytest.mark.kernel
HOT = "omp_get_thread_num"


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


@pytest.mark.parametrize("kind", ["session", "multi"])
def test_on_a_shared_link_a_function_is_sampled_only_where_it_is_hot(start, kind):
    with ExitStack() as stack:
        hot, *calm = (stack.enter_context(start()) for _ in range(6))
        pids = ",".join(str(job.pid) for job in (hot, *calm))
        tracing = stack.enter_context(attached("-p", pids, "--links", kind, *LISTEN))
        assert scopes(tracing) == {0}
        hot.do("spin")
        asked = 0

        def keep_asking():
            nonlocal asked
            asked += 1
            return [job.do("ask", 1) for job in calm]

        until(lambda: keep_asking() and scopes(tracing) == {0, *(job.pid for job in calm)})
        # The hot job's count grows in sampling windows, through which the others go on calling.
        counts = set()
        until(lambda: keep_asking() and not counts.add(calls(scrape(tracing), HOT) - 5 * asked) and len(counts) > 3)
        hot.do("calm")
        until(lambda: keep_asking() and scopes(tracing) == {0})
        run = tracing.stop()
    rows = [run.rows(pid=job.pid)[HOT] for job in calm]
    assert [(row["calls"], row["exact"]) for row in rows] == [(asked, True)] * 5
    assert run.rows(pid=hot.pid)[HOT]["sampled"]


def test_a_hot_program_in_a_script_does_not_affect_the_next(program, own_libgomp):
    script = f"{program} 'ask 30000000'; " * 5 + f"{program} 'ask 60'"
    run = trace("sh", "-c", script, options=(), env=own_libgomp, stdin=subprocess.DEVNULL)
    *hot, quiet = (process["functions"] for process in sorted(run.processes, key=lambda each: each["start_time"]))
    assert [any(row["sampled"] for row in rows) for rows in hot] == [True] * 5
    assert [(row["calls"], row["exact"]) for row in quiet if row["name"] == HOT] == [(60, True)]
