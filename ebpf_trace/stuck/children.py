"""The child processes that a process may be waiting for, such as a data loader's workers."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from typing import NamedTuple

from ebpf_trace.errors import TraceError
from ebpf_trace.linux import procfs
from ebpf_trace.process import activity
from ebpf_trace.process.handle import ProcessHandle
from ebpf_trace.process.stacks.image import ProcessImage
from ebpf_trace.process.stacks.modules import Modules
from ebpf_trace.stuck.workers import locked


class Children(NamedTuple):
    """All of a process's descendants."""

    images: Sequence[ProcessImage]
    all_read: bool
    """If not, one that could not be read may be at work."""


def children_of(images: Sequence[ProcessImage], modules: Modules, resources: ExitStack) -> dict[ProcessImage, Children]:
    """Has an entry for each of the images, and then for each descendant. `resources` closes the new images."""
    known = {image.handle.pid: image for image in images}
    below = {pid: _live_descendants(pid) for pid in known}
    new = {pid: known[parent] for parent, pids in below.items() for pid in pids if pid not in known}
    for pid in new.keys() - locked(list(new)) - {os.getpid()}:
        try:
            image = resources.enter_context(ProcessImage(resources.enter_context(ProcessHandle(pid)), modules))
        except (TraceError, OSError):
            continue
        image.asleep = None if new[pid].asleep is None else {}
        known[pid], below[pid] = image, _live_descendants(pid)
    return {
        known[parent]: Children(
            [known[pid] for pid in pids if pid in known],
            len(pids) < activity.MOST_DESCENDANTS and all(pid in known for pid in pids),
        )
        for parent, pids in below.items()
    }


def _live_descendants(pid: int) -> list[int]:
    return [each for each in activity.descendants(procfs.threads(pid)) if procfs.live_thread(each)]
