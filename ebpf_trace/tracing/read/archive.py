"""The entries of the processes that have ended. Past a limit, the oldest are summed into one entry for each job."""

from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator

from ebpf_trace.profile.merge import fold
from ebpf_trace.profile.model import Process

_KEPT_APART = 256
"""How many processes that are not ranks keep an entry of their own."""


class Archive:
    def __init__(self, most_ranks: int) -> None:
        self._ranks: deque[Process] = deque()
        self._others: deque[Process] = deque()
        self._most_ranks = most_ranks
        self._folded: dict[Hashable, Process] = {}

    def add(self, processes: Iterable[Process]) -> None:
        for process in processes:
            (self._others if process.rank is None else self._ranks).append(process)
        leaving: dict[Hashable, list[Process]] = {}
        for kept, most in ((self._ranks, self._most_ranks), (self._others, _KEPT_APART)):
            while len(kept) > most:
                process = kept.popleft()
                leaving.setdefault((process.uid, process.job, *process.labels.items()), []).append(process)
        for owner, group in leaving.items():
            self._folded[owner] = fold([*filter(None, [self._folded.get(owner)]), *group])

    def forget(self, unwanted: Callable[[Process], bool]) -> None:
        self._ranks = deque(process for process in self._ranks if not unwanted(process))
        self._others = deque(process for process in self._others if not unwanted(process))
        self._folded = {owner: process for owner, process in self._folded.items() if not unwanted(process)}

    def __iter__(self) -> Iterator[Process]:
        return iter([*self._ranks, *self._others, *self._folded.values()])
