"""One job's standing with the budget: which of its functions are sampled, and since when."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from ebpf_trace.tracing.budget.policy import Gaps


class History(NamedTuple):
    """One function that has been sampled in a job."""

    window_ns: int = 0
    windows: int = 0
    unprobed_since_ns: int | None = None
    """None while its probes are on."""
    unprobed_before_ns: int = 0

    def gaps(self, now_ns: int) -> Gaps:
        lately_ns = 0 if self.unprobed_since_ns is None else max(now_ns - self.unprobed_since_ns, 0)
        return Gaps(self.unprobed_before_ns + lately_ns, self.window_ns, self.windows)

    def switched(self, probed: bool, now_ns: int) -> "History":
        before_ns = self.gaps(now_ns).unprobed_ns
        return self._replace(unprobed_since_ns=None if probed else now_ns, unprobed_before_ns=before_ns)


@dataclass(eq=False, slots=True)
class JobBudget:
    """The control thread writes it. It replaces `histories` whole, so any thread may call `gaps`."""

    key: Hashable
    number: int
    """How the probes know the job."""
    processes: int = 0
    slots: set[int] = field(default_factory=set)
    sampled: frozenset[int] = frozenset()
    """The functions whose probes are off between sampling windows."""
    histories: Mapping[int, History] = field(default_factory=dict)
    markers_off: bool = False

    def gaps(self, now_ns: int) -> dict[int, Gaps]:
        """For each function that has ever been sampled in the job."""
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
