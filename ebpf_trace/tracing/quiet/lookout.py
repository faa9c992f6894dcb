"""Follows each traced process's progress, and sends looks to those that have gone quiet."""

import os
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import compress

from ebpf_trace.analysis.stuck import STUCK_EARLY_NS, can_hang
from ebpf_trace.catalog.model import Api
from ebpf_trace.catalog.roles import Role, with_role
from ebpf_trace.kernel.maps import Maps
from ebpf_trace.linux import procfs
from ebpf_trace.process import activity
from ebpf_trace.process.launchers import launchers_running
from ebpf_trace.process.python.interpreter import is_interpreter
from ebpf_trace.profile.model import InFlight, Process
from ebpf_trace.profile.waits import HOPELESS, WaitsFor
from ebpf_trace.text import decode
from ebpf_trace.tracing import notes
from ebpf_trace.tracing.quiet.look_child import LookChild
from ebpf_trace.tracing.quiet.progress import Progress, Sight, with_looked
from ebpf_trace.tracing.read.in_flight import CallInFlight, CallsInFlight
from ebpf_trace.tracing.read.kernel_records import KernelRecords
from ebpf_trace.tracing.sample.sampler import Sampler
from ebpf_trace.tracing.settings import Settings
from ebpf_trace.tracing.traced_process import NumberedFunction, TracedProcess

_TICK_NS = 900_000_000
_TICK_NS_EACH, _LONGEST_TICK_NS = 10_000_000, 2_500_000_000
"""Each process adds to what a tick costs. The probes date its progress, so a later tick loses none of that."""
_QUIET_NS = 500_000_000
"""A process that has moved since this long ago costs no reading of /proc."""
_TOGETHER_NS = 1_500_000_000
"""A look that is due this soon is taken with one that is due now."""
_MOST_CHILDREN = 2
_MOST_IN_A_LOOK = 256
_LAST_LOOK_S = 5
_UNREAD = "A process went quiet, but its stack could not be read. A hang in a call that no probe saw may be missed."


@dataclass(eq=False, slots=True)
class _Followed:
    traced: TracedProcess
    progress: Progress
    finished: int = 0
    """A number that changes whenever a call that counts as progress returns."""
    rows: Sequence[int] = ()
    telling: Sequence[int] = ()
    """The indices of its rows, and of those whose calls are progress."""
    waiting: Collection[int | None] = ()
    """The threads that the probes show waiting for another process, a GPU or a lock."""
    calls: Sequence[InFlight] = ()
    """Those that the probes showed last."""
    polls: Sequence[CallInFlight] = ()
    polls_ns: int = 0
    """The runs of polls at the last tick, and its time."""
    turns: dict[int, int] = field(default_factory=dict)
    """The CPU time of its threads, when it was last read."""
    stopped: bool = False


class Lookout:
    """The collector uses it, under its lock."""

    def __init__(
        self,
        settings: Settings,
        maps: Maps,
        functions: Sequence[NumberedFunction],
        in_flight: CallsInFlight,
        sampler: Sampler,
        run_notes: notes.Notes,
    ) -> None:
        self._maps = maps
        self._functions = functions
        self._in_flight = in_flight
        self._sampler = sampler
        self._notes = run_notes
        self._looks = settings.stacks
        self._system_libs = settings.system_libs
        self._runtimes = settings.catalog.runtimes
        self._followed: dict[int, _Followed] = {}
        """By serial."""
        self._children: dict[int, tuple[LookChild, list[_Followed]]] = {}
        """By user, so that one user's processes cannot keep another's from being read."""
        self._due_ns = 0

    def tick(self, processes: Iterable[TracedProcess], now_ns: int) -> None:
        if now_ns < self._due_ns:
            return
        self._due_ns = now_ns + max(_TICK_NS, min(len(self._followed) * _TICK_NS_EACH, _LONGEST_TICK_NS))
        rows, threads = self._maps.rows_by_serial(), self._maps.threads_by_serial()
        for traced in processes:
            if traced.ended_ns is not None or not traced.slot.serial:
                continue
            try:
                own = threads.get(traced.slot.serial, [])
                found = list(self._in_flight.calls(traced, own, now_ns, traced.gaps(now_ns)))
                calls = [call for call, _ in found]
                followed = self._follow(traced, rows.get(traced.slot.serial, []), own, calls, now_ns)
                followed.polls, followed.polls_ns = [each for each in found if each[0].polling], now_ns
                self._read_proc(followed, now_ns)
            except Exception as error:  # A process controls much of what its records hold.
                self._notes.add(notes.of_failure(traced.identity.pid, "watched for a hang", error), traced.identity)
        self._take_sights()
        if self._looks:
            self._send_looks(now_ns)

    def added_to(self, entry: Process, records: KernelRecords) -> Process:
        """Gives an entry its `quiet_ns`, and what the last look found if the process has not moved since."""
        traced, now_ns = records.process.traced, records.until_ns
        if not traced.slot.serial or traced.execed:
            return entry
        self._take_sights()
        if traced.ended_ns and (known := self._followed.get(traced.slot.serial)):
            entry = replace(entry, in_flight=self._with_last_polls(known, entry.in_flight, records))
        followed = self._follow(traced, records.rows, records.threads, entry.in_flight, now_ns)
        progress = followed.progress
        if traced.ended_ns is None:
            self._read_proc(followed, now_ns)
        found = progress.found_still
        older_ns = self._called_by_ns(followed, now_ns)
        quiet_ns = progress.quiet_ns(now_ns, since_start=older_ns == progress.moved_ns)
        state = None
        if found:
            in_flight = tuple(with_looked(entry.in_flight, found.in_flight, max(now_ns - older_ns, 0)))
            entry = replace(entry, in_flight=in_flight, site=found.site, waits_for=_waits_for(followed, found))
            entry = replace(entry, free_threads=found.free_threads, lost_ranks=found.lost_ranks)
            entry = replace(entry, thread_stacks=found.thread_stacks)
            state = found.state if found.state in ("outside", "uninterruptible") else None
        return replace(entry, quiet_ns=quiet_ns, quiet_state="stopped" if followed.stopped else state)

    def unseen_wait_ns(self, serial: int, now_ns: int) -> int | None:
        """Since when a process's main thread has been in MPI or SHMEM, if only a look can say that it is."""
        followed = self._followed.get(serial)
        if not (followed and (found := followed.progress.found_still)):
            return None
        if any(call.thread == found.pid and call.category != "poll" and can_hang(call) for call in followed.calls):
            return None
        for call in found.in_flight:
            if call.thread == found.pid and call.lib in with_role(Role.RANKS):
                # The probes have counted some of the polls so far.
                return now_ns if call.polling else self._called_by_ns(followed, now_ns)
        return None

    def forget(self, serials: Iterable[int]) -> None:
        """Drops these processes, which have ended. A look at one is given up, as it keeps their files open."""
        gone = {self._followed.pop(serial, None) for serial in serials}
        for uid, (child, targets) in list(self._children.items()):
            if not gone.isdisjoint(targets):
                child.close()
                del self._children[uid]

    def finish(self, now_ns: int) -> None:
        """Waits for the looks that could still show a hang, and gives up the others."""
        self._looks, deadline = False, time.monotonic() + _LAST_LOOK_S
        for child, targets in self._children.values():
            if any(_may_be_hung(each, now_ns) for each in targets):
                child.has_ended(max(deadline - time.monotonic(), 0))
        self._take_sights()
        while self._children:
            self._children.popitem()[1][0].close()

    def _follow(
        self, traced: TracedProcess, rows: Sequence[int], threads: Iterable[int], calls: Sequence[InFlight], now_ns: int
    ) -> _Followed:
        """Notes what the probes and the ticks show."""
        began_ns = traced.began_ns or now_ns
        followed = self._followed.get(traced.slot.serial)
        if not followed:
            followed = self._followed[traced.slot.serial] = _Followed(traced, Progress(began_ns, began_ns))
        followed.traced, followed.calls, progress = traced, calls, followed.progress

        # A thread at a team's barrier may be running tasks, and a single poll is over in a moment.
        waits = [call for call in calls if can_hang(call) and (call.polling or call.category != "poll")]
        blocked = [call for call in waits if call.category == "lock" or call.lib not in with_role(Role.THREADS)]
        # The threads of a process that has ended did so a moment before it, so their calls seem younger.
        slack_ns = _TICK_NS if traced.ended_ns else 0
        for call in waits:
            # A call that began after `now_ns` has an age of 0.
            if call.age_ns is not None and not call.polling and now_ns - call.age_ns > progress.moved_ns + slack_ns:
                progress.move(now_ns - call.age_ns)
        followed.waiting = {call.thread for call in blocked if not call.runs_user_code}
        main = [call for call in blocked if call.thread == traced.handle.pid and call.category != "lock"]
        # The return of a sampled call may have gone unseen.
        starts_ns = (now_ns - (call.age_ns or 0) for call in main if call.polling or not call.sampled)
        progress.waits_since_ns = min(starts_ns, default=None)

        finished = self._finished(followed, rows)
        if finished != followed.finished:
            followed.finished = finished
            # What a library calls while it waits, as MPI calls CUDA, is no progress.
            hits = [self._maps.threads[index] for index in threads]
            hits_ns = [min(thread.now_ns, now_ns) for thread in hits if thread.tid not in followed.waiting]
            polls_ns = [now_ns - (call.age_ns or 0) for call in waits if call.polling]
            progress.move(max([*hits_ns, *polls_ns], default=0 if blocked else now_ns))
            if not progress.has_started and any(thread.communications for thread in hits):
                progress.end_start_up()

        in_calls = {call.thread for call in blocked if not (call.polling or call.sampled)}
        if not in_calls.issuperset(self._sampler.computing.get(traced.slot.serial, ())):
            progress.move(now_ns)
        return followed

    def _finished(self, followed: _Followed, rows: Sequence[int]) -> int:
        table = self._maps.rows
        if rows != followed.rows:
            apis = (self._functions[number].api for number in table.values("function", rows))
            followed.rows, followed.telling = rows, list(compress(rows, map(self._counts, apis)))
        return sum(table.values("total_ns", followed.telling)) + sum(table.values("untimed", followed.telling))

    def _with_last_polls(
        self, followed: _Followed, calls: tuple[InFlight, ...], records: KernelRecords
    ) -> tuple[InFlight, ...]:
        """Adds the runs of polls that a process was in when it ended. The probes keep none past a thread's end."""
        quiet_ns = records.until_ns - followed.progress.moved_ns
        if quiet_ns < STUCK_EARLY_NS or followed.finished != self._finished(followed, records.rows):
            return calls
        later_ns = max(records.until_ns - followed.polls_ns, 0)
        blocked = {call.thread for call in calls if call.category != "poll" and not call.runs_user_code}
        runs = {}
        for call, address in followed.polls:
            if call.thread not in blocked:
                site = records.process.sites.known.get((address, False))
                age_ns = (call.age_ns or 0) + later_ns
                runs[call.thread] = replace(call, age_ns=age_ns, site=site.location if site else None)
        return (*(call for call in calls if call.category != "poll" or call.thread not in runs), *runs.values())

    def _counts(self, api: Api) -> bool:
        """Whether a call is progress. A thread that hangs may poll, read a clock and sleep."""
        return bool(api.worth) and api.category != "poll" and not api.benign and api.lib not in self._system_libs

    def _read_proc(self, followed: _Followed, now_ns: int) -> None:
        """Notes whether a quiet process is stopped, and whether a thread that is in no wait has run."""
        progress, pid = followed.progress, followed.traced.handle.pid
        if now_ns - progress.moved_ns < _QUIET_NS and progress.moved_ns != followed.traced.began_ns:
            followed.turns, followed.stopped = {}, False
            return
        if stat := procfs.stat(pid):
            followed.stopped = stat.state in "Tt"
        if progress.in_view or progress.found_waiting:
            followed.turns = {}
            progress.run([pid] if progress.in_view else [], now_ns)
            return
        waiting = {*followed.waiting, *(progress.sight.idle_threads if progress.sight and progress.found_still else ())}
        before, followed.turns = followed.turns, activity.clocks(pid, ignored=waiting)
        # A thread that waits for a CPU on a crowded node has not run, but is about to.
        ran = [thread for thread, _ in followed.turns.items() - before.items()]
        progress.run([*ran, *([pid] if stat and stat.state == "R" and pid not in waiting else [])], now_ns)

    def _called_by_ns(self, followed: _Followed, now_ns: int) -> int:
        """When the calls that a look found had begun at the latest."""
        progress = followed.progress
        return progress.moved_ns if self._predate_probes(followed, now_ns) else progress.called_by_ns

    def _predate_probes(self, followed: _Followed, now_ns: int) -> bool:
        """Whether the calls that a look found must be older than the probes, which would have seen them begin."""
        traced, found = followed.traced, followed.progress.found_still
        if not (found and found.in_flight) or followed.progress.moved_ns != traced.began_ns:
            return False
        if self._maps.processes[traced.slot.number].paused_ns(now_ns):
            return False
        gaps = traced.gaps(now_ns)
        probed = {
            each.api.name
            for number, each in enumerate(self._functions)
            if each.has_rows and number not in gaps and not each.api.runs_user_code
        }
        return all(
            call.name in probed and not call.polling and call.lib in traced.libraries and call.lib not in traced.inexact
            for call in found.in_flight
        )

    def _send_looks(self, now_ns: int) -> None:
        soon: dict[int, list[tuple[int, _Followed]]] = defaultdict(list)
        for followed in self._followed.values():
            traced, progress = followed.traced, followed.progress
            if traced.ended_ns is not None or now_ns - progress.moved_ns < _QUIET_NS:
                continue
            sampled = bool(traced.gaps(now_ns))
            due_ns = progress.look_due_ns(now_ns, sampled, _runs_python(followed))
            if due_ns <= now_ns + _TOGETHER_NS and self._is_worth_a_look(followed, sampled):
                soon[traced.user.uid].append((due_ns, followed))
        for due in soon.values():
            due.sort(key=lambda each: each[0])
        for uid, due in sorted(soon.items(), key=lambda item: item[1][0][0]):
            if due[0][0] <= now_ns and uid not in self._children and len(self._children) < _MOST_CHILDREN:
                targets = [followed for _, followed in due[:_MOST_IN_A_LOOK]]
                order = {each.traced.handle: self._sampler.asleep(each.traced.slot.serial) for each in targets}
                with suppress(OSError):  # The next tick tries again.
                    self._children[uid] = LookChild(order), targets

    def _is_worth_a_look(self, followed: _Followed, sampled: bool) -> bool:
        """Nobody waits for a process that is no rank. Once it has been found in no call, the probes will show one."""
        identity, libraries, sight = followed.traced.identity, followed.traced.libraries, followed.progress.sight
        if followed.waiting or identity.rank is not None:
            return True
        # A helper is looked at with its rank. torchrun takes its name only after it has started.
        if (
            identity.helper_of
            or not (stat := procfs.stat(followed.traced.handle.pid))
            or launchers_running(decode(stat.comm))
        ):
            return False
        if not with_role(Role.RANKS).difference(with_role(Role.ASYNCHRONOUS)).isdisjoint(libraries):
            return True
        if self._runtimes.union(with_role(Role.RANKS)).isdisjoint(libraries):
            return False
        return (
            not sight or sampled or bool(followed.calls or sight.found.in_flight or sight.found.waits_for in HOPELESS)
        )

    def _take_sights(self) -> None:
        for uid, (child, targets) in list(self._children.items()):
            if not child.has_ended():
                continue
            del self._children[uid]
            sights = child.close()
            for followed in targets:
                if followed.progress.sight and not followed.traced.handle.alive():
                    continue  # It may have died under the look. The one before says where it was until then.
                unread = Sight(child.began_ns, child.began_ns, followed.traced.identity, 0)
                followed.progress.see(sight := sights.get(followed.traced.handle.pid, unread))
                if sight.note:
                    self._notes.add(sight.note, followed.traced.identity)
                if sight.found.quiet_ns is None and not followed.progress.in_view and followed.traced.handle.alive():
                    self._notes.add(_UNREAD, followed.traced.identity)


def _waits_for(followed: _Followed, found: Process) -> str | None:
    """The probe on a region's body can hide the region from a look, but then the probes show it."""
    sight, teams = followed.progress.sight, with_role(Role.THREADS)
    in_region = any(call.runs_user_code and call.lib in teams for call in followed.calls)
    is_held = in_region and found.state == "outside" and found.waits_for != WaitsFor.INPUT
    return WaitsFor.TEAM if is_held and sight and sight.idle_threads else found.waits_for


def _runs_python(followed: _Followed) -> bool:
    with suppress(OSError):
        return is_interpreter(os.readlink(f"/proc/{followed.traced.handle.pid}/exe").rpartition("/")[2])
    return False


def _may_be_hung(followed: _Followed, now_ns: int) -> bool:
    progress = followed.progress
    is_known = progress.sight or (progress.in_view and not _runs_python(followed))
    return not is_known and now_ns - progress.moved_ns >= STUCK_EARLY_NS
