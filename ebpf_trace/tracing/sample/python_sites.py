"""Gives a Python process's calls in flight the user's line, in place of an address in a binding such as mpi4py."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from ebpf_trace.profile.model import InFlight, Location, PythonCaller

_YOUNG_NS = 1_000_000_000
_FEWEST_LOOKS = 2


def with_python_site(
    call: InFlight, now_ns: int, latest: Mapping[int, tuple[int, Location | None]], callers: Sequence[PythonCaller]
) -> InFlight:
    """`latest` has, by thread, when its last Python look began and the line that it found.

    A look since the call began gives its line for certain. A call that is too young to have had one gets the only
    line that its function has been seen to be called from, marked as a guess. An older call may be a hang elsewhere.
    """
    if call.site and not call.site.binding:
        return call
    began_ns, site = latest.get(call.thread or 0, (0, None))
    if site and call.age_ns is not None and began_ns >= now_ns - call.age_ns:
        return replace(call, site=site)
    theirs = [each for each in callers if (each.lib, each.name) == (call.lib, call.name)]
    if len(theirs) == 1 and theirs[0].looks >= _FEWEST_LOOKS and (call.age_ns or 0) < _YOUNG_NS and not call.looked:
        return replace(call, site=replace(theirs[0].site, sampled=True))
    return replace(call, site=None)
