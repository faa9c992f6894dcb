"""Where a waiting or quiet rank is, as the value of one label. The exporter writes it, and `top` reads it.

It is the part of the rank's profile entry that a hang is judged on, as JSON. It holds no times, so it stays the same
for as long as the rank stays where it is.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import msgspec

from ebpf_trace.profile import codec
from ebpf_trace.profile.model import CommunicatorTime, InFlight, Location, Process, ThreadStack

MOST_CHARACTERS = 2000

_MOST_THREADS = 4
_MOST_REQUESTS = 8
_MOST_OTHERS = 3
_KEPT_IF_FALSE = frozenset({"pending"})


def to_label(process: Process, waits: Sequence[InFlight]) -> str:
    """Empty if not even the least part fits."""
    for requests, with_counts in ((_MOST_REQUESTS, True), (_MOST_REQUESTS, False), (1, False), (0, False)):
        counts = (each for each in process.communicators if with_counts and each.begun is not None)
        part = {
            "in_flight": [_timeless(call, process, requests) for call in waits[:_MOST_THREADS]],
            "site": _without_paths(process.site),
            "quiet_state": process.quiet_state,
            "waits_for": process.waits_for,
            "thread_stacks": [_innermost(each) for each in process.thread_stacks[1 : 1 + _MOST_OTHERS] if requests],
            "free_threads": process.free_threads + len(waits[_MOST_THREADS:]) or None,
            "lost_ranks": process.lost_ranks or None,
            "communicators": [CommunicatorTime(each.communicator, 0, 0, begun=each.begun) for each in counts],
        }
        text = codec.encode(_pruned(msgspec.to_builtins(part)))
        if len(text) <= MOST_CHARACTERS:
            return text
    return ""


def from_label(text: str) -> Process | None:
    """The main thread's call has no `thread`, and every age is 0. None if the label is not one of ours."""
    try:
        part = msgspec.json.decode(text, type=dict[str, Any])
        return codec.decode(Process, msgspec.json.encode(part | {"pid": None, "comm": "?"}))
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return None


def _timeless(call: InFlight, process: Process, most_requests: int) -> InFlight:
    return replace(
        call,
        age_ns=0,
        thread=None if call.thread == process.pid else call.thread,
        site=_without_paths(call.site),
        requests=call.requests[:most_requests],
        unknown_requests=call.unknown_requests + len(call.requests[most_requests:]),
    )


def _innermost(stack: ThreadStack) -> ThreadStack:
    return ThreadStack(stack.role, tuple(filter(None, map(_without_paths, stack.frames[-1:]))), (), stack.waits_for)


def _without_paths(site: Location | None) -> Location | None:
    """Anybody may read the metrics, so they hold only what a finding shows."""
    if site and site.file and site.line:
        return Location(file=site.file.rpartition("/")[2], line=site.line)
    return site and Location(site.module and site.module.rpartition("/")[2], site.offset, site.function)


def _pruned(value: Any) -> Any:
    if isinstance(value, dict):
        return {
            key: _pruned(item)
            for key, item in value.items()
            if item not in (None, [], ()) and (item is not False or key in _KEPT_IF_FALSE)
        }
    return list(map(_pruned, value)) if isinstance(value, list | tuple) else value
