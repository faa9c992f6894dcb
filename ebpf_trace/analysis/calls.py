"""A call in flight, in words: its communicator, its peer and tag, and the requests that it waits for."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

from ebpf_trace.analysis import words
from ebpf_trace.profile.communicators import Communicator, ranks_in, size_of
from ebpf_trace.profile.model import InFlight, Request

_WORLD = "MPI_COMM_WORLD"
_WORLDS = (_WORLD, "default_pg")
_PREDEFINED = (*_WORLDS, "MPI_COMM_SELF", "MPI_COMM_PARENT")
_REQUESTS_IN_A_SENTENCE = 3
_RUNS_IN_A_NAME = 4


def describe(call: InFlight) -> str:
    """Such as 'MPI_Recv from rank 0, tag 7 on "row" (halo.c:17)'."""
    text = attached(f"polling {call.name}" if call.polling else call.name, arguments(call))
    return f"{text} ({call.site})" if call.site else text


def arguments(call: InFlight) -> str:
    """What `describe` says between the call's name and its site."""
    if call.requests:
        first = call.requests[:_REQUESTS_IN_A_SENTENCE]
        shown = [attached(each.name, _envelope(each)) for each in first]
        if len(first) > 1 and len(places := {on(each.communicator) for each in first}) == 1 and (place := places.pop()):
            shown = [each.removesuffix(place) for each in shown]
            shown[-1] += f", {'both' if len(first) == 2 else 'all'}{place}"
        if more := len(call.requests) - len(shown) + call.unknown_requests:
            shown.append(f"{more:,} more")
        return "for " + " and ".join(shown)
    if call.root is not None:
        return f"with root {call.root}{on(call.communicator)}"
    return _envelope(call)


def attached(name: str, phrase: str) -> str:
    """A function's name followed by a phrase from `arguments`."""
    return f"{name}, {phrase}" if phrase.startswith("tag ") else f"{name} {phrase}".rstrip()


def _envelope(call: InFlight | Request) -> str:
    parts = []
    if call.peer is not None:
        parts.append(f"{direction(call)} rank {call.peer}")
    elif call.wildcard:
        parts.append("from any rank")
    if (tag := tag_of(call)) is not None:
        parts.append(f"tag {tag}")
    return (", ".join(parts) + on(call.communicator)).lstrip()


def tag_of(call: InFlight | Request) -> int | None:
    """None if any tag will do, or it is not known."""
    return call.tag if call.tag is not None and call.tag >= 0 else None


def direction(call: InFlight | Request) -> str:
    name = call.name.lower()
    sends, receives = "send" in name or "put" in name, "recv" in name or "probe" in name or "get" in name
    return "with" if sends == receives else "to" if sends else "from"


def on(communicator: Communicator | None) -> str:
    """Such as ' on "row"'. Empty for the world, which goes without saying."""
    if communicator is None or communicator.name in _WORLDS:
        return ""
    return f" on {communicator_name(communicator)}"


@lru_cache(maxsize=1024)
def communicator_name(communicator: Communicator) -> str:
    """Its name in quotes, or else its members."""
    if name := communicator.name:
        return name if name in _PREDEFINED else f'"{name}"'
    if communicator.members:
        return f"the communicator of {members(communicator)}"
    return "a communicator" + (f" of {communicator.size:,}" if communicator.size else "")


def members(communicator: Communicator) -> str:
    """Such as "ranks 0-3" or "ranks 1, 3, ..., 63"."""
    shown = []
    for run in map(ranks_in, communicator.members[:_RUNS_IN_A_NAME]):
        if run.step == 1:
            shown.append(words.stretches([run]))
        else:
            shown += map(str, run if len(run) <= 4 else (run[0], run[1], "...", run[-1]))
    size, rest = size_of(communicator.members), size_of(communicator.members[_RUNS_IN_A_NAME:])
    return f"rank{'s' * (size > 1)} {', '.join(shown)}" + (f" and {rest:,} more" if rest else "")


def shared(calls: Sequence[InFlight]) -> InFlight:
    """The oldest of several calls of one function, with only the arguments that all of them have."""
    oldest = max(calls, key=lambda call: call.age_ns or 0)
    differing: dict[str, Any] = {
        field: None for field in ("peer", "tag", "root") if len({getattr(call, field) for call in calls}) > 1
    }
    if len({on(call.communicator) for call in calls}) > 1:
        differing["communicator"] = None
    if any(call.requests for call in calls) and len(set(map(arguments, calls))) > 1:
        differing |= {"requests": (), "unknown_requests": 0}
    wildcard, sampled = all(call.wildcard for call in calls), any(call.sampled for call in calls)
    return replace(oldest, wildcard=wildcard, sampled=sampled, **differing)
