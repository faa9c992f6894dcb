"""The marks and sentences that say how far the numbers can be trusted, and what is missing from them."""

from collections import Counter
from collections.abc import Iterable, Sequence

from ebpf_trace.profile.model import Efficiency, FunctionRow, InFlight, Process, Profile
from ebpf_trace.profile.sums import best_calls, best_ns, calls_are_bound, time_is_bound
from ebpf_trace.text import printable
from ebpf_trace.views import units
from ebpf_trace.views.grid import Cell, Column
from ebpf_trace.views.times import is_active

SAMPLED = "~"
INEXACT = "+"
UNTIMED = "*"
AT_LEAST = ">"
AT_MOST = "<"

MEANINGS = {
    SAMPLED: "sampled: only some calls were counted. ~5 is an estimate, >5 is at least 5",
    INEXACT: "calls may have been missed, so there were at least this many",
    UNTIMED: "some calls were counted but not timed",
}
SHORT_MEANINGS = {SAMPLED: "sampled (>: at least)", INEXACT: "may have missed calls", UNTIMED: "untimed calls"}

STYLE = "yellow"
COLUMN = Column("", left=True)

ALLOWANCE_NS = 60_000_000
"""The probe time that the budget lets a thread use beyond its share."""
_USUAL_BUDGET = 0.02


def completeness(rows: Iterable[FunctionRow]) -> str:
    """The mark for a figure that was counted during these functions' calls, such as a call site's time."""
    flawed = [row for row in rows if row.sampled or not row.exact]
    return SAMPLED if any(row.sampled for row in flawed) else INEXACT if flawed else ""


def of(row: FunctionRow) -> str:
    return completeness([row]) + UNTIMED * (untimed(row) > 0)


def untimed(row: FunctionRow) -> int:
    return row.calls if row.total_ns is None else row.untimed_calls


def cell(mark: str) -> Cell:
    return Cell(mark, STYLE)


def estimate(text: str, sampled: bool, bound: bool = False) -> str:
    """Marks a figure that rests on samples: as an estimate, or as a lower bound if they support none."""
    if not sampled or text == units.UNKNOWN:
        return text
    if bound:
        return AT_LEAST + ("0%" if text.startswith("<") else text)  # "<0.1%" has no use as a lower bound.
    return SAMPLED + text


def of_time(text: str, row: FunctionRow) -> str:
    """Marks a figure that follows from the row's time."""
    return estimate(text, row.sampled, time_is_bound(row))


def of_calls(text: str, row: FunctionRow) -> str:
    return estimate(text, row.sampled, calls_are_bound(row))


def age(call: InFlight) -> str:
    return AT_LEAST * (call.looked and call.age_ns is not None) + units.duration(call.age_ns)


def whole_run(row: FunctionRow) -> tuple[str, str]:
    """A sampled row's calls and time over the whole run, marked. Both are empty for any other row."""
    if not row.sampled:
        return "", ""
    time_ns = None if row.total_ns is None else best_ns(row)
    return of_calls(units.compact(best_calls(row)), row), of_time(units.duration(time_ns), row)


def pop_figures(pop: Efficiency) -> tuple[str, str, str]:
    """Parallel efficiency, load balance and communication efficiency, marked.

    If the waits are lower bounds, the first and the last are upper bounds. Load balance could then err either way.
    """
    parallel, balance, communication = (
        units.percent(fraction, 0)
        for fraction in (pop.parallel_efficiency, pop.load_balance, pop.communication_efficiency)
    )
    if pop.upper_bound:
        return AT_MOST + parallel, units.UNKNOWN, AT_MOST + communication
    return estimate(parallel, pop.sampled), estimate(balance, pop.sampled), estimate(communication, pop.sampled)


def pop_factors(pop: Efficiency) -> dict[str, dict[str, str]]:
    """The two factors of load balance and of communication efficiency, marked, where they are known."""
    factors = {
        "load balance": {"within nodes": pop.balance_within_nodes, "between nodes": pop.balance_between_nodes},
        "communication": {"serialisation": pop.serialisation_efficiency, "transfer": pop.transfer_efficiency},
    }
    return {
        whole: {
            title: estimate(units.percent(fraction, 0), pop.sampled or whole == "communication")
            for title, fraction in parts.items()
        }
        for whole, parts in factors.items()
        if None not in parts.values() and not pop.upper_bound
    }


def seen(profile: Profile) -> str:
    """Describes what was traced, as in "4 ranks on 2 hosts" or "1 process". `merge.coverage` names missing ranks."""
    active = [process for process in profile.processes if is_active(process)] or profile.processes
    ranks = sum(process.rank is not None for process in active)
    others = sum(process.folded or 1 for process in active if process.rank is None and (process.pid or process.folded))
    counts = [units.plural(ranks, "rank")] if ranks else []
    if others or not ranks:
        counts.append(
            units.plural(others, *(("other process", "other processes") if ranks else ("process", "processes")))
        )
    return " and ".join(counts)


def where(profile: Profile) -> str | None:
    hosts = {process.host for process in profile.processes if process.host}
    if len(hosts) > 1:
        return units.plural(len(hosts), "host")
    host = hosts.pop() if hosts else profile.host
    return host and printable(host)


def libraries(processes: Sequence[Process]) -> list[str]:
    mapped = {library.lib for process in processes for library in process.libraries}
    return sorted(map(printable, mapped | {row.lib for process in processes for row in process.functions}))


def overhead(profile: Profile) -> float | None:
    return max((process.overhead for process in profile.processes if process.overhead is not None), default=None)


def why_over_budget(profile: Profile) -> str | None:
    """Explains an overhead above the budget, or above the usual one if the run had none."""
    budget = _USUAL_BUDGET if profile.max_overhead is None else profile.max_overhead
    over = [each for each in profile.processes if each.overhead and each.overhead > budget]
    if not over:
        return None
    if profile.max_overhead is None:
        return "The overhead has no budget: --exact records every call, whatever that costs."
    worst = max(profile.processes, key=lambda each: each.overhead or 0)
    if (own := worst.tracer_overhead or 0) > budget / 10 and 2 * own > (worst.overhead or 0) - budget:
        return (
            f"The job left no core free, so the overhead includes {units.percent(own)} for the tracer's own CPU time."
        )
    run_ns = (profile.end_time - profile.start_time) * 1e9
    probed = (((each.overhead or 0) - (each.tracer_overhead or 0), each.observed_ns) for each in over)
    excess_ns = max((slowdown / (1 + slowdown) - budget) * (time_ns or run_ns) for slowdown, time_ns in probed)
    allowance = f"{ALLOWANCE_NS // 10**6} ms"
    if excess_ns <= ALLOWANCE_NS:
        return (
            f"The overhead is above the budget: a thread may overspend by {allowance}, so that short runs stay exact."
        )
    return (
        f"The probes are {units.duration(excess_ns)} over budget: a thread may overspend by {allowance}, "
        "and they come off late."
    )


def lost(profile: Profile) -> str | None:
    """Lists the losses, as in "table_full 12, too_deep 3". None if nothing was lost."""
    return ", ".join(f"{printable(reason)} {number:,}" for reason, number in profile.lost.items() if number) or None


def timing(profile: Profile) -> list[str]:
    """A sentence for each way of timing calls that is not the usual one."""
    ways = Counter(process.timing for process in profile.processes if process.timing != "return" and is_active(process))
    how = {"exits": "timed at the functions' exits, without return probes", "none": "counted but not timed"}
    return [
        f"In {units.plural(number, 'process', 'processes')}, calls are {how.get(way, f'timed by {printable(way)}')}."
        for way, number in ways.items()
    ]


def error_codes(row: FunctionRow) -> str:
    codes = sorted(row.error_codes.items(), key=lambda item: -item[1])
    return ", ".join(f"{printable(code)} ({units.plural(number, 'time')})" for code, number in codes)


def efficiency(pop: Efficiency) -> str:
    parallel, balance, communication = pop_figures(pop)
    whose = f" of {printable(pop.job)}" if pop.job else ""
    part = f" (over {pop.ranks:,} of {pop.world_size:,} ranks)" if (pop.world_size or 0) > pop.ranks else ""
    if pop.upper_bound:
        most = units.percent(pop.parallel_efficiency, 0)
        return f"Parallel efficiency{whose} at most {most}{part}: the samples give only a lower bound on the waiting"
    return f"Parallel efficiency{whose} {parallel} = load balance {balance} x communication {communication}{part}"


def efficiency_lines(pop: Efficiency) -> list[str]:
    """The sentence of `efficiency`, and one for the factors of each of its two figures."""
    lines = [efficiency(pop)]
    for whole, parts in pop_factors(pop).items():
        product = " x ".join(f"{title} {text}" for title, text in parts.items())
        lines.append(f"  {whole} = {product}" + " (estimated)" * (whole == "communication"))
    return lines
