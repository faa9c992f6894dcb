"""A rank that sleeps until its data loader has a batch is late because of what the loader's workers do."""

from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from ebpf_trace.analysis import account
from ebpf_trace.analysis.culprit import Culprit, named
from ebpf_trace.analysis.efficiency import Waiting
from ebpf_trace.analysis.shares import MOST_COMPARED
from ebpf_trace.catalog.roles import loaders
from ebpf_trace.profile import sums
from ebpf_trace.profile.model import Process
from ebpf_trace.profile.stacks import Frame

_MOST = 0.6
"""A loader, and what its workers do, is named if it has this share of the time in question."""
_BUSY = 0.5
"""Workers that are busy for this share of their time set the loader's pace."""
AS_BUSY = 0.25
"""A smaller difference between two ranks' workers may be chance, as looks are few."""
_FEWEST_SAMPLES = 15
_VERBS = {
    "user": ("computes", "compute"),
    "kernel": ("computes", "compute"),
    "io": ("waits for I/O", "wait for I/O"),
    "sleep": ("sleeps", "sleep"),
    "preempted": ("waits for a CPU", "wait for a CPU"),
    "throttled": ("is stopped by a CPU quota", "are stopped by a CPU quota"),
}
_WITHOUT_PLACE = ("preempted", "throttled")


class _Activity(NamedTuple):
    verbs: tuple[str, str]
    frame: Frame | None


class LoaderWait(NamedTuple):
    text: str
    """Such as "it waits for its DataLoader (a.py:26), whose worker sleeps in `__getitem__` (a.py:20)"."""
    cure: str
    most_cost: float
    """With a faster loader in the late ranks, the job would still wait for the others' loaders."""


def waits_for_loader(
    late: Sequence[Waiting], others: Sequence[Waiting], found: Culprit | None, extra: float, plural: bool
) -> LoaderWait | None:
    """None unless the late ranks' `extra` share of sleep is in a loader. `found` is where looks have placed it."""
    sleepers, peers = ([wait.process for wait in part[:MOST_COMPARED]] for part in (late, others))
    workers, typical = ([each for wait in part[:MOST_COMPARED] for each in wait.helpers] for part in (late, others))
    if not (loader := _loader_at(sleepers, found.frame) if found else _loader_by_region(sleepers, peers, extra)):
        return None
    own, usual = (sum(_shares(each).values()) for each in (workers, typical))
    most_cost = max(1 - usual / own, 0) if own >= _BUSY else 1
    is_shared = most_cost <= AS_BUSY
    clause = _clause(loader, found.frame if found else None, workers, () if is_shared else typical, plural)
    cure = "The other ranks' workers are about as busy, so every rank needs a faster loader." * is_shared
    return LoaderWait(f"{'they' if plural else 'it'} {clause}", cure, most_cost)


def loader_clause(sleepers: Sequence[Process], frame: Frame, workers: Sequence[Process]) -> str | None:
    """The text for one host that sleeps at `frame`, without its subject."""
    loader = _loader_at(sleepers, frame)
    return loader and _clause(loader, frame, workers, (), plural=False)


def _loader_at(sleepers: Sequence[Process], frame: Frame) -> str | None:
    rows = (row for row in account.stacks_of(sleepers[:MOST_COMPARED]) if row.state == "sleep")
    times_ns = sums.by_key((_loader(row.frames), row.time_ns) for row in rows if row.charged == frame)
    loader = max(times_ns, key=times_ns.__getitem__, default=None)
    return loader if loader and times_ns[loader] >= _MOST * sum(times_ns.values()) else None


def _loader_by_region(late: Sequence[Process], others: Sequence[Process], extra: float) -> str | None:
    """A loader marks each fetch as a region that has its name. That is timed, however few the looks are."""

    def share(processes: Sequence[Process], loader: str) -> float:
        return fmean(
            max((row.total_ns for row in each.regions if loader in row.name), default=0) / max(each.observed_ns, 1)
            for each in processes
        )

    return next((name for name in loaders().values() if share(late, name) - share(others, name) >= _MOST * extra), None)


def _clause(
    loader: str, frame: Frame | None, workers: Sequence[Process], typical: Sequence[Process], plural: bool
) -> str:
    """It names what `workers` do more of than the `typical` ones, if there are any."""
    place = f" ({frame.place})" if frame and frame.place else ""
    text = f"wait for their {loader}s{place}" if plural else f"waits for its {loader}{place}"
    if not (activity := _extra_activity(workers, typical)):
        return text
    many = plural or sum(_is_in_loader(each) for each in workers) > 1
    where = f" in {named(activity.frame)}" if activity.frame else ""
    return f"{text}, whose worker{'s' * many} {activity.verbs[many]}{where}"


def _loader(frames: Sequence[Frame]) -> str | None:
    """The loader that the program's innermost function has called."""
    for frame in reversed(frames):
        if frame.own or frame.module in loaders():
            return loaders().get(frame.module)
    return None


def _is_in_loader(helper: Process) -> bool:
    """A rank has other helpers too, such as multiprocessing's resource tracker. They sleep in code that is not its."""
    return any(row.state != "sleep" or (row.charged and row.charged.own) for row in helper.stacks or ())


def _extra_activity(workers: Sequence[Process], typical: Sequence[Process]) -> _Activity | None:
    own, usual = _shares(workers), _shares(typical)
    extras = {key: share - usual.get(key, 0) for key, share in own.items()}
    by_verbs = sums.by_key((key.verbs, extra) for key, extra in extras.items())
    verbs = max(by_verbs, key=by_verbs.__getitem__, default=None)
    if not verbs or by_verbs[verbs] <= _MOST * sum(max(extra, 0) for extra in by_verbs.values()):
        return None
    lines = {key.frame: extra for key, extra in extras.items() if key.verbs == verbs and key.frame}
    functions = sums.by_key((frame[:2], extra) for frame, extra in lines.items())
    function = max(functions, key=functions.__getitem__, default=None)
    if not function or functions[function] < _MOST * by_verbs[verbs]:
        return _Activity(verbs, None)
    return _Activity(
        verbs, account.main_line({frame: extra for frame, extra in lines.items() if frame[:2] == function})
    )


def _shares(helpers: Sequence[Process]) -> dict[_Activity, float]:
    """Of the workers' time. Sleep outside the program's own code is the wait for the next order, and is left out."""
    workers = list(filter(_is_in_loader, helpers))
    splits = list(filter(None, map(account.split, workers)))
    if sum(split.samples for split in splits) < _FEWEST_SAMPLES:
        return {}
    window_ns, found = sum(split.window_ns for split in splits), []
    for row in (row for row in account.stacks_of(workers) if not row.is_background):
        frame = row.charged if row.charged and row.charged.own and row.state not in _WITHOUT_PLACE else None
        if row.state in _VERBS and (frame or row.state != "sleep"):
            found.append((_Activity(_VERBS[row.state], frame), row.time_ns / window_ns))
    return sums.by_key(found)
