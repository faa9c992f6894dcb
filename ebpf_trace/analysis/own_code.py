"""A process that is in the program's own code, in words: what it waits for, and where its threads and children are."""

from ebpf_trace.catalog.roles import Role, with_role
from ebpf_trace.profile.model import InFlight, Location, Process
from ebpf_trace.profile.names import short_name
from ebpf_trace.profile.waits import WaitsFor

WAITING: dict[str | None, str] = {
    WaitsFor.TEAM: "while its OpenMP team waits",
    WaitsFor.ITSELF: "waiting for a lock or a thread that nothing is left to release",
    WaitsFor.LOCK: "waiting for a lock, a queue or a thread",
    WaitsFor.SOCKET: "waiting for a socket",
    WaitsFor.PIPE: "waiting for a pipe",
    WaitsFor.CHILD: "waiting for a child process",
    WaitsFor.FLAG: "in a loop that only waits",
    WaitsFor.SLEEP: "asleep",
    WaitsFor.TIMER: "waiting for a timer",
    WaitsFor.INPUT: "waiting for input",
    WaitsFor.EVENTS: "waiting for a connection or an event",
}
_OTHERS = {"thread": ("a thread", "threads"), "child": ("a child process", "child processes")}
_PLACES_IN_A_SENTENCE = 2


def outside(process: Process, site: Location | None) -> str:
    """Such as "outside MPI", or in Python "in next_batch"."""
    if site and _is_python(site):
        return f"in {site.function}" if site.function and site.function != "<module>" else "in its own code"
    return "outside MPI" if _uses_mpi(process) else "in its own code"


def detail(process: Process, call: InFlight | None) -> str:
    """Such as ", waiting for a pipe, with a child process in __getitem__ (ddp.py:20)". It may be empty.

    Beside a call that waits for other ranks, the other threads say nothing of the hang.
    """
    if call and call.lib not in with_role(Role.THREADS):
        return ""
    is_plain = process.waits_for in (WaitsFor.SLEEP, WaitsFor.TIMER) and outside(process, process.site) == "outside MPI"
    parts = [] if call or is_plain else [WAITING.get(process.waits_for)]
    if process.quiet_ns != 0 or process.waits_for:
        known = {str(process.site), *(str(each.site) for each in process.in_flight)}
        others = [phrase for role in _OTHERS if (phrase := _others(process, role, known))]
        parts += [f"with {' and '.join(others)}"] * bool(others)
    return "".join(f", {part}" for part in parts if part)


def named(frame: Location) -> str:
    """Such as "solve (main.c:40)"."""
    return f"{short_name(frame.function)} ({frame})" if frame.function and frame.file and frame.line else str(frame)


def _others(process: Process, role: str, known: set[str]) -> str | None:
    """A thread that only naps beside a hang is a heartbeat, and is left out."""
    stacks = [each for each in process.thread_stacks if each.role == role and each.frames]
    has_heartbeats = role == "thread" and process.waits_for == WaitsFor.ITSELF
    innermost = (each.frames[-1] for each in stacks if not (has_heartbeats and each.waits_for == WaitsFor.TIMER))
    places = list(dict.fromkeys(named(frame) for frame in innermost if str(frame) not in known))
    if not places:
        return None
    more = len(places) - _PLACES_IN_A_SENTENCE
    shown = " and ".join(places[:_PLACES_IN_A_SENTENCE]) + (f" and {more:,} more" if more > 0 else "")
    return f"{_OTHERS[role][len(places) > 1]} in {shown}"


def _is_python(site: Location) -> bool:
    return (site.file or "").endswith((".py", ">"))


def _uses_mpi(process: Process) -> bool:
    """A rank is taken to, unless its libraries are known."""
    libraries = {library.lib for library in process.libraries}
    is_known = bool(libraries or (process.state and process.thread_stacks))
    blocking = with_role(Role.RANKS) - with_role(Role.ASYNCHRONOUS)
    return process.rank is not None and not (is_known and blocking.isdisjoint(libraries))
