"""Gives a framework's threads the Python frames of the thread that waits for their work.

On a GPU, `loss.backward()` hands the backward pass to a thread for each device, and waits. Those threads launch the
kernels and start the collectives, with no Python frame of their own, or only a hook's.
"""

from collections.abc import Iterable, Mapping

from ebpf_trace.linux import procfs
from ebpf_trace.process.python.merge import PythonThread

_DELEGATES = {("_engine_run_backward", "torch/autograd/graph.py"): b"pt_autograd_"}
"""By the function and module that waits, how the names of the threads that do its work begin."""


def on_behalf(threads: Mapping[int, PythonThread], pid: int, all_threads: Iterable[int]) -> dict[int, PythonThread]:
    """The stacks of those threads. If several threads wait, it is not known whose work is being done."""
    waiting = [each for each in threads.values() if each.frames[-1][:2] in _DELEGATES]
    if len(waiting) != 1:
        return {}
    callers = waiting[0].frames
    name = _DELEGATES[callers[-1][:2]]
    named = (id for id in all_threads if (stat := procfs.stat(pid, id)) and stat.comm.startswith(name))
    theirs = {id: threads.get(id, PythonThread(())) for id in named if threads.get(id) is not waiting[0]}
    return {id: each._replace(frames=(*callers, *each.frames), entries=()) for id, each in theirs.items()}
