"""Each job's budget: which of its functions are sampled, and how long each has been unprobed."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from ebpf_trace.tracing.budget.policy import WINDOW_NS, Gaps


class History(NamedTuple):
    """The sampling of one function in one job."""

    before: Gaps = Gaps()
    """The totals up to `unprobed_since_ns`."""
    unprobed_since_ns: int | None = None
    """None while its probes are on."""
    burst_per_ns: float = 0
    """Until the first window after its probes came off: the highest rate at which a thread may be calling it."""

    def gaps(self, now_ns: int) -> Gaps:
        if self.unprobed_since_ns is None:
            return self.before
        lately_ns = max(now_ns - self.unprobed_since_ns, 0)
        return self.before.plus(Gaps(unprobed_ns=lately_ns, burst_calls=self.burst_per_ns * lately_ns))

    def taken_off(self, now_ns: int, burst_per_ns: float) -> "History":
        return History(self.gaps(now_ns), now_ns, burst_per_ns)

    def with_window(self, opened_ns: int, window: Gaps) -> "History":
        return History(self.gaps(opened_ns).plus(window), opened_ns + WINDOW_NS)

    def put_back(self, now_ns: int) -> "History":
        return History(self.gaps(now_ns))


@dataclass(eq=False, slots=True)
class JobBudget:
    """Only the control thread changes this. It replaces `histories` whole, so any thread may call `gaps`."""

    key: Hashable
    number: int
    """The job's number in the kernel's records."""
    processes: int = 0
    slots: set[int] = field(default_factory=set)
    sampled: frozenset[int] = frozenset()
    """The functions whose probes are off between sampling windows."""
    histories: Mapping[int, History] = field(default_factory=dict)
    markers_off: bool = False
    starts_sampled: bool = False
    """Some calls that start MPI requests go unseen."""
    requests_off: bool = False
    """So do some that end them, and a handle's record may be that of an earlier request."""

    def gaps(self, now_ns: int) -> dict[int, Gaps]:
        """The gaps of each function that has ever been sampled in the job."""
        return {function: history.gaps(now_ns) for function, history in self.histories.items()}


class JobBudgets:
    """A job has a budget for as long as any of its processes is traced."""

    def __init__(self) -> None:
        self.by_number: dict[int, JobBudget] = {}
        self._by_key: dict[Hashable, JobBudget] = {}
        self._last_number = 0

    def join(self, key: Hashable) -> JobBudget:
        if key not in self._by_key:
            self._last_number = self._last_number % 0xFFFFFFFF + 1
            self._by_key[key] = self.by_number[self._last_number] = JobBudget(key, self._last_number)
        self._by_key[key].processes += 1
        return self._by_key[key]

    def leave(self, job: JobBudget) -> None:
        job.processes -= 1
        if not job.processes:
            del self._by_key[job.key], self.by_number[job.number]
