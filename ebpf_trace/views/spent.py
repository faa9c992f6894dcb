"""Where the time was spent, as tables for every view: by rank, by the program's own function, and by caller."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from statistics import median_low
from typing import NamedTuple

from ebpf_trace.analysis import account, words
from ebpf_trace.analysis.account import Callers, FunctionTime
from ebpf_trace.analysis.efficiency import waiting
from ebpf_trace.profile import sums
from ebpf_trace.profile.jobs import Job, jobs_of
from ebpf_trace.profile.merge import fold
from ebpf_trace.profile.model import CallSite, Neighbour, Process, Profile
from ebpf_trace.profile.names import short_name, short_names
from ebpf_trace.profile.stacks import Frame, StackTime
from ebpf_trace.text import printable
from ebpf_trace.views import marks, units
from ebpf_trace.views.grid import Cell, Column, Row, Table, name
from ebpf_trace.views.times import Key, Usage, is_active, unbooked_ns

TITLES = {
    "waiting": "waiting",
    "user": "user",
    "kernel": "kernel",
    "preempted": "preempted",
    "throttled": "throttled",
    "io": "I/O",
    "sleep": "asleep",
}
"""What people read for each of `STATES`."""
FEW_RANKS = 16
_EXTREMES = 3
_NOTABLE = 0.05
"""The least share for which a line, a state, a chain of callers or a neighbour is named."""
_CHAINS, _CHAIN_CALLERS, _CHAIN_WIDTH = 3, 4, 96


class Straggler(NamedTuple):
    late: Process
    typical: Process | None


def stragglers(profile: Profile) -> Iterator[Straggler]:
    """For each straggler finding, the late rank that most is known of, and a typical one to compare it with."""
    findings = [finding for finding in profile.findings if finding.kind == "straggler"]
    for job in jobs_of(profile) if findings else ():
        ranks = {process.rank: process for process in job.processes if process.rank is not None}
        for finding in findings:
            ours = finding.text.startswith(f"[{job.name}] ") if job.name else not finding.text.startswith("[")
            if ours and (late := [ranks[rank] for rank in finding.ranks if rank in ranks]):
                others = [ranks[rank] for rank in sorted(ranks.keys() - set(finding.ranks))]
                compared = [process for process in others if process.rank == finding.evidence.get("typical_rank")]
                yield Straggler(max(late, key=account.has_whole_stacks), _typical(compared or others))


def _typical(ranks: Sequence[Process]) -> Process | None:
    """The sampled rank whose waiting is nearest the median. One with whole stacks wins, if it is near enough."""
    waits = [(split.share("waiting"), process) for process in ranks if (split := account.split(process))]
    if not waits:
        return None
    middle = median_low(share for share, _ in waits)
    return min(waits, key=lambda wait: abs(wait[0] - middle) - _NOTABLE * account.has_whole_stacks(wait[1]))[1]


def estimate(fraction: float | None, decimals: int = 0) -> Cell:
    """The cell for a share that comes from sampling."""
    text = units.percent(fraction, decimals)
    return Cell(marks.estimate(text, text[0] not in "<-" and bool(fraction)), "" if fraction else "dim", fraction)


def _who(process: Process, job: str | None) -> str:
    return words.who([process]) + (f" of {job}" if job else "")


def by_rank(profile: Profile, every: bool) -> tuple[Table, int]:
    """The table of each rank's split, and the number of ranks. Of many, it has the extremes and the median.

    If nothing was sampled, it has only the waiting that the probes measured.
    """
    jobs = jobs_of(profile)
    helpers = {id(each): found for job in jobs for each in job.processes if (found := sampled_helpers(job, each))}
    below = {id(helper) for each in helpers.values() for helper in each}
    members = [
        (process, job.name)
        for job in jobs
        for process in job.processes
        if is_active(process) and (process.rank is not None or process.pid is not None) and id(process) not in below
    ]
    waits = [estimate(split and split.share("waiting")) for split in (account.split(each) for each, _ in members)]
    sampled = any(wait.order is not None for wait in waits)
    if not sampled:
        waits = [_measured_waiting(process) for process, _ in members]
    known = sorted((wait.order, index) for index, wait in enumerate(waits) if wait.order is not None)
    if len(known) < (1 if sampled else 2) or not (sampled or any(each.rank is not None for each, _ in members)):
        return Table((), ()), 0
    roles = dict.fromkeys(range(len(members)), "")
    if len(members) > FEW_RANKS and not every:
        late = [straggler.late for straggler in stragglers(profile)][:_EXTREMES]
        order = [index for _, index in known]
        named = {order[len(order) // 2]: "median", order[0]: "least", order[-1]: "most"}
        named |= {index: "late" for index in order if any(members[index][0] is each for each in late)}
        shown = {*order[:_EXTREMES], *order[-_EXTREMES:], *named}
        roles = {index: named.get(index, "") for index in order if index in shown}

    columns = (
        Column("who", left=True, cut=16),
        Column("", left=True),
        Column("host", left=True, cut=12, drop=3),
        Column("observed", drop=5),
        *map(Column, TITLES.values()),
        Column("faults/s", drop=4),
        Column("mostly in", left=True, cut=16, drop=2),
    )
    rows: tuple[Row, ...] = ()
    for index, role in roles.items():
        rows += (row := _rank_row(*members[index], role, waits[index]),)
        if own := helpers.get(id(members[index][0])):
            rows += (_helpers_row(own, row),)
    empty = [
        column.title for at, column in enumerate(columns) if at > 4 and not any(row.cells[at].order for row in rows)
    ]
    one_host = len({process.host for process, _ in members}) < 2
    return Table(columns, rows).without(*empty, *["host"] * one_host), len(members) + len(rows) - len(roles)


def sampled_helpers(job: Job, rank: Process) -> list[Process]:
    """The processes that a rank started, such as a data loader's workers, as far as their time is known."""
    return [each for each in job.helpers_of(rank) if each.thread_times] if rank.rank is not None else []


def helpers_in_brief(helpers: Sequence[Process]) -> str:
    """Such as "2, asleep ~95%": how many there are, and their commonest state."""
    split = account.split(fold(helpers)) if helpers else None
    if not split:
        return ""
    state = max(TITLES, key=split.share)
    return f"{len(helpers)}, {TITLES[state]} {estimate(split.share(state)).text}"


def _helpers_row(helpers: Sequence[Process], above: Row) -> Row:
    """One row for all of a rank's helpers, with their mean."""
    total = fold(helpers)
    split = account.split(total)
    cells = _rank_row(total, None, "", estimate(split and split.share("waiting"))).cells
    who = "its helper" if len(helpers) == 1 else f"its {len(helpers):,} helpers"
    return Row((*above.key, "helpers"), (Cell(f"  {who}", "dim"), *cells[1:]))


def _measured_waiting(process: Process) -> Cell:
    if (wait := waiting(process)) is None:
        return estimate(None)
    return Cell(marks.estimate(units.percent(wait.share), wait.sampled, wait.is_bound), order=wait.share)


def _rank_row(process: Process, job: str | None, role: str, wait: Cell) -> Row:
    split, who = account.split(process), _who(process, job)
    faults = split and split.page_faults * 1e9 / split.window_ns
    placed = (each.frame for each in account.by_function([process]) if each.frame != account.UNPLACED)
    busiest = next(placed, None)
    cells = (
        name(who),
        Cell(role, "dim"),
        name(process.host or units.UNKNOWN),
        Cell(units.duration(process.observed_ns), order=process.observed_ns),
        wait,
        *(estimate(split and split.share(state)) for state in TITLES if state != "waiting"),
        Cell(units.rate(faults), order=faults),
        name(short_name(busiest.function)) if busiest else Cell(units.UNKNOWN),
    )
    strangers = (each for each in neighbours(process) if not each.same_job)
    notable = [each for each in strangers if each.time_ns >= _NOTABLE * process.observed_ns]
    return Row((who,), cells, tuple(map(preemption, notable[:1])))


def neighbours(process: Process) -> list[Neighbour]:
    return sorted(process.neighbours, key=lambda neighbour: -neighbour.time_ns)


def preemption(neighbour: Neighbour) -> str:
    """Such as "backup (PID 912) had its CPU 14 for ~4.80 s"."""
    who = neighbour.comm or "another process"
    about = [f"PID {neighbour.pid}"] * bool(neighbour.pid) + ["same job"] * neighbour.same_job
    who += f" ({', '.join(about)})" if about else ""
    return printable(f"{who} had its CPU {neighbour.cpu} for ~{units.duration(neighbour.time_ns)}")


def own_code(stacks: Sequence[StackTime]) -> Table:
    """The table of the program's functions. A share is of all the sampled time of all threads, waits included."""
    whole_ns = sum(row.time_ns for row in stacks) or 1
    found = [function for function in account.functions_in(stacks) if function.time_ns]
    names = short_names(function.frame.function for function in found)
    rows = tuple(
        Row(
            function.frame[:2],
            (
                name(names[function.frame.function], "" if function.frame.own else "dim"),
                estimate(function.time_ns / whole_ns, 1),
                Cell(marks.SAMPLED + units.duration(function.time_ns), order=function.time_ns),
                name(_states(function), "dim"),
                name(_lines(function)),
            ),
        )
        for function in found
    )
    columns = (
        Column("function", left=True, cut=28),
        Column("share", least=6),
        Column("time", least=8, drop=3),
        Column("state", left=True, cut=12, drop=2),
        Column("where", left=True, cut=20, drop=1),
    )
    return Table(columns, rows)


def _largest(times_ns: Mapping[str, int], whole_ns: int) -> list[tuple[str, str]]:
    """The one or two largest parts, each with its share, which is empty for a part that is nearly the whole."""
    parts = [(key, time_ns / whole_ns) for key, time_ns in Counter(times_ns).most_common(2)]
    parts = parts[:1] + [(key, share) for key, share in parts[1:] if share >= _NOTABLE]
    return [(key, "" if share > 1 - _NOTABLE else f" {units.percent(share, 0)}") for key, share in parts]


def _states(function: FunctionTime) -> str:
    return ", ".join(TITLES[state] + share for state, share in _largest(function.times_ns, function.time_ns))


def _lines(function: FunctionTime) -> str:
    """Such as "neigh.c:212 75%, :215 25%". Without lines, it is the name of the mapped file."""
    file = f"{function.frame.file}:"
    parts = (
        (place.removeprefix(file[:-1]) if index and place.startswith(file) else place) + share
        for index, (place, share) in enumerate(_largest(function.places_ns, function.time_ns))
    )
    return ", ".join(parts) or function.frame.module or units.UNKNOWN


class _Part(NamedTuple):
    """One rank's part of a traced function."""

    time_ns: int
    calls: int
    who: str


def extremes(profile: Profile, functions: Mapping[Key, Usage]) -> Table:
    """For each traced function, the ranks with the least and the greatest time in it.

    A rank that never called it has no time, if other ranks of its job did call it.
    """
    parts: defaultdict[Key, list[_Part]] = defaultdict(list)
    for job in jobs_of(profile):
        ranks = [each for each in job.processes if each.rank is not None and each.stated_waiting_ns is None]
        if len(ranks) > 1 and any(process.functions for process in ranks):
            for key, each in _parts(ranks, job.name).items():
                parts[key] += each
    names = short_names(used.row.name for used in functions.values())
    rows = []
    for key, used in functions.items():
        if key in parts and used.busy_ns is not None:
            row = used.row
            times_ns, calls, whos = zip(*parts[key], strict=True)
            figures = min(times_ns), median_low(times_ns), max(times_ns)
            least, median, most = (Cell(marks.of_time(units.duration(ns), row), order=ns) for ns in figures)
            # Lower bounds do not order the ranks.
            is_ordered = figures[0] < figures[2] and not sums.time_is_bound(row)
            first, last = (name(whos[times_ns.index(ns)] if is_ordered else units.UNKNOWN) for ns in figures[::2])
            counts = " to ".join(units.count(number) for number in sorted({min(calls), max(calls)}))
            cells = (least, first, median, most, last, Cell(marks.of_calls(counts, row)))
            rows.append(Row(key, (name(names[row.name]), marks.cell(marks.of(row)), *cells)))
    columns = (
        Column("function", left=True, cut=24),
        marks.COLUMN,
        Column("least"),
        Column("in", left=True, cut=12),
        Column("median", drop=1),
        Column("greatest"),
        Column("in", left=True, cut=12),
        Column("calls of a rank", drop=2),
    )
    return Table(columns, tuple(rows))


def _parts(ranks: Iterable[Process], job: str | None) -> dict[Key, list[_Part]]:
    each_rank = []
    for process in ranks:
        found = {(row.lib, row.name): (sums.best_ns(row), sums.best_calls(row)) for row in process.functions}
        for call in process.in_flight:
            time_ns, calls = found.get((call.lib, call.name), (0, 0))
            found[call.lib, call.name] = time_ns + unbooked_ns(call, process), calls
        untimed = {(row.lib, row.name) for row in process.functions if row.total_ns is None and row.calls}
        each_rank.append((found, untimed, _who(process, job)))
    return {
        key: parts
        for key in {key for found, _, _ in each_rank for key in found}
        if (parts := [_Part(*found.get(key, (0, 0)), who) for found, untimed, who in each_rank if key not in untimed])
    }


def called_from(callers: Callers, site: CallSite) -> tuple[str, ...]:
    """A line for each main way to a call site, such as "~75% from residual (solver.c:60) < step < main"."""
    chains: defaultdict[tuple[str, ...], list[tuple[tuple[Frame, ...], float]]] = defaultdict(list)
    for frames, share in callers.of(site):
        # Chains are told apart by their first caller. The rest is shown as far as they agree.
        chains[frames[0].function, frames[0].place].append((frames, share))
    ways = sorted(((sum(share for _, share in alike), key) for key, alike in chains.items()), reverse=True)
    lines: list[str] = []
    for share, (function, place) in ways[:_CHAINS]:
        if share >= _NOTABLE or not lines:
            line = f"{estimate(share).text} from {short_name(function)}" + (f" ({place})" if place else "")
            for outer in zip(*(frames[1:_CHAIN_CALLERS] for frames, _ in chains[function, place]), strict=False):
                more = f" < {short_name(outer[0].function)}"
                if len({frame.function for frame in outer}) > 1 or len(line + more) > _CHAIN_WIDTH:
                    break
                line += more
            lines.append(printable(line))
    return tuple(lines)
