"""Runs `ebpf-trace stuck`: finds the workers, observes and judges them, and returns the result as a Profile."""

import os
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import islice
from typing import TypeVar

from ebpf_trace.analysis.findings import with_findings
from ebpf_trace.analysis.ranks import notes_on_ranks
from ebpf_trace.catalog.load import Catalog, built_in
from ebpf_trace.catalog.roles import PARALLEL, with_role
from ebpf_trace.errors import TraceError
from ebpf_trace.linux import procfs
from ebpf_trace.process.files import OpenFiles
from ebpf_trace.process.stacks.image import ProcessImage
from ebpf_trace.process.stacks.modules import Modules
from ebpf_trace.profile.model import Library, Process, Profile
from ebpf_trace.stuck.inspect import Seen, inspect
from ebpf_trace.stuck.libraries import mapped_apis
from ebpf_trace.stuck.workers import Worker, find_workers, lost_ranks
from ebpf_trace.targets.selection import Selection
from ebpf_trace.text import printable

T = TypeVar("T")


def survey(selection: Selection, wait_s: float) -> Profile:
    """Finds where each of the selected workers is, and whether it moves on within `wait_s`."""
    start_time = time.time()
    catalog = Catalog(tuple(library for library in built_in() if library.roles.intersection(PARALLEL)))
    with ExitStack() as resources:
        pids = selection.find()
        modules = Modules(catalog, OpenFiles())
        workers = find_workers(pids, modules, resources)
        if not workers:
            raise TraceError(
                f"Nothing in {selection.description} runs here, other than a launcher.",
                "Give the PID of the launcher or of a rank, on a node where ranks run.",
            )
        lost = lost_ranks(workers, set(pids))
        seen = inspect([worker.image for worker in workers if worker.image], modules, wait_s)
        processes = [_process(worker, seen, round(wait_s * 1e9)) for worker in workers]

        processes = _without_helpers(processes)

    if all(process.state == "unreadable" for process in processes):
        raise TraceError(
            f"The threads of {selection.description} cannot be read: ptrace and perf events are both refused.",
            "Run with sudo. A container needs CAP_SYS_PTRACE.",
        )
    profile = Profile(
        run_id=os.urandom(8).hex(),
        host=os.uname().nodename,
        target=selection.description,
        start_time=start_time,
        end_time=time.time(),
        job=_shared(process.job for process in processes),
        world_size=_shared(process.world_size for process in processes),
        processes=tuple(sorted(processes, key=lambda each: (each.rank is None, each.rank, each.pid))),
        notes=(*notes_on_ranks(processes), *_notes(seen.values(), lost)),
    )
    return with_findings(profile)


def _without_helpers(processes: Sequence[Process]) -> list[Process]:
    """Leaves out those that have no rank and are in no call, if there are ranks or if their parent speaks for them."""
    has_ranks, pids = any(each.rank is not None for each in processes), {each.pid for each in processes}

    def is_helper(pid: int) -> bool:
        return has_ranks or any(ancestor in pids for ancestor, _ in islice(procfs.lineage(pid), 1, None))

    return [
        each for each in processes if each.rank is not None or each.state != "outside" or not is_helper(each.pid or 0)
    ]


def _process(worker: Worker, seen: Mapping[ProcessImage, Seen], wait_ns: int) -> Process:
    process = replace(worker.process, observed_ns=wait_ns)
    if worker.image is None:
        return process
    found = seen[worker.image]
    return replace(
        process,
        state=found.state,
        site=found.site,
        in_flight=found.in_flight,
        quiet_ns=None if found.state == "unreadable" else wait_ns if found.quiet else 0,
        free_threads=found.free_threads,
        waits_for=found.waits_for if found.quiet else None,
        thread_stacks=found.thread_stacks,
        libraries=_libraries(worker.image),
    )


def _libraries(image: ProcessImage) -> tuple[Library, ...]:
    paths = {api.lib: module.file.path for module, api in mapped_apis(image, with_role(*PARALLEL))}
    return tuple(Library(lib, printable(path)) for lib, path in sorted(paths.items()))


def _notes(seen: Iterable[Seen], lost: int) -> Iterator[str]:
    if lost:
        ranks = "1 rank that was" if lost == 1 else f"{lost:,} ranks that were"
        yield f"{ranks} started on {os.uname().nodename} {'is' if lost == 1 else 'are'} dead."
    yield from sorted({note for each in seen for note in (*each.notes, each.unread_python) if note}, reverse=True)


def _shared(values: Iterable[T | None]) -> T | None:
    known = {value for value in values if value is not None}
    return known.pop() if len(known) == 1 else None
