"""Time in MPI and SHMEM, as tables for every view: by rank, by communicator, and by the peer that was waited for."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import asdict, replace
from math import inf

from ebpf_trace.analysis import calls, words
from ebpf_trace.analysis.efficiency import Waiting, waiting_ranks
from ebpf_trace.catalog.roles import title_of
from ebpf_trace.profile.communicators import runs_of
from ebpf_trace.profile.jobs import Job, jobs_of
from ebpf_trace.profile.model import CommunicatorTime, PeerWait, Process, Profile
from ebpf_trace.views import marks, spent, tables, units
from ebpf_trace.views.grid import Cell, Column, Row, Table, name

_Parts = Sequence[tuple[Process, CommunicatorTime | PeerWait]]

_FEW_RANKS = 8
_EXTREMES = 2
_NOTABLE = 0.01
_SLACK = 0.05
_FIGURES = (Column("calls", drop=3), Column("total", least=7), Column("share", least=6, drop=1))


def split_cells(wait: Waiting | None) -> tuple[Cell, Cell, Cell]:
    """A rank's shares of time waiting for others and in transfer, and its share of the last arrivals."""
    if wait is None:
        return spent.estimate(None), spent.estimate(None), spent.estimate(None)
    parts_ns = (None, None) if wait.is_bound else (wait.for_others_ns, wait.transfer_ns)
    others, transfer = (spent.estimate(None if ns is None else ns / wait.window_ns) for ns in parts_ns)
    return others, transfer, spent.estimate(wait.last_arrivals)


def by_rank(profile: Profile, every: bool) -> tuple[Table, int]:
    """The table of each rank's time in MPI and SHMEM, and the number of ranks.

    Unless `every` is set, it has only the extremes and the median of many ranks, and none if none waits to speak of.
    """
    waits = [(wait, job) for job in jobs_of(profile) for wait in _waits(job, profile)]
    if not any(wait.transfer_ns is not None and (every or wait.share >= _NOTABLE) for wait, _ in waits):
        return Table((), ()), 0
    shown = waits
    if len(waits) > _FEW_RANKS and not every:
        waits.sort(key=lambda each: each[0].share)
        last = max(range(len(waits)), key=lambda index: waits[index][0].last_arrivals or 0)
        chosen = {*range(_EXTREMES), len(waits) // 2, *range(len(waits) - _EXTREMES, len(waits)), last}
        shown = [waits[index] for index in sorted(chosen)]
    columns = (
        Column("who", left=True, cut=16),
        Column("communicating"),
        Column("for others"),
        Column("transfer"),
        Column("arrives last", drop=1),
        Column("mostly for", left=True, drop=2),
    )
    rows = tuple(_rank_row(wait, job) for wait, job in shown)
    return without_unknown(Table(columns, rows), "arrives last", "mostly for"), len(waits)


def _waits(job: Job, profile: Profile) -> list[Waiting]:
    if not profile.only_ranks:
        return waiting_ranks(job) if len(job.ranks) > 1 else []
    kept = ((wait, wait.process.judged) for wait in waiting_ranks(job))
    return [replace(wait, **asdict(judged)) for wait, judged in kept if judged and judged.window_ns]


def _rank_row(wait: Waiting, job: Job) -> Row:
    who = words.who([wait.process]) + _of(job)
    share = Cell(marks.estimate(units.percent(wait.share, 0), wait.sampled, wait.is_bound), order=wait.share)
    return Row((who,), (name(who), share, *split_cells(wait), main_peer(wait.process)))


def without_unknown(table: Table, *titles: str) -> Table:
    """Leaves out those of these columns in which no row has a value."""
    places = ((at, column.title) for at, column in enumerate(table.columns) if column.title in titles)
    return table.without(*(title for at, title in places if all(row.cells[at].order is None for row in table.rows)))


def _of(job: Job) -> str:
    return f" of {job.name}" if job.name else ""


def _mark(parts: _Parts) -> Cell:
    return marks.cell(marks.SAMPLED * any(part.sampled for _, part in parts))


def _figures(parts: _Parts) -> tuple[Cell, ...]:
    """The calls, their time, and its share of the time of the ranks that made them."""
    total_ns = sum(part.total_ns for _, part in parts)
    whole_ns = sum({id(process): process.observed_ns for process, _ in parts}.values())
    share = tables.share(total_ns, whole_ns, any(part.sampled for _, part in parts))
    return tables.count(sum(part.calls for _, part in parts)), tables.duration(total_ns), share


def communicators(profile: Profile) -> Table:
    """The table of communicators, the most time first."""
    rows: list[Row] = []
    for job in jobs_of(profile):
        found: defaultdict[Hashable, list[tuple[Process, CommunicatorTime]]] = defaultdict(list)
        for process in job.processes:
            for part in process.communicators:
                found[part.communicator.identity or part.communicator].append((process, part))
        rows += (_communicator_row(job, parts) for parts in found.values())
    columns = (
        Column("communicator", left=True, cut=20),
        marks.COLUMN,
        Column("members", left=True, cut=20),
        *_FIGURES,
        Column("collective", drop=2),
    )
    return tables.ordered(Table(columns, tuple(rows)), "total")


def _communicator_row(job: Job, parts: Sequence[tuple[Process, CommunicatorTime]]) -> Row:
    each = [part.communicator for _, part in parts]
    first = next((communicator for communicator in each if communicator.name), each[0])
    title = calls.communicator_name(first) if first.name else "(no name)" if first.size else "(unknown)"
    size = units.plural(first.size, "rank") if first.size else units.UNKNOWN
    if lib := parts[0][1].lib:
        title = f"{title_of(lib)} {first.context:012x}" if first.context else f"{title_of(lib)} {title}"
        if len(ranks := words.ranks_of(process for process, _ in parts)) == first.size:
            first = replace(first, members=runs_of(ranks))
    members = (calls.members(first) if first.members else size) + " in two groups" * first.inter + _of(job)
    total_ns, collective_ns = sum(part.total_ns for _, part in parts), sum(part.collective_ns for _, part in parts)
    collective = collective_ns / total_ns if total_ns else None
    cells = (name(title), _mark(parts), name(members), *_figures(parts))
    return Row((title, members, str(first.context)), (*cells, tables.number(collective, units.percent(collective, 0))))


def peer_name(wait: PeerWait) -> str:
    return f"rank {wait.rank}" if wait.rank is not None else "any rank" if wait.wildcard else "unmapped"


def peers_waited_for(profile: Profile) -> Table:
    """The table of the ranks that point-to-point calls waited for, the most time first."""
    rows = []
    for job in jobs_of(profile):
        found: defaultdict[str, list[tuple[Process, PeerWait]]] = defaultdict(list)
        for process in job.processes:
            for wait in process.peer_waits:
                found[peer_name(wait)].append((process, wait))
        for peer, parts in found.items():
            cells = (name(peer + _of(job)), _mark(parts), name(_waiters(parts)), *_figures(parts))
            rows.append(Row((peer + _of(job),), cells))
    columns = (Column("waited for", left=True, cut=20), marks.COLUMN, Column("by", left=True, cut=20), *_FIGURES)
    return tables.ordered(Table(columns, tuple(rows)), "total")


def _waiters(parts: _Parts) -> str:
    return words.who([process for process, _ in parts], 3)


def main_peer(process: Process) -> Cell:
    """The peer that a rank waited for longest, with the share of its time."""
    # A wait that is longer than all the rank's communication is a service thread's.
    most_ns = inf if process.communicating_ns is None else process.communicating_ns + _SLACK * process.observed_ns
    wait = max(
        (wait for wait in process.peer_waits if wait.total_ns <= most_ns), key=lambda wait: wait.total_ns, default=None
    )
    if wait and process.observed_ns and (share := wait.total_ns / process.observed_ns) >= _NOTABLE:
        return Cell(f"{peer_name(wait)} ({marks.estimate(units.percent(share, 0), wait.sampled)})", order=share)
    return Cell(units.UNKNOWN, "dim")
