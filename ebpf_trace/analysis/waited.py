"""Says how long ranks wait for a late one, and where."""

from collections.abc import Sequence
from statistics import fmean

from ebpf_trace.analysis import calls, words
from ebpf_trace.analysis.efficiency import Waiting
from ebpf_trace.profile import sums
from ebpf_trace.profile.model import Efficiency

_NEARLY_ALL = 0.9


def function(others: Sequence[Waiting], late: Sequence[Waiting] = ()) -> str:
    """The function in which the other ranks' mean time exceeds the late ranks' by the most. Empty if none is known."""
    theirs = sums.counts(wait.by_function for wait in others)
    own = sums.counts(wait.by_function for wait in late)
    return max(theirs, key=lambda name: theirs[name] / len(others) - own.get(name, 0) / (len(late) or 1), default="")


def sentence(waits: Sequence[Waiting], name: str, metrics: Efficiency, the: str) -> str:
    """Such as "the other 3 ranks wait 61% of their time in MPI_Allreduce (solver.c:88)". The whole wait comes first."""
    many = len(waits) > 1
    who = f"{the} {len(waits):,} ranks wait" if many else f"{the} rank waits"
    share = fmean(wait.share for wait in waits)
    text = f"{who}{' at least' * any(wait.is_bound for wait in waits)} {share:.0%} of {'their' if many else 'its'} time"
    text += _where(waits, name, share)
    if metrics.world_size and metrics.ranks < metrics.world_size:
        text += f", judging by {metrics.ranks:,} of {metrics.world_size:,} ranks"
    return text


def _where(waits: Sequence[Waiting], name: str, share: float) -> str:
    processes = [wait.process for wait in waits]
    inside_ns = sum(wait.by_function.get(name, 0) for wait in waits)
    whole_ns = sum(wait.run_ns or wait.waiting_ns for wait in waits)
    if not (inside_ns and whole_ns):
        return ""
    place = f"in {name}{_communicator(waits)}{words.site(processes, name)}"
    if not waits[0].is_recent:
        part = share * inside_ns / whole_ns
        least = "at least " * any(
            row.name == name and sums.time_is_bound(row) for p in processes for row in p.functions
        )
        return f" {place}" if inside_ns >= _NEARLY_ALL * whole_ns else f", {least}{words.percent(part)} {place}"
    # Times by function are of the whole run. They speak for its last seconds only if little else is in them.
    return f" {place}" if whole_ns - inside_ns <= (1 - _NEARLY_ALL) * sum(wait.waiting_ns for wait in waits) else ""


def _communicator(waits: Sequence[Waiting]) -> str:
    """Names it if one of the program's own has nearly all of the time."""
    rows = [row for wait in waits for row in wait.process.communicators]
    by_name = sums.by_key((row.communicator.name, row.total_ns) for row in rows)
    example = {row.communicator.name: row.communicator for row in rows}
    name = max(by_name, key=by_name.__getitem__, default=None)
    whole_ns = sum(sum(wait.by_function.values()) for wait in waits)
    return calls.on(example[name]) if name and by_name[name] >= _NEARLY_ALL * whole_ns else ""
