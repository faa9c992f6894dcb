"""Where a function is entered in the processes of one timing, and whether it is timed at its exits.

A process that keeps its return addresses must not trap on an instruction where another's are replaced.
"""

from ebpf_trace.binaries.probe_points import ProbePoint
from ebpf_trace.kernel.records import C
from ebpf_trace.tracing.files import File, Function
from ebpf_trace.tracing.timing import concerns


def place_for(file: File, function: Function, timing: int, forced: bool) -> tuple[ProbePoint | None, bool]:
    """`forced` is --return-probes always."""
    api, symbol = function.api, function.symbol
    choices = file.sites(function)
    if not choices or not choices.countable:
        return None, False
    if not api.returns:
        return choices.fast, bool(timing & concerns(api))
    if api.own and file.chooser.is_leaf(symbol.address, symbol.size):
        timing &= C.PROCESS_AT_EXITS  # Nothing can unwind through it.
    elif not forced:
        # These keep their return addresses in every process, which leaves the best site free for that.
        if (api.own or api.category == "marker") and not choices.spare:
            return choices.fast, True
        if api.own and file.asks_the_loader and file.chooser.exits(symbol.address, symbol.size) is None:
            return choices.fast, True
    return (choices.spare, True) if timing & concerns(api) else (choices.fast, False)
