"""Links, which put the programs on a file's instructions. A link cannot be changed, only closed."""

import errno
import itertools
import os
import resource
import subprocess
import threading
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass

from ebpf_trace.errors import TraceError
from ebpf_trace.kernel import bpf
from ebpf_trace.kernel.bpf import AttachType
from ebpf_trace.kernel.constants import WINDOW_GENERATION, LinkRole
from ebpf_trace.kernel.features import LinkKind
from ebpf_trace.kernel.hold_records import LoaderSite
from ebpf_trace.kernel.programs import Programs

EVERY_PROCESS = 0
_POINT_BITS = 0xFFFFFF
_CLOSERS = 512


@dataclass(frozen=True, slots=True)
class Probe:
    """Where one function is probed, as offsets in its file."""

    point: int
    """Its index in the kernel's table of probe points."""
    entry: int
    at_return: bool
    """Replace the return address. Otherwise it is timed at `exits`, if it has any."""
    exits: tuple[int, ...] = ()
    tail_calls: tuple[int, ...] = ()
    shared: tuple[int, ...] = ()
    """Those of the exits and tail calls that calls of other functions pass too."""


@dataclass(frozen=True, slots=True, eq=False)
class Link:
    """The kernel's links for one batch of probes. They are made together and closed together."""

    generation: int
    points: frozenset[int]
    fds: tuple[int, ...]


class Linker:
    def __init__(self, programs: Programs, kind: LinkKind) -> None:
        self.kind = kind
        self.is_slow = kind is LinkKind.PERF
        """Each function takes links of its own, which are slow to close."""
        self._programs = programs
        self._generations = itertools.count(1)
        self._plain = AttachType.NONE if kind is LinkKind.PERF else AttachType.UPROBE_MULTI
        # A close waits for the kernel's grace periods, which closes made at the same time share.
        self._closers = ThreadPoolExecutor(2 if kind is LinkKind.PERF else _CLOSERS, "close")
        self._closing: dict[int, Future[None]] = {}
        self._unfinished: list[Future[None]] = []
        self._closing_lock = threading.Lock()

    def descriptors_for(self, probes: Iterable[Probe]) -> int:
        if self.kind is not LinkKind.PERF:
            return 3
        return sum(1 + probe.at_return + len(probe.exits) + len(probe.tail_calls) for probe in probes)

    def attach(self, file: int, pid: int, probes: Sequence[Probe], for_window: bool = False) -> list[Link]:
        """Probes a process, or EVERY_PROCESS: all of the probes or, with an OSError, none.

        A link `for_window` records only in the jobs where the budget samples the function.
        """
        links: list[Link] = []
        try:
            for batch in ([probe] for probe in probes) if self.kind is LinkKind.PERF else [probes]:
                links.append(self._attach(file, pid, batch, for_window))
        except OSError as error:
            self.close(links)
            if error.errno == errno.EMFILE:
                raise out_of_descriptors(self.descriptors_for(probes)) from error
            raise
        return links

    def _attach(self, file: int, pid: int, probes: Sequence[Probe], for_window: bool) -> Link:
        generation = next(self._generations) | WINDOW_GENERATION * for_window

        def places(role: int, pairs: Iterable[tuple[Probe, int]]) -> list[tuple[int, int]]:
            return [(offset, generation << 32 | role << 24 | probe.point) for probe, offset in pairs]

        timed = [(probe, probe.entry) for probe in probes if probe.at_return]
        entries = [(probe, probe.entry) for probe in probes if not probe.at_return]
        # One hit ends whichever calls leave by that instruction, so functions that share an exit need it only once.
        shared = {at for probe in probes for at in probe.shared}
        exits = []
        for role, shared_role, owners in (
            (LinkRole.EXIT, LinkRole.SHARED_EXIT, {at: each for each in probes for at in each.exits}),
            (LinkRole.TAIL_CALL, LinkRole.SHARED_TAIL_CALL, {at: each for each in probes for at in each.tail_calls}),
        ):
            exits += places(role, ((probe, at) for at, probe in owners.items() if at not in shared))
            exits += places(shared_role, ((probe, at) for at, probe in owners.items() if at in shared))
        # The ways out come first, so that every entry that is seen has its return seen too.
        if self.kind is LinkKind.SESSION:
            # A session link replaces the return address of any other process that traps on the same instruction, so
            # probes that must not do that take a plain link.
            steps = [
                (self._plain, exits + places(LinkRole.ENTRY, entries), False),
                (AttachType.UPROBE_SESSION, places(LinkRole.SESSION, timed), False),
            ]
        else:
            steps = [
                (self._plain, places(LinkRole.RETURN, timed), True),
                (self._plain, exits + places(LinkRole.ENTRY, entries + timed), False),
            ]
        return Link(generation, frozenset(probe.point for probe in probes), self._link("probe", file, pid, steps))

    def attach_returns(self, file: int, pid: int, probes: Sequence[Probe]) -> Link:
        """A return-only link, for calls in flight. A session link hears only the calls that it saw enter."""
        places = [(probe.entry, LinkRole.RETURN << 24 | probe.point) for probe in probes]
        points = frozenset(probe.point for probe in probes)
        return Link(0, points, self._link("probe", file, pid, [(self._plain, places, True)]))

    def attach_loader(self, file: int, pid: int, sites: Iterable[tuple[int, LoaderSite]]) -> Link:
        """Each site comes with its offset."""
        assert pid != EVERY_PROCESS
        return Link(0, frozenset(), self._link("libraries_change", file, pid, [(self._plain, [*sites], False)]))

    def _link(
        self, name: str, file: int, pid: int, steps: Iterable[tuple[AttachType, list[tuple[int, int]], bool]]
    ) -> tuple[int, ...]:
        fds: list[int] = []
        try:
            for attach, places, at_return in steps:
                if not places:
                    continue
                program = self._programs.get(name, attach)
                if name == "probe":
                    self._programs.install_readers(attach, (cookie & _POINT_BITS for _, cookie in places))
                if self.kind is LinkKind.PERF:
                    for offset, cookie in places:
                        fds.append(bpf.attach_uprobe_event(program, file, offset, cookie, pid, at_return))
                else:
                    fds.append(bpf.attach_uprobes(program, attach, file, places, pid, at_return))
        except OSError:
            self.close([Link(0, frozenset(), tuple(fds))])
            raise
        return tuple(fds)

    def close(self, links: Iterable[Link], now: bool = False) -> None:
        """Closes in the background, or waits for it if `now`."""
        with self._closing_lock:
            closing = {fd: self._closers.submit(self._close, fd) for link in links for fd in reversed(link.fds)}
            self._closing |= closing
            self._unfinished = [*(each for each in self._unfinished if not each.done()), *closing.values()]
        if now:
            wait(closing.values())

    def await_closes(self, limit_s: float) -> None:
        """A link keeps its file's mount busy until its close has finished. Any thread may call this."""
        wait(self._unfinished, limit_s)

    def _close(self, fd: int) -> None:
        with self._closing_lock:
            del self._closing[fd]
        os.close(fd)

    def shut_down(self, links: Iterable[Link]) -> None:
        """Closes these links, and waits until all links are closed.

        Perf links would take too long. They are handed to a child, and the kernel closes them when it exits.
        """
        if self.kind is not LinkKind.PERF:
            self.close(links)
            self._closers.shutdown()
            return
        self._closers.shutdown(cancel_futures=True)
        fds = [*self._closing, *(fd for link in links for fd in link.fds)]
        if fds:
            quiet = subprocess.DEVNULL
            heir = subprocess.Popen(
                ["/bin/cat"], stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, pass_fds=fds, start_new_session=True
            )
            for fd in fds:
                os.close(fd)
            threading.Thread(target=heir.communicate, daemon=True).start()


def raise_descriptor_limit() -> None:
    """Raises the limit on open files as far as we may. With the privilege for it, that is past the hard limit."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    try:
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(hard, 1 << 18),) * 2)
    except (OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def out_of_descriptors(more: int) -> TraceError:
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return TraceError(
        f"the limit of {limit:,} open files is too low for this job",
        f"Raise it with `ulimit -n {2 * limit + more}`, or trace fewer functions with --func or --exclude.",
    )
