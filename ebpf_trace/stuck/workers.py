"""Finds the workers among the selected processes.

A worker maps a parallel library, or has a rank. If none does, every process is one, but for shells and wrappers.
"""

import os
import threading
import time
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import ExitStack, suppress
from typing import NamedTuple

from ebpf_trace.abi.world import read_world
from ebpf_trace.errors import TraceError
from ebpf_trace.linux import procfs
from ebpf_trace.process import activity
from ebpf_trace.process.handle import Gone, ProcessHandle, Unreadable
from ebpf_trace.process.identity import claimed_rank, describe, with_rank, with_world
from ebpf_trace.process.launchers import launchers_running
from ebpf_trace.process.python.interpreter import is_interpreter
from ebpf_trace.process.ranks import started_here
from ebpf_trace.process.stacks.image import ProcessImage
from ebpf_trace.process.stacks.modules import Modules
from ebpf_trace.profile.model import Process
from ebpf_trace.profile.waits import WaitsFor
from ebpf_trace.stuck.mpi_library import mpi_libraries
from ebpf_trace.stuck.system_calls import wait_of
from ebpf_trace.text import decode

_LOCKED_S = 0.3


class Worker(NamedTuple):
    process: Process
    image: ProcessImage | None = None
    """None if we cannot look at the process. `process.state` then says why."""


def find_workers(pids: Sequence[int], modules: Modules, resources: ExitStack) -> list[Worker]:
    """Returns the workers, and the processes that may be workers but cannot be read. `resources` closes them."""
    held = locked(pids)
    images: dict[int, ProcessImage] = {}
    states = dict.fromkeys(held, "uninterruptible")
    refusal: TraceError | None = None
    for pid in pids:
        if pid in held:
            continue
        try:
            handle = resources.enter_context(ProcessHandle(pid))
            images[pid] = resources.enter_context(ProcessImage(handle, modules))
        except (Gone, FileNotFoundError, ProcessLookupError):
            states[pid] = "dead"
        except (Unreadable, PermissionError):
            states[pid] = "unreadable"
            refusal = Unreadable(f"PID {pid} may not be inspected by this user.", "Run as its owner, or with sudo.")

    library_names = modules.catalog.names
    with_library = {pid for pid, image in images.items() if _maps_library(image, library_names)}
    workers = _described([images[pid] for pid in images if pid in with_library], with_library)
    workers = list(map(_with_mpi_rank, workers))
    # A rank may hang in its wrapper script, or before it has loaded MPI.
    taken = {(worker.process.launch, worker.process.rank) for worker in workers}
    ranked = (worker.process.pid for worker in workers if worker.process.rank is not None)
    wrappers = {ancestor for pid in ranked if pid for ancestor, _ in procfs.lineage(pid)}
    for worker in _described([images[pid] for pid in sorted(images.keys() - with_library - wrappers)], images):
        if worker.process.rank is not None and (worker.process.launch, worker.process.rank) not in taken:
            workers.append(worker)
    if any(worker.process.rank is not None for worker in workers):  # torchrun maps the library that its ranks use.
        launchers = {pid for each in workers if each.process.rank is not None for pid in _ancestors(each)}
        workers = [each for each in workers if each.process.rank is not None or each.process.pid not in launchers]
    workers = workers or _described([image for image in images.values() if not _is_wrapper(image, images)], images)
    if refusal and not workers:
        raise refusal

    names = {worker.process.comm for worker in workers}
    for pid, state in states.items():
        # Only one with a worker's name counts. The others may be a shell's zombies, or Slurm's own processes.
        if (stat := procfs.stat(pid)) and (decode(stat.comm) in names or pid in held):
            workers.append(Worker(Process(pid, decode(stat.comm), host=os.uname().nodename, state=state)))
    return workers


def _ancestors(worker: Worker) -> list[int]:
    return [pid for pid, _ in procfs.lineage(worker.process.pid or 0)][1:]


def _is_wrapper(image: ProcessImage, selected: Collection[int]) -> bool:
    """Whether it has only started other programs among those selected, as a shell, `timeout` or a launcher does."""
    pid = image.handle.pid
    with suppress(OSError, Gone, Unreadable):
        if launchers_running(image.handle.comm(), image.handle.cmdline()):
            return True
        programs = {os.readlink(f"/proc/{child}/exe") for child in activity.children(pid) if child in selected}
        own, wait = os.readlink(f"/proc/{pid}/exe"), wait_of(image, pid)
        if programs and own not in programs and not is_interpreter(own.rpartition("/")[2]):
            return wait is not None and wait.kind in (WaitsFor.CHILD, WaitsFor.SLEEP)
    return False


def lost_ranks(workers: Sequence[Worker], pids: Collection[int]) -> int:
    """Counts the ranks that a selected launcher started on this node, and that no longer exist."""
    launches: Counter[tuple[int, int]] = Counter()
    for process, image in workers:
        if image and process.rank is not None:
            with suppress(Gone, Unreadable):
                if (started := started_here(image.handle)) and started.launcher_pid in pids:
                    launches[started] += 1
    hidden = sum(worker.process.state in ("uninterruptible", "unreadable") for worker in workers)
    return max(0, sum(size - seen for (_, size), seen in launches.items()) - hidden)


def _maps_library(image: ProcessImage, library_names: Sequence[str]) -> bool:
    """Whether it maps a library of the catalog. Files named after one come first, which saves parsing the others."""
    modules = [module for module, _ in image.loaded]
    modules.sort(key=lambda module: not any(name in module.file.name for name in library_names))
    return any(module.apis for module in modules)


def _described(images: Sequence[ProcessImage], worker_pids: Collection[int]) -> list[Worker]:
    workers = []
    for image in images:
        with suppress(Gone, Unreadable):
            workers.append(Worker(with_rank(describe(image.handle), image.handle, worker_pids.__contains__), image))
    return workers


def _with_mpi_rank(worker: Worker) -> Worker:
    """Asks its MPI library for its rank."""
    process, image = worker
    for library in mpi_libraries(image) if image else ():
        with suppress(Gone):
            if world := read_world(library.image.handle, library.layout, library.bias):
                return Worker(with_world(process, world, claimed_rank(process, library.image.handle)), image)
    return worker


def locked(pids: Sequence[int]) -> set[int]:
    """The processes whose memory map is locked by a thread in uninterruptible I/O. Reading one would hang us too."""

    def try_reading(pid: int) -> None:
        with suppress(OSError):
            procfs.read(f"/proc/{pid}/cmdline")
            procfs.read(f"/proc/{pid}/maps")

    attempts = {}
    for pid in pids:
        if any((stat := procfs.stat(pid, thread)) and stat.state == "D" for thread in procfs.threads(pid)):
            attempts[pid] = threading.Thread(target=try_reading, args=[pid], daemon=True)
            attempts[pid].start()
    deadline = time.monotonic() + _LOCKED_S
    for attempt in attempts.values():
        attempt.join(max(0, deadline - time.monotonic()))
    return {pid for pid, attempt in attempts.items() if attempt.is_alive()}
