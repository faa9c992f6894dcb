"""Turns one profile after another into a bounded set of series whose counters never go down.

A series is not read off the latest profile. It is the sum of what its sources have grown by, and a source keeps the
series that it was first given, so that nothing is ever moved from one to another.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field

from ebpf_trace.profile.model import Process, Profile
from ebpf_trace.views.prometheus import metrics, readings
from ebpf_trace.views.prometheus.limits import Limits, Quota
from ebpf_trace.views.prometheus.metrics import Labels, Values
from ebpf_trace.views.prometheus.readings import OTHER, Kind, Reading, label_value
from ebpf_trace.views.times import identity

_LOST_REASONS = 24
_NODE_SERIES = _LOST_REASONS + 24
"""What belongs to no job: losses, the rest of `Ledger._node`, and the server's and the process's own."""

_Gauges = dict[Labels, tuple[Labels, Values]]


@dataclass(slots=True)
class _Account:
    """The series of one job, or of all the jobs that found no room."""

    labels: Labels
    uid: int | None
    held: int = 0
    """What it has taken from the quota."""
    places: dict[Labels, Labels] = field(default_factory=dict)
    """Where each name is counted: under itself, or under `other`."""
    named: Counter[Kind] = field(default_factory=Counter)
    counters: dict[Labels, Values] = field(default_factory=dict)


@dataclass(slots=True)
class _Job:
    account: _Account | None = None
    marks: dict[tuple[Kind, Hashable], Values] = field(default_factory=dict)
    """How far each source has been counted."""
    members: frozenset[Hashable] = frozenset()
    folded: int = 0
    scrapes_since_end: int = 0
    put_off_at: int | None = None
    """The scrape that last left some of it out, while a finished job's series were shown once more."""


class Ledger:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._job_series = readings.JOB_GAUGES + sum(kind.series(limits) for kind in Kind)
        self._quota = Quota(limits.series - _NODE_SERIES - self._job_series)
        self._overflow = _Account((("slurm_job", OTHER), ("user", OTHER)), None)
        self._jobs: dict[Labels, _Job] = {}
        self._lost: dict[str, int] = {}
        self._scrape = 0

    def update(self, profile: Profile) -> list[tuple[Labels, Values]]:
        """Count what is new in a profile, and return every series."""
        self._scrape += 1
        jobs: defaultdict[Labels, list[Process]] = defaultdict(list)
        for process in profile.processes:
            jobs[tuple(sorted((k, label_value(v)) for k, v in process.labels.items() if v))].append(process)
        for labels in self._jobs.keys() - jobs.keys():
            self._close(self._jobs.pop(labels))
        for labels, processes in jobs.items():
            job = self._jobs.setdefault(labels, _Job())
            running = any(not p.ended and not p.folded for p in processes)
            job.scrapes_since_end = 0 if running else job.scrapes_since_end + 1

        gauges: defaultdict[Labels, _Gauges] = defaultdict(dict)
        # Running jobs come first, so that a finished one cannot take what they need.
        for labels in sorted(jobs, key=lambda labels: self._jobs[labels].scrapes_since_end):
            job = self._jobs[labels]
            if account := job.account or self._open(job, labels, jobs[labels][0].uid):
                self._count(job, account, jobs[labels], gauges[account.labels])
        return [*self._series(jobs, gauges), *self._node(profile)]

    def _open(self, job: _Job, labels: Labels, uid: int | None) -> _Account | None:
        if job.scrapes_since_end > 1:
            return None  # It has ended, and has given way to a running job.
        account = _Account(labels, uid)
        fits = labels != self._overflow.labels and self._reserve(job, account, self._job_series, Quota.VITAL)
        if fits is not None:
            job.account = account if fits else self._overflow
        return job.account

    def _close(self, job: _Job) -> None:
        if job.account and job.account is not self._overflow:
            self._quota.give_back(job.account.uid, job.account.held)
        job.account = None
        job.marks = {}

    def _reserve(self, job: _Job, account: _Account, series: int, multiple: int) -> bool | None:
        """Take series from the quota, or from finished jobs. None means: ask again at the next scrape."""
        while not self._quota.take(account.uid, series, multiple):
            finished = [j for j in self._jobs.values() if j.scrapes_since_end and j.account and j.account.held]
            if job.scrapes_since_end or not finished:
                return False
            oldest = max(finished, key=lambda j: j.scrapes_since_end)
            if oldest.scrapes_since_end == 1:
                # Its final totals have yet to be scraped. That is worth waiting for, but not twice in a row.
                if job.put_off_at == self._scrape - 1:
                    return False
                job.put_off_at = self._scrape
                return None
            self._close(oldest)
        account.held += series
        return True

    def _place(self, job: _Job, account: _Account, reading: Reading) -> Labels | None:
        kind, labels = reading.kind, reading.labels
        if account is self._overflow:
            return kind.other
        if labels not in account.places:
            bounded = kind not in (Kind.RANK, Kind.FUNCTION) and account.named[kind] >= self._limits.names
            multiple = Quota.VITAL if kind is Kind.RANK else Quota.DETAIL
            fits = not bounded and self._reserve(job, account, kind.series(self._limits), multiple)
            if fits is None:
                return None
            account.places[labels] = labels if fits else kind.other
            account.named[kind] += fits
        return account.places[labels]

    def _count(self, job: _Job, account: _Account, processes: Sequence[Process], gauges: _Gauges) -> None:
        members = frozenset(identity(p) for p in processes if not p.folded)
        folded = sum(p.folded for p in processes)
        # Totals that fall because processes were dropped count on from there. Any other fall is an estimate being
        # revised or a table read in mid-update, and what is regained must not be counted again.
        dropped = len(job.members - members) > folded - job.folded
        job.members, job.folded = members, folded

        marks = {}
        for reading in readings.read(processes, self._limits):
            place = self._place(job, account, reading)
            if place is None:
                continue
            counters = account.counters.setdefault(place, {})
            mark = job.marks.get((reading.kind, reading.source), {})
            for part, value in reading.counters.items():
                growth = max(value - mark.get(part, 0), 0)
                counters[part] = counters.get(part, 0) + growth
                mark[part] = mark.get(part, 0) + growth
            rebased = dropped and reading.kind is not Kind.RANK
            marks[reading.kind, reading.source] = dict(reading.counters) if rebased else mark
            if reading.gauges and (place not in gauges or _exceeds(reading.gauges, gauges[place][1])):
                gauges[place] = (reading.gauge_labels, reading.gauges)
        job.marks = marks

    def _series(
        self, jobs: dict[Labels, list[Process]], gauges: dict[Labels, _Gauges]
    ) -> Iterator[tuple[Labels, Values]]:
        accounts = {self._overflow.labels: self._overflow}
        members: defaultdict[Labels, list[Process]] = defaultdict(list)
        for labels, job in self._jobs.items():
            if job.account:
                accounts[job.account.labels] = job.account
                members[job.account.labels] += jobs[labels]
        for labels, account in accounts.items():
            for place, counters in account.counters.items():
                yield labels + place, dict(counters)
            for place, (more, values) in gauges[labels].items():
                yield labels + place + more, values
            if members[labels]:
                yield from ((labels + more, values) for more, values in readings.job_gauges(members[labels]))

    def _node(self, profile: Profile) -> Iterator[tuple[Labels, Values]]:
        for reason, number in profile.lost.items():
            self._lost[reason] = max(number, self._lost.get(reason, 0))
        lost: Counter[str] = Counter()
        for position, (reason, number) in enumerate(self._lost.items(), 1):
            lost[label_value(reason) if position < _LOST_REASONS else OTHER] += number
        for reason, number in lost.items():
            yield (("reason", reason),), {(metrics.LOST, 0): number}

        accounts = [job.account for job in self._jobs.values() if job.account]
        yield (("what", "job"),), {(metrics.FOLDED, 0): sum(account is self._overflow for account in accounts)}
        folded = Counter(place for account in accounts for name, place in account.places.items() if name != place)
        for kind in Kind:
            yield (("what", kind.name.lower()),), {(metrics.FOLDED, 0): folded[kind.other]}
        yield (), {(metrics.NOTES, 0): len(profile.notes), (metrics.START_TIME, 0): profile.start_time * 1e9}
        if profile.max_overhead is not None:
            yield (), {(metrics.BUDGET, 0): profile.max_overhead}


def _exceeds(gauges: Values, others: Values) -> bool:
    return max(gauges.values()) > max(others.values())
