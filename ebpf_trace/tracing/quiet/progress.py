"""When one process last made progress, and when it needs a look. Nothing here touches the process.

There are three kinds of evidence. The probes see calls begin and end, and the ticks see a thread compute. Where both
are silent, a look tells a call that no probe saw from a loop of naps. Without a look, any thread that runs may be
making progress.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ebpf_trace.analysis.stuck import STUCK_NS
from ebpf_trace.catalog.roles import Role, with_role
from ebpf_trace.profile.model import InFlight, Process
from ebpf_trace.profile.waits import WaitsFor

_SECOND_NS = 1_000_000_000
_LEAST_PATIENCE_NS = _SECOND_NS
_MOST_PATIENCE_NS = 7 * _SECOND_NS
"""It leaves time for a look before a wait is old enough to be stuck."""
_SHORTEST_SPACING_NS = 3 * _SECOND_NS
_LONGEST_SPACING_NS = 60 * _SECOND_NS


class Sight(NamedTuple):
    """What one look found."""

    began_ns: int
    ended_ns: int
    found: Process
    """Its `quiet_ns` is 0 if a thread made progress, and None if the process could not be read."""
    mark: int
    """A digest of where its threads were, and of their variables."""
    idle_threads: tuple[int, ...] = ()
    """Those that are hung or serve a library."""
    note: str | None = None


@dataclass(slots=True)
class Progress:
    moved_ns: int
    """When the probes or the ticks last showed progress. At first, when tracing began."""
    ran_ns: int
    """When a thread that is in no wait was last known to have had a CPU."""
    waits_since_ns: int | None = None
    """Since when the probes show its main thread waiting for another rank or a GPU."""
    sight: Sight | None = None
    """The last look since `moved_ns`."""
    still_ns: int = 0
    """Since when the looks have found it as `sight` does."""
    drifts: bool = False
    """It moves too slowly for one look to show, but the last two found it changed."""
    patience_ns: int = _LEAST_PATIENCE_NS
    """How long it may be quiet without a look. It grows, so that a job with long steps is not looked at in each."""
    has_started: bool = False
    ran_by_thread_ns: dict[int, int] = field(default_factory=dict)
    """The last `ran_ns` of each thread, since `moved_ns` or the last look."""
    ran_before_ns: int = 0
    """`ran_ns` at that moment."""

    def __post_init__(self) -> None:
        self.ran_before_ns = self.ran_ns

    def move(self, at_ns: int) -> None:
        if at_ns > self.moved_ns:
            self.patience_ns = min(max(self.patience_ns, 3 * (at_ns - self.moved_ns) // 2), _MOST_PATIENCE_NS)
            self.moved_ns, self.sight = at_ns, None
            self.ran_by_thread_ns, self.ran_before_ns = {}, self.ran_ns

    def run(self, threads: Sequence[int], at_ns: int) -> None:
        """These threads have had a CPU."""
        if threads:
            self.ran_ns = at_ns
            self.ran_by_thread_ns |= dict.fromkeys(threads, at_ns)

    def end_start_up(self) -> None:
        """It has begun to communicate. How long its imports took says nothing of its steps."""
        self.has_started, self.patience_ns = True, _LEAST_PATIENCE_NS

    def see(self, sight: Sight) -> None:
        if sight.began_ns < self.moved_ns:
            return
        before, self.sight = self.sight, sight
        comparable = before is not None and bool(before.found.quiet_ns and sight.found.quiet_ns)
        has_changed = before is not None and before.mark != sight.mark
        self.drifts = comparable and has_changed and not _waits_for_others(sight.found)
        if has_changed or not comparable:
            self.still_ns = sight.began_ns
        if self.found_still and not sight.found.in_flight:
            # Only a look tells which threads merely serve a library. That they woke until then was no progress.
            own_ns = (at_ns for thread, at_ns in self.ran_by_thread_ns.items() if thread not in sight.idle_threads)
            self.ran_ns = max([self.ran_before_ns, *own_ns])
        if has_changed and before and before.found.in_flight:  # Nobody has watched the threads that were in calls.
            self.ran_ns = max(self.ran_ns, sight.began_ns)
        self.ran_by_thread_ns, self.ran_before_ns = {}, self.ran_ns

    @property
    def in_view(self) -> bool:
        """Whether the probes show it waiting, so that no look is needed to know that."""
        return self.waits_since_ns is not None

    @property
    def found_still(self) -> Process | None:
        return self.sight.found if self.sight and self.sight.found.quiet_ns and not self.drifts else None

    @property
    def found_waiting(self) -> bool:
        return (found := self.found_still) is not None and _waits_for_others(found)

    @property
    def called_by_ns(self) -> int:
        """When the calls that a look found had begun at the latest. A thread that has not run has not moved."""
        return min(self.still_ns, max(self.moved_ns, self.ran_ns))

    def quiet_ns(self, now_ns: int, since_start: bool = False) -> int:
        """A lower bound. With `since_start`, the call that a look found is known to be older than `moved_ns`."""
        if self.waits_since_ns is not None:
            since_ns = min(self.waits_since_ns, self.still_ns) if self.found_still else self.waits_since_ns
            return max(now_ns - max(self.moved_ns, since_ns), 0)
        if self.sight and self.sight.found.quiet_ns == 0 and self.sight.found.waits_for == WaitsFor.TIMER:
            return 0
        since_ns = max(self.moved_ns, self.ran_ns)
        if not (self.sight and self.found_still):
            return max(now_ns - since_ns, 0)
        if self.found_waiting:
            return max(now_ns - (self.moved_ns if since_start else self.called_by_ns), 0)
        # Only a look can tell that a thread which runs gets nowhere, so at first the time since does not count.
        shown_ns = self.sight.ended_ns - self.still_ns
        return max(now_ns - since_ns, now_ns - self.still_ns if shown_ns >= STUCK_NS else shown_ns, 0)

    def look_due_ns(self, now_ns: int, sampled: bool, in_python: bool = False) -> int:
        """`sampled` is whether some of its probes are off at times, so that a wait could begin unseen.

        For a process that is `in_python`, only a look can say which line a call is made from.
        """
        if not self.sight:
            is_known = self.in_view and not sampled and not in_python
            return self.moved_ns + (_MOST_PATIENCE_NS if is_known else self.patience_ns)
        last_ns = self.sight.began_ns
        if self.found_still:
            shortest_ns = STUCK_NS if self.found_waiting else _SHORTEST_SPACING_NS
            due_ns = last_ns + min(max(last_ns - self.still_ns, shortest_ns), _LONGEST_SPACING_NS)
            # One look falls about when it could first be called stuck.
            decisive_ns = self.still_ns + (_MOST_PATIENCE_NS if self.found_waiting else STUCK_NS)
            return min(due_ns, decisive_ns) if last_ns < decisive_ns - _SECOND_NS else due_ns
        if self.sight.found.quiet_ns is not None and self.ran_ns < now_ns - _SHORTEST_SPACING_NS:
            return last_ns + _SHORTEST_SPACING_NS  # It was working, and has fallen asleep.
        longest_ns = _MOST_PATIENCE_NS if sampled else _LONGEST_SPACING_NS // 2
        return last_ns + min(max((last_ns - self.moved_ns) // 2, _SHORTEST_SPACING_NS), longest_ns)


def _waits_for_others(found: Process) -> bool:
    """Whether its main thread waits for another rank or a GPU, and so not for a thread that may be working slowly."""
    return any(call.thread == found.pid and call.lib not in with_role(Role.THREADS) for call in found.in_flight)


def with_looked(probed: Sequence[InFlight], looked: Sequence[InFlight], age_ns: int) -> Iterator[InFlight]:
    """The calls that the probes see, with those that only a look found. A call that both know is given once."""
    unmatched = {call.thread: call for call in looked}
    depths = {call.thread: call.depth + 1 for call in sorted(probed, key=lambda call: call.depth)}
    for call in probed:
        other = unmatched.get(call.thread)
        if other and call.runs_user_code and call.name == other.name and call.depth + 1 == depths[call.thread]:
            # The thread has done its share of a parallel region, and waits for its team.
            yield replace(unmatched.pop(call.thread), age_ns=age_ns, depth=call.depth)
        elif other and not call.runs_user_code and call.lib == other.lib:
            yield _completed(call, unmatched.pop(call.thread), age_ns)
        else:
            yield call
    for call in unmatched.values():
        yield replace(call, age_ns=age_ns, depth=depths.get(call.thread, 0))


def _completed(probed: InFlight, looked: InFlight, age_ns: int) -> InFlight:
    """Adds what the probes missed, such as a request that was started before they came."""
    if looked.site and looked.site.offset is None:  # A line of Python. The probes know only the interpreter's.
        probed = replace(probed, site=looked.site)
    if looked.polling and not probed.polling:
        return replace(looked, age_ns=age_ns, depth=probed.depth)
    if looked.name != probed.name:
        return probed
    if probed.polling and (probed.age_ns or 0) < age_ns:
        probed = replace(probed, age_ns=age_ns, looked=True)
    if len(looked.requests) > len(probed.requests) or (looked.requests and probed.unknown_requests):
        probed = replace(probed, requests=looked.requests, unknown_requests=looked.unknown_requests)
    lacking = (name for name in ("peer", "tag", "root", "communicator", "site") if getattr(probed, name) is None)
    return replace(probed, **{name: getattr(looked, name) for name in lacking})
