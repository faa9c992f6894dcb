"""The links on one file, for the processes that have one timing there.

Every hit walks every link on its instruction, so the processes share one link where they can. A shared link holds only
the probe points that every one of them wants. When the budget samples a function in one job, the other jobs' processes
get links of their own for it, and the sampled job meets no breakpoint there.
"""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Set
from typing import NamedTuple

from ebpf_trace.kernel.features import LinkKind
from ebpf_trace.kernel.links import EVERY_PROCESS, Link, Linker
from ebpf_trace.process.files import MappedFile
from ebpf_trace.tracing.attach.point_table import BODY_NAME, PointSet, PointTable
from ebpf_trace.tracing.attach.probed_process import ProbedProcess
from ebpf_trace.tracing.read.in_flight import OpenCall

SHARE_ABOVE = 4
"""More processes than this share a link, if they can."""
_SETTLE_S = 0.001

OpenCalls = Callable[[Iterable[ProbedProcess]], Iterable[set[OpenCall]]]
"""Gives each process's calls in flight."""
Failed = Callable[[ProbedProcess, MappedFile, set[str], Exception], None]
"""Hears of a link that could not be made, with the libraries whose calls it would have counted."""


class _Drain(NamedTuple):
    """A link that hears the returns of the calls that were in flight when their session link closed."""

    process: ProbedProcess
    calls: set[OpenCall]
    link: Link


class LinkGroup:
    def __init__(
        self,
        file: MappedFile,
        point_set: PointSet,
        table: PointTable,
        linker: Linker,
        open_calls: OpenCalls,
        failed: Failed,
    ) -> None:
        self.file = file
        self.point_set = point_set
        self.processes: dict[int, ProbedProcess] = {}
        self.joined = 0
        """How many processes have ever joined."""
        self.emptied = time.monotonic()
        self.shared = False
        self.bystanders: set[int] | None = None
        """Other processes that map the file. None until sharing is considered."""
        self._table = table
        self._linker = linker
        self._open_calls = open_calls
        self._failed = failed
        self._links: dict[int, list[Link]] = {}
        """By PID, or under EVERY_PROCESS."""
        self._window: list[Link] = []
        self._drains: list[_Drain] = []
        self._priced_scopes: Counter[frozenset[int]] = Counter()

    @property
    def libs(self) -> set[str]:
        return self._libs_of(self.point_set.points)

    def _libs_of(self, indices: Iterable[int]) -> set[str]:
        """An OpenMP region's body belongs to none: a region is marked by itself if a run of its body is missed."""
        apis = (self.point_set.points[index].api for index in indices)
        return {api.lib for api in apis if api.name != BODY_NAME}

    def links(self) -> list[Link]:
        lasting = (link for links in self._links.values() for link in links)
        return [*lasting, *self._window, *(drain.link for drain in self._drains)]

    def join(self, process: ProbedProcess) -> None:
        self.processes[process.pid] = process
        self.joined += 1

    def leave(self, process: ProbedProcess, now: bool = False) -> None:
        del self.processes[process.pid]
        self._linker.close(self._links.pop(process.pid, []), now)
        if not self.processes:
            self.emptied = time.monotonic()

    def close(self) -> None:
        """Takes every probe off before it returns. The next `arrange` puts them back."""
        links, self._links, self._window, self._drains, self.shared = self.links(), {}, [], [], False
        self._linker.close(links, now=True)

    def _wanted(self) -> dict[frozenset[int], frozenset[int]]:
        """The points that are to be probed, for each set of sampled functions that a process has."""
        points = self.point_set.points
        return {
            sampled: frozenset(
                (index for index, point in points.items() if point.function not in sampled) if sampled else points
            )
            for sampled in {process.job.sampled for process in self.processes.values()}
        }

    def arrange(self, share: bool) -> None:
        """Makes the links match the processes and their budgets. New links come before old ones go."""
        wanted = self._wanted()
        common = frozenset(self.point_set.points).intersection(*wanted.values()) if share else frozenset()
        own = {sampled: points - common for sampled, points in wanted.items()}
        scopes = {EVERY_PROCESS: common} | {pid: own[each.job.sampled] for pid, each in self.processes.items()}
        self._price(Counter(filter(None, scopes.values())))
        was_shared, self.shared = self.shared, share
        before, self._links = self._links, {}
        retired = []
        try:
            for pid, points in scopes.items():
                links = before.pop(pid, [])
                retired += [link for link in links if not link.points <= points]
                if points:
                    self._links[pid] = kept = [link for link in links if link.points <= points]
                    if sum(len(link.points) for link in kept) < len(points):
                        self._attach(kept, pid, points.difference(*(link.points for link in kept)))
        finally:
            retired += [link for links in before.values() for link in links]
            self._drain(retired)
            self._linker.close(retired, now=was_shared and not share)

    def _price(self, scopes: Counter[frozenset[int]]) -> None:
        if scopes == self._priced_scopes:
            return
        self._priced_scopes = scopes
        links: Counter[int] = Counter()
        for points, count in scopes.items():
            links.update(dict.fromkeys(points, count))
        self._table.price(links)

    def _attach(self, links: list[Link], pid: int, indices: Set[int], for_window: bool = False) -> None:
        """The functions that the budget gives up first have a link of their own, so that the rest stay as they are."""
        points = self.point_set.points
        try:
            for cheap in (False, True):
                probes = [
                    points[each].probe for each in indices if (for_window or points[each].api.worth == 0) == cheap
                ]
                if probes:
                    links += self._linker.attach(self.file.fd, pid, probes, for_window)
        except Exception as error:
            for process in self.processes.values() if pid == EVERY_PROCESS else [self.processes[pid]]:
                self._failed(process, self.file, set() if for_window else self._libs_of(indices), error)

    def open_window(self) -> None:
        """Puts the sampled functions' probes on, beside the lasting links, which do not change."""
        if not any(process.job.sampled for process in self.processes.values()):
            return
        missing = {
            sampled: self._table.points_of(sampled) & self.point_set.points.keys()
            for sampled in {process.job.sampled for process in self.processes.values()}
        }
        if self.shared:
            self._attach(self._window, EVERY_PROCESS, frozenset().union(*missing.values()), for_window=True)
            return
        for pid, process in self.processes.items():
            self._attach(self._window, pid, missing[process.job.sampled], for_window=True)

    def close_window(self, drain: bool) -> None:
        """`drain` says that some functions have lasting links again, so their calls in flight should be timed."""
        links, self._window = self._window, []
        if drain:
            self._drain(links)
        self._linker.close(links)

    def _drain(self, retired: list[Link]) -> None:
        """A session link takes its pending returns with it when it closes, so a return-only link stays behind."""
        if self._linker.kind is not LinkKind.SESSION or not retired:
            return
        wanted, points = self._wanted(), self.point_set.points
        generations = {link.generation for link in retired if any(link.points & each for each in wanted.values())}
        if not generations:
            return
        time.sleep(_SETTLE_S)  # for calls that are being entered, and for short ones to return
        processes = list(self.processes.values())
        for process, open_calls in zip(processes, self._open_calls(processes), strict=True):
            calls = {
                call
                for call in open_calls
                if call.generation in generations
                and call.point in wanted[process.job.sampled]
                and points[call.point].probe.at_return
            }
            if calls:
                probes = [points[index].probe for index in {call.point for call in calls}]
                try:
                    link = self._linker.attach_returns(self.file.fd, process.pid, probes)
                except OSError:  # The process has gone, or else these calls are counted without a time.
                    continue
                self._drains.append(_Drain(process, calls, link))

    def end_drains(self) -> None:
        """A drain traps every call of its functions, so it also goes when the budget takes one of them off."""
        if not self._drains:
            return
        drains, self._drains, ended = self._drains, [], []
        for drain, open_calls in zip(drains, self._open_calls(each.process for each in drains), strict=True):
            functions = (self.point_set.points[index].function for index in drain.link.points)
            needed = drain.calls & open_calls and drain.process.job.sampled.isdisjoint(functions)
            if needed and self.processes.get(drain.process.pid) is drain.process:
                self._drains.append(drain)
            else:
                ended.append(drain.link)
        self._linker.close(ended)
