"""The tracer's look at processes that have gone quiet. It runs in a child, which `tracing/quiet/look_child.py` starts.

No thread is paused: the tracer has read the registers of those that sleep.
"""

import json
import resource
import signal
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import cache
from typing import Any

from ebpf_trace.binaries import unprivileged
from ebpf_trace.catalog.load import Catalog, built_in
from ebpf_trace.catalog.roles import PARALLEL
from ebpf_trace.errors import TraceError
from ebpf_trace.linux import procfs
from ebpf_trace.process import activity
from ebpf_trace.process.files import OpenFiles
from ebpf_trace.process.handle import ProcessHandle
from ebpf_trace.process.ranks import started_here
from ebpf_trace.process.stacks.image import ProcessImage
from ebpf_trace.process.stacks.modules import Modules
from ebpf_trace.profile import codec
from ebpf_trace.profile.model import Process
from ebpf_trace.stuck.inspect import inspect
from ebpf_trace.stuck.workers import locked

_MEMORY_BYTES = 2 << 30


def main() -> None:
    order = json.load(sys.stdin)
    signal.alarm(order["limit_s"])  # In case the tracer is killed.
    hard = resource.getrlimit(resource.RLIMIT_DATA)[1]
    resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES if hard < 0 else min(_MEMORY_BYTES, hard), hard))
    unprivileged.require()
    for answer in _answers(order["processes"], order["watch_s"]):
        print(codec.encode(answer), flush=True)


def _answers(processes: Sequence[Any], watch_s: float) -> Iterator[Mapping[str, object]]:
    catalog = Catalog(tuple(library for library in built_in() if library.roles.intersection(PARALLEL)))
    modules, images = Modules(catalog, OpenFiles()), []
    unreadable = locked([pid for pid, _, _ in processes])
    for pid in unreadable:
        now_ns = time.monotonic_ns()
        yield _answer(Process(pid, "", state="uninterruptible", quiet_ns=1), 0, now_ns, now_ns)
    with ExitStack() as resources:
        for pid, start_ticks, asleep in processes:
            with suppress(TraceError, OSError):
                handle = resources.enter_context(ProcessHandle(pid))
                if handle.start_ticks == start_ticks and pid not in unreadable:
                    images.append(resources.enter_context(ProcessImage(handle, modules)))
                    images[-1].asleep = dict(asleep)
        for image, seen in inspect(images, modules, watch_s).items():
            calls = tuple(call for call in seen.in_flight if call.age_ns is not None)
            found = Process(
                image.handle.pid,
                "",
                state=seen.state,
                site=seen.site,
                in_flight=calls,
                quiet_ns=None if seen.state == "unreadable" else round(watch_s * 1e9) * seen.quiet,
                free_threads=seen.free_threads,
                waits_for=seen.waits_for,
                thread_stacks=seen.thread_stacks,
                lost_ranks=_lost_ranks(image.handle) if seen.quiet else 0,
            )
            yield _answer(found, seen.mark, *seen.watched_ns, seen.idle_threads) | {"note": seen.unread_python}


def _answer(found: Process, mark: int, began_ns: int, ended_ns: int, idle: Sequence[int] = ()) -> dict[str, object]:
    return {"found": codec.as_dict(found), "mark": mark, "began_ns": began_ns, "ended_ns": ended_ns, "idle": idle}


def _lost_ranks(rank: ProcessHandle) -> int:
    with suppress(TraceError, OSError):
        if started := started_here(rank):
            return max(started.ranks - _live_children(started.launcher_pid), 0)
    return 0


@cache
def _live_children(pid: int) -> int:
    children = (child for thread in procfs.threads(pid) for child in activity.children(thread))
    return sum(bool(procfs.live_thread(child)) for child in children)
