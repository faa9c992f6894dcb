"""Which launcher started a process, and as which rank, from its variables and those of its ancestors."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from ebpf_trace.linux import procfs
from ebpf_trace.process.handle import Gone, ProcessHandle, Unreadable
from ebpf_trace.process.launchers import Launcher, launchers_named_by, launchers_running


class Rank(NamedTuple):
    rank: int
    world_size: int | None
    launch: str | None = None
    """The same for all ranks of one launch, on every node, and different for a launch that runs at the same time.

    None if the launcher's variables or its daemon are missing, as when a script sets the rank by hand.
    """


class LocalLaunch(NamedTuple):
    """The part of a launch that is on this node."""

    launcher_pid: int
    ranks: int


class Ancestor(NamedTuple):
    """What could be read of a process above a rank. Another user's, such as slurmstepd, hides its environment."""

    pid: int
    launchers: Sequence[Launcher]
    """Those that this process may be a part of."""
    cmdline: Sequence[str] = ()
    environ: Mapping[str, str] = {}
    start_time: float = 0.0


def rank_of(target: ProcessHandle, is_worker: Callable[[int], bool]) -> Rank | None:
    """The rank of a process that maps a traced library. `is_worker` says whether one of its ancestors does too.

    Everything below a launcher inherits its variables. The rank is the topmost worker there: above it are wrapper
    scripts, and below it helpers.
    """
    try:
        environ = target.environ()
        launcher = launcher_of(target.pid, environ, is_worker)
        if launcher is None or launchers_running(target.comm(), target.cmdline()):
            return None
    except Unreadable:
        return None
    rank = _claims(environ)[launcher]
    daemon = parent_launcher(target.pid, environ, launcher) if launcher.address_options else None
    address = launcher.address(environ, daemon.cmdline if daemon else ())
    return rank._replace(launch="@".join(filter(None, (rank.launch, address))) or None)


def rank_above(target: ProcessHandle, is_worker: Callable[[int], bool]) -> int | None:
    """For a process that is no rank, the PID of the rank that it descends from and whose variables it inherited."""
    with suppress(Gone, Unreadable):
        for ancestor in _ancestors(target.pid) if _claims(target.environ()) else ():
            if ancestor.launchers:
                break
            if is_worker(ancestor.pid) and launcher_of(ancestor.pid, ancestor.environ, is_worker):
                return ancestor.pid
    return None


def started_here(target: ProcessHandle) -> LocalLaunch | None:
    """Which process started this rank, and how many ranks it started. None if the launcher does not say."""
    environ = target.environ()
    launcher = launcher_of(target.pid, environ)
    if launcher is None or (ranks := launcher.local_size(environ)) is None:
        return None
    parent = parent_launcher(target.pid, environ, launcher)
    return LocalLaunch(parent.pid, ranks) if parent else None


def launcher_of(
    pid: int, environ: Mapping[str, str], is_worker: Callable[[int], bool] = lambda _: False
) -> Launcher | None:
    """The launcher that made this process a rank. None if there is none, or if a worker above it has that rank.

    Launchers nest, so a process may have the variables of several. The nearest ancestor that is a launcher, or that
    lacks some of the variables, tells which were set last.
    """
    claims = _claims(environ)
    if not claims:
        return None
    for ancestor in _ancestors(pid):
        inherited = _claims(ancestor.environ).values()
        # A rank may copy its own number into another launcher's variables, as PyTorch programs do.
        known = {*inherited, *(rank._replace(launch=None) for rank in inherited)}
        new = [launcher for launcher, rank in claims.items() if rank not in known]
        running = [launcher for launcher in claims if launcher in ancestor.launchers]
        if best := [launcher for launcher in running if launcher in new] or running or new:
            return best[0]
        if is_worker(ancestor.pid):
            return None
    return next(iter(claims))


def parent_launcher(pid: int, environ: Mapping[str, str], launcher: Launcher) -> Ancestor | None:
    """The launcher's process on this node: the nearest ancestor that is not one of the rank's wrapper scripts."""
    ancestor = None
    for ancestor in _ancestors(pid):
        if launcher in ancestor.launchers or launcher.rank(ancestor.environ) != launcher.rank(environ):
            break
    return ancestor


def _ancestors(child: int) -> Iterator[Ancestor]:
    for pid, stat in islice(procfs.lineage(child), 1, None):
        comm = stat.comm.decode(errors="replace")
        ancestor = Ancestor(pid, launchers_running(comm))
        try:
            with ProcessHandle(pid) as handle:
                cmdline = handle.cmdline()
                ancestor = Ancestor(pid, launchers_running(comm, cmdline), cmdline, {}, handle.start_time)
                ancestor = ancestor._replace(environ=handle.environ())
        except (Gone, Unreadable):
            pass
        yield ancestor


def _claims(environ: Mapping[str, str]) -> dict[Launcher, Rank]:
    """The rank that each launcher's variables give. Its `launch` is only the launcher's ID, without the address."""
    return {
        launcher: Rank(rank, launcher.size(environ), launcher.launch_id(environ))
        for launcher, rank in launchers_named_by(environ).items()
    }
