"""Turns one profile after another into a bounded set of series whose counters never go down.

A counter is not copied from the latest profile, whose totals can fall. At each scrape it grows by as much as its
sources have grown: a source is one process, function, kernel or region. A source keeps the series that it was first
given, so counts never move from one series to another.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice, zip_longest

from ebpf_trace.profile.labels import LAUNCH
from ebpf_trace.profile.model import Process, Profile
from ebpf_trace.views.prometheus import gpus, measurements, metrics, quiet, split
from ebpf_trace.views.prometheus.limits import Limits, Quota
from ebpf_trace.views.prometheus.measurements import OTHER, Kind, Measurement, label_value
from ebpf_trace.views.prometheus.metrics import Labels, Values
from ebpf_trace.views.times import identity

_LOST_REASONS = 24
_NODE_SERIES = _LOST_REASONS + 24
"""Room for the series of no job: those of `Ledger._node`, the HTTP server's, and the `process_*` series."""

_Gauges = dict[Labels, tuple[Labels, Values]]


@dataclass(slots=True)
class _Account:
    """The series that carry one set of job labels."""

    labels: Labels
    uid: int | None
    shared: bool = False
    """It sums several jobs that found no room, and counts all their ranks and functions as `other`."""
    held: int = 0
    """How many series it has taken from the quota."""
    places: dict[Labels, Labels] = field(default_factory=dict)
    """Where each rank, function, kernel or region is counted: under its own name, or under `other`."""
    named: Counter[Kind] = field(default_factory=Counter)
    counters: dict[Labels, Values] = field(default_factory=dict)
    splits: dict[Labels, Values] = field(default_factory=dict)
    """More counters of each rank, for which no series are held."""


@dataclass(slots=True)
class _Tally:
    """How much of one job has been counted, and into which account."""

    account: _Account | None = None
    marks: dict[tuple[Kind, Hashable], Values] = field(default_factory=dict)
    """How far each source has been counted."""
    identities: frozenset[Hashable] = frozenset()
    """The job's processes at the last scrape."""
    folded: int = 0
    scrapes_since_end: int = 0
    put_off_at: int | None = None
    """The last scrape that left part of the job out, to show a finished job's series once more."""


class Ledger:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._job_series = measurements.JOB_GAUGES + sum(kind.series(limits) for kind in Kind)
        self._quota = Quota(limits.series - _NODE_SERIES - self._job_series)
        self._overflow = _Account((("slurm_job", OTHER), ("user", OTHER)), None, shared=True)
        self._spills: dict[Labels, _Account] = {}
        """For each user who has launches outside Slurm, the account of those that find no room."""
        self._jobs: dict[Labels, _Tally] = {}
        self._rankless: dict[Hashable, Process] = {}
        """The running processes that had no rank at the last scrape."""
        self._lost: dict[str, int] = {}
        self._scrape = 0

    def update(self, profile: Profile) -> list[tuple[Labels, Values]]:
        """Counts what is new in a profile, and returns every series."""
        self._scrape += 1
        jobs: defaultdict[Labels, list[Process]] = defaultdict(list)
        for process in profile.processes:
            jobs[_job_labels(process)].append(process)
        for labels, processes in jobs.items():
            job = self._jobs.setdefault(labels, _Tally())
            running = any(not p.ended and not p.folded for p in processes)
            job.scrapes_since_end = 0 if running else job.scrapes_since_end + 1
        self._follow_new_ranks(profile.processes)
        for labels in self._jobs.keys() - jobs.keys():
            self._close(self._jobs.pop(labels))
        for labels in self._spills.keys() - set(map(_spill_labels, jobs)):
            spill = self._spills.pop(labels)
            self._quota.give_back(spill.uid, spill.held)

        gauges: defaultdict[Labels, _Gauges] = defaultdict(dict)
        # Running jobs come first, so that a finished one cannot take what they need.
        for labels in sorted(jobs, key=lambda labels: self._jobs[labels].scrapes_since_end):
            job = self._jobs[labels]
            if account := job.account or self._open(job, labels, jobs[labels][0].uid):
                self._count(job, account, jobs[labels], gauges[account.labels])
        series = list(self._series(jobs, gauges))
        series += islice(self._quiet_ranks(jobs), max(self._room_after(series), 0))
        series += self._gpus(jobs, self._room_after(series))
        return [*series, *self._splits(series, gauges), *self._node(profile)]

    def _follow_new_ranks(self, processes: Sequence[Process]) -> None:
        """A process that becomes a rank gains a `launch` label. Its earlier calls must not be counted again there."""
        for process in processes:
            before = self._rankless.get(identity(process))
            if before is None or before.labels == process.labels:
                continue
            old, new = self._jobs[_job_labels(before)], self._jobs[_job_labels(process)]
            old.identities -= {identity(process)}
            for measurement in measurements.measure([before], self._limits):
                key = measurement.kind, measurement.source
                if key in old.marks:
                    source, target = old.marks[key], new.marks.setdefault(key, {})
                    for part, value in (measurement.counters | measurement.split).items():
                        source[part] = source.get(part, 0) - value
                        target[part] = target.get(part, 0) + value
        self._rankless = {identity(p): p for p in processes if p.rank is None and not p.ended}

    def _open(self, job: _Tally, labels: Labels, uid: int | None) -> _Account | None:
        """Gives the job an account of its own if there is room, and otherwise a shared one."""
        if job.scrapes_since_end > 1:
            return None  # It has ended, and has given way to a newer job.
        # The spill account is reserved while there is room, so that a burst of launches still counts for its user.
        spill_labels = _spill_labels(labels)
        if spill_labels and spill_labels not in self._spills:
            spill = _Account(spill_labels, uid, shared=True)
            if (reserved := self._reserve(job, spill, self._job_series, Quota.VITAL)) is None:
                return None
            if reserved:
                self._spills[spill_labels] = spill
        account = _Account(labels, uid)
        fits = labels != self._overflow.labels and self._reserve(job, account, self._job_series, Quota.VITAL)
        if fits is not None:
            job.account = account if fits else self._spills.get(spill_labels, self._overflow)
        return job.account

    def _close(self, job: _Tally) -> None:
        if job.account and not job.account.shared:
            self._quota.give_back(job.account.uid, job.account.held)
        job.account = None
        job.marks = {}

    def _reserve(self, job: _Tally, account: _Account, series: int, multiple: int) -> bool | None:
        """Takes series from the quota, or from jobs that finished earlier. None means: ask again at the next scrape."""
        while not self._quota.take(account.uid, series, multiple):
            finished = [
                other
                for other in self._jobs.values()
                if other.scrapes_since_end > job.scrapes_since_end and other.account and not other.account.shared
            ]
            if not finished:
                return False
            oldest = max(finished, key=lambda other: other.scrapes_since_end)
            if oldest.scrapes_since_end == 1:
                # Its final totals have yet to be scraped. That is worth waiting for, but not twice in a row.
                if job.put_off_at == self._scrape - 1:
                    return False
                job.put_off_at = self._scrape
                return None
            self._close(oldest)
        account.held += series
        return True

    def _place(self, job: _Tally, account: _Account, measurement: Measurement) -> Labels | None:
        kind, labels = measurement.kind, measurement.labels
        if account.shared:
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

    def _count(self, job: _Tally, account: _Account, processes: Sequence[Process], gauges: _Gauges) -> None:
        identities = frozenset(identity(p) for p in processes if not p.folded)
        folded = sum(p.folded for p in processes)
        # If totals fall because processes left the profile, counting restarts from the lower totals. Any other fall
        # is a revised estimate or a table read in mid-update, and the rise back must not be counted again.
        dropped = len(job.identities - identities) > folded - job.folded
        job.identities, job.folded = identities, folded

        marks = {}
        for measurement in measurements.measure(processes, self._limits):
            key = measurement.kind, measurement.source
            marks[key] = mark = job.marks.get(key, {})
            place = self._place(job, account, measurement)
            if place is None:
                continue
            counters = account.counters.setdefault(place, {})
            for part, value in measurement.counters.items():
                growth = max(value - mark.get(part, 0), 0)
                counters[part] = counters.get(part, 0) + growth
                mark[part] = mark.get(part, 0) + growth
            if measurement.split:
                split.count(measurement.split, mark, account.splits.setdefault(place, {}))
            if dropped and measurement.kind is not Kind.RANK:
                marks[key] = dict(measurement.counters)
            if measurement.gauges and (place not in gauges or _exceeds(measurement.gauges, gauges[place][1])):
                gauges[place] = (measurement.gauge_labels, measurement.gauges)
        job.marks = marks

    def _accounts(self) -> dict[Labels, _Account]:
        of_jobs = {job.account.labels: job.account for job in self._jobs.values() if job.account}
        return {self._overflow.labels: self._overflow, **self._spills, **of_jobs}

    def _series(
        self, jobs: dict[Labels, list[Process]], gauges: dict[Labels, _Gauges]
    ) -> Iterator[tuple[Labels, Values]]:
        processes: defaultdict[Labels, list[Process]] = defaultdict(list)
        for labels, job in self._jobs.items():
            if job.account:
                processes[job.account.labels] += jobs[labels]
        for labels, account in self._accounts().items():
            for place, counters in account.counters.items():
                yield labels + place, dict(counters)
            for place, (more, values) in gauges[labels].items():
                yield labels + place + more, values
            if processes[labels]:
                yield from ((labels + more, values) for more, values in measurements.job_gauges(processes[labels]))

    def _room_after(self, series: Sequence[tuple[Labels, Values]]) -> int:
        used = sum(metrics.series_in(values, self._limits.bounds_ns) for _, values in series)
        return self._limits.series - _NODE_SERIES - used

    def _quiet_ranks(self, jobs: dict[Labels, list[Process]]) -> Iterator[tuple[Labels, Values]]:
        """No series are held for these. Users take turns, in case there is no room for all."""
        by_user: defaultdict[int | None, list[tuple[Labels, Values]]] = defaultdict(list)
        for labels, job in self._jobs.items():
            if (account := job.account) and not account.shared:
                by_user[account.uid] += ((labels + more, values) for more, values in quiet.rank_gauges(jobs[labels]))
        return filter(None, chain.from_iterable(zip_longest(*by_user.values())))

    def _gpus(self, jobs: dict[Labels, list[Process]], room: int) -> Iterator[tuple[Labels, Values]]:
        """No series are held for these either."""
        by_user: defaultdict[int | None, list[tuple[Labels, gpus.Group]]] = defaultdict(list)
        for labels, job in self._jobs.items():
            if (account := job.account) and not account.shared:
                by_user[account.uid] += ((labels, group) for group in gpus.groups(jobs[labels]))
        left_out = 0
        for labels, group in filter(None, chain.from_iterable(zip_longest(*by_user.values()))):
            if (size := sum(len(values) for _, values in group)) < room:
                room -= size
                yield from ((labels + more, values) for more, values in group)
            else:
                left_out += 1
        if any(by_user.values()):
            yield (("what", "gpu"),), {(metrics.FOLDED, 0): left_out}

    def _splits(
        self, others: Sequence[tuple[Labels, Values]], gauges: dict[Labels, _Gauges]
    ) -> list[tuple[Labels, Values]]:
        # Only a running rank has a gauge.
        splits = [
            split.RankSplit(account.uid, labels, place, counters, ended=place not in gauges[labels])
            for labels, account in self._accounts().items()
            for place, counters in account.splits.items()
        ]
        shown = list(split.fitting(splits, self._room_after(others)))
        return [*shown, ((("what", "split"),), {(metrics.FOLDED, 0): len(splits) - len(shown)})]

    def _node(self, profile: Profile) -> Iterator[tuple[Labels, Values]]:
        for reason, number in profile.lost.items():
            self._lost[reason] = max(number, self._lost.get(reason, 0))
        lost: Counter[str] = Counter()
        for position, (reason, number) in enumerate(self._lost.items(), 1):
            lost[label_value(reason) if position < _LOST_REASONS else OTHER] += number
        for reason, number in lost.items():
            yield (("reason", reason),), {(metrics.LOST, 0): number}

        accounts = [job.account for job in self._jobs.values() if job.account]
        yield (("what", "job"),), {(metrics.FOLDED, 0): sum(account.shared for account in accounts)}
        folded = Counter(place for account in accounts for name, place in account.places.items() if name != place)
        for kind in Kind:
            yield (("what", kind.name.lower()),), {(metrics.FOLDED, 0): folded[kind.other]}
        yield (), {(metrics.NOTES, 0): len(profile.notes), (metrics.START_TIME, 0): profile.start_time * 1e9}
        if profile.max_overhead is not None:
            yield (), {(metrics.BUDGET, 0): profile.max_overhead}


def _job_labels(process: Process) -> Labels:
    return tuple(sorted((name, label_value(value)) for name, value in process.labels.items() if value))


def _spill_labels(labels: Labels) -> Labels:
    """The same user's labels with `launch="other"`. Empty for a job that has no `launch` label."""
    return tuple((name, OTHER if name == LAUNCH else value) for name, value in labels) if LAUNCH in dict(labels) else ()


def _exceeds(gauges: Values, others: Values) -> bool:
    return max(gauges.values()) > max(others.values())
