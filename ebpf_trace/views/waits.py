"""Time in MPI and SHMEM, as tables for every view: by communicator, and by the peer that was waited for."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from heapq import nlargest

from ebpf_trace.analysis import calls, words
from ebpf_trace.catalog.roles import Role, with_role
from ebpf_trace.profile.jobs import Job, jobs_of
from ebpf_trace.profile.model import CommunicatorTime, PeerWait, Process, Profile
from ebpf_trace.views import marks, tables, units
from ebpf_trace.views.grid import Cell, Column, Row, Table, name


def _of(job: Job) -> str:
    return f" of {job.name}" if job.name else ""


def _mark(job: Job) -> str:
    libs = with_role(Role.RANKS)
    return marks.completeness(row for process in job.processes for row in process.functions if row.lib in libs)


def _figures(parts: Sequence[tuple[Process, CommunicatorTime | PeerWait]]) -> tuple[Cell, ...]:
    """The calls, their time, and its share of the time of the ranks that made them. Only counted calls are in them."""
    total_ns = sum(part.total_ns for _, part in parts)
    whole_ns = sum({id(process): process.observed_ns for process, _ in parts}.values())
    counted = tables.count(sum(part.calls for _, part in parts)), tables.duration(total_ns)
    return *counted, tables.share(total_ns, whole_ns)


_FIGURES = (Column("calls", drop=3), Column("total", least=7), Column("share", least=6, drop=1))


def communicators(profile: Profile) -> Table:
    """The table of communicators, the most time first."""
    rows: list[Row] = []
    for job in jobs_of(profile):
        found: defaultdict[Hashable, list[tuple[Process, CommunicatorTime]]] = defaultdict(list)
        for process in job.processes:
            for part in process.communicators:
                found[part.communicator.identity or part.communicator].append((process, part))
        mark = _mark(job) if found else ""
        rows += (_communicator_row(job, parts, mark) for parts in found.values())
    columns = (
        Column("communicator", left=True, cut=20),
        marks.COLUMN,
        Column("members", left=True, cut=20),
        *_FIGURES,
        Column("collective", drop=2),
    )
    return tables.ordered(Table(columns, tuple(rows)), "total")


def _communicator_row(job: Job, parts: Sequence[tuple[Process, CommunicatorTime]], mark: str) -> Row:
    each = [part.communicator for _, part in parts]
    first = next((communicator for communicator in each if communicator.name), each[0])
    title = calls.communicator_name(first) if first.name else "(no name)"
    size = units.plural(first.size, "rank") if first.size else units.UNKNOWN
    members = (calls.members(first) if first.members else size) + " in two groups" * first.inter + _of(job)
    total_ns, collective_ns = sum(part.total_ns for _, part in parts), sum(part.collective_ns for _, part in parts)
    collective = collective_ns / total_ns if total_ns else None
    cells = (name(title), marks.cell(mark), name(members), *_figures(parts))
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
        mark = _mark(job) if found else ""
        for peer, parts in found.items():
            cells = (name(peer + _of(job)), marks.cell(mark), name(_waiters(parts)), *_figures(parts))
            rows.append(Row((peer + _of(job),), cells))
    columns = (Column("waited for", left=True, cut=20), marks.COLUMN, Column("by", left=True, cut=20), *_FIGURES)
    return tables.ordered(Table(columns, tuple(rows)), "total")


def _waiters(parts: Iterable[tuple[Process, PeerWait]]) -> str:
    return words.who([process for process, _ in parts], 3)


def main_peer(process: Process) -> Cell:
    """The peer that a rank waited for longest, with the share of its time."""
    for wait in nlargest(1, process.peer_waits, key=lambda wait: wait.total_ns):
        if process.observed_ns and (share := wait.total_ns / process.observed_ns) >= 0.005:
            return Cell(f"{peer_name(wait)} ({units.percent(share, 0)})", order=share)
    return Cell(units.UNKNOWN, "dim")
