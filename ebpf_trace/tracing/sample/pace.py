"""How often the sampler works, and on whom, as pure functions.

A young process is sampled fast, so that a short run gets an answer. The pace then falls, and a long run pays little.
"""

from collections.abc import Hashable, Mapping, Set
from typing import TypeVar

K = TypeVar("K", bound=Hashable)

TICK_COST_NS = 20_000
"""What a tick takes from the thread that it interrupts, in a virtual machine. It is less on bare metal."""
FIRST_NS = 100_000_000
"""A process is not sampled before it has been traced for this long."""
_SHORTEST_TICK_NS = 10_000_000
_LONGEST_TICK_NS = 1_000_000_000
_HALVED_AT_NS = (5_000_000_000, 20_000_000_000)
"""The ages at which the rate of the ticks is halved."""
PYTHON_TURN_NS = 150_000
"""What it costs to wake the sampler and a worker for a Python look."""
_PYTHON_SHARES = ((3_000_000_000, 0.15), (12_000_000_000, 0.06), (60_000_000_000, 0.025))
_LAST_PYTHON_SHARE = 0.005
_CROWDED_PYTHON_NS = 150_000_000
"""With no core to spare, Python looks get this divided by the age: about 60 looks each time that the age triples."""
_PYTHON_BUDGET_SHARE = 0.25
_BUDGET_SHARE = 0.1
_SECOND_NS = 1_000_000_000
_COLLECT_NS_EACH = 25_000_000
_TICKS_THAT_FIT = 150
"""So many ticks on each CPU fit in the kernel's sums, even if each of their checks finds a new address."""
_LATER_BY = 0.1
"""A rank must wait this much less of its time than the one in focus, to take its place."""


def tick_ns(age_ns: int, max_overhead: float | None) -> float:
    """The mean period of the ticks, given the age of the youngest process."""
    affordable_ns = TICK_COST_NS / (max_overhead * _BUDGET_SHARE) if max_overhead else 0
    wanted_ns = _SHORTEST_TICK_NS << sum(age_ns >= each for each in _HALVED_AT_NS)
    return min(max(wanted_ns, affordable_ns), _LONGEST_TICK_NS)


def collect_ns(age_ns: int, processes: int, fullness: float = 0) -> int:
    """How long the kernel sums samples before they are taken out. Each process adds to what that costs.

    Jobs that fill every core pay for it, so a young one's are taken out half as often.
    """
    usual_ns = min(round(max(age_ns // 8, FIRST_NS) * (1 + fullness)), 3 * _SECOND_NS)
    fills_ns = _TICKS_THAT_FIT * tick_ns(age_ns, None)
    return max(usual_ns, round(min(processes * _COLLECT_NS_EACH, max(age_ns, _SECOND_NS), fills_ns)))


def look_ns(age_ns: int, peers: int) -> int:
    """The time between looks at a process. `peers` is how many processes share the allowance of two."""
    return min(max(age_ns // 15, 40_000_000), 2 * _SECOND_NS) * max(peers, 2) // 2


def python_share(age_ns: int, fullness: float = 0, max_overhead: float | None = None) -> float:
    """The share of one CPU that all Python looks together may take, given the age of the youngest Python process.

    As far as the jobs fill every core, that time is theirs, and it falls sooner to a part of their budget.
    """
    share = next((share for until_ns, share in _PYTHON_SHARES if age_ns < until_ns), _LAST_PYTHON_SHARE)
    if not max_overhead:
        return share
    crowded = min(max(_CROWDED_PYTHON_NS / max(age_ns, 1), max_overhead * _PYTHON_BUDGET_SHARE), share)
    return share + (crowded - share) * min(fullness * 1.25, 1)


def in_focus(waiting: Mapping[K, float], before: Set[K]) -> set[K]:
    """Of one job's processes, the one that waits least and a typical one. `waiting` is each one's recent share."""
    order = sorted(waiting, key=waiting.__getitem__)
    chosen: set[K] = set()
    for best in dict.fromkeys((order[0], order[len(order) // 2])):
        alike = (each for each in before - chosen if abs(waiting.get(each, 9) - waiting[best]) < _LATER_BY)
        chosen.add(min(alike, key=lambda each: abs(waiting[each] - waiting[best]), default=best))
    return chosen
