"""The node exporter's life: it notices jobs come and go, saves their profiles, and forgets them in time."""

import os
import queue
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from ebpf_trace.analysis.findings import with_findings
from ebpf_trace.cluster.shelf import Shelf
from ebpf_trace.cluster.watch import Node
from ebpf_trace.errors import TraceError
from ebpf_trace.process.owner import slurm_jobs
from ebpf_trace.profile.model import Process, Profile
from ebpf_trace.tracing import notes
from ebpf_trace.tracing.settings import Settings
from ebpf_trace.tracing.tracer import Tracer

_TICK_S = 1.0
_NEVER_HELD = "The node exporter stops no process, so it misses the calls that come before its probes are on."


class _Owner(NamedTuple):
    """With the uid, as a job's ID may be forged."""

    uid: int
    labels: frozenset[tuple[str, str]]

    @classmethod
    def of(cls, process: Process) -> "_Owner":
        return cls(process.uid or 0, frozenset(process.labels.items()))


@dataclass(slots=True)
class _Job:
    start_time: float
    lost_before: Mapping[str, int]
    quiet_since: float | None = None
    """When it was first seen with no traced process. A later step may follow."""
    place: Path | None = None


class Exporter:
    def __init__(
        self, settings: Settings, node: Node, keep_s: float, shelf: Shelf | None, say: Callable[[str], None]
    ) -> None:
        self._settings = replace(settings, fair_share=True)
        self._keep_s = keep_s
        self._shelf = shelf
        self._say = say
        self._news: queue.SimpleQueue[set[_Owner] | None] = queue.SimpleQueue()
        self._jobs: dict[_Owner, _Job] = {}
        self._lost: Mapping[str, int] = {}
        self._said: list[str] = []
        self.tracer = Tracer(self._settings, node, changed=lambda: self._news.put(self._running()), files=node.files)

    def ask_to_stop(self) -> None:
        """Any thread may call it."""
        self._news.put(None)

    def totals(self) -> Profile:
        return self._noting_losses(self.tracer.totals())

    def _noting_losses(self, profile: Profile) -> Profile:
        self._lost = profile.lost
        return profile

    def run(self) -> None:
        """Until it is asked to stop, or the tracer fails. With no job to mind, it never wakes."""
        due = 0.0
        while not self.tracer.finished:
            self._log_notes()
            with suppress(queue.Empty):
                owners = self._news.get(timeout=max(due - time.monotonic(), 0) if self._jobs else None)
                if owners is None:
                    return
                self._note_running(owners)
            if time.monotonic() >= due:
                self._sweep()
                due = time.monotonic() + _TICK_S

    def stop(self) -> None:
        """Saves what has been seen of the jobs that still run."""
        profile = self.tracer.stop()
        self._note_running({_Owner.of(process) for process in profile.processes} - self._jobs.keys())
        self._save([owner for owner, job in self._jobs.items() if job.quiet_since is None], lambda: profile)
        if self.tracer.failure:
            raise self.tracer.failure

    def _running(self) -> set[_Owner]:
        return {_Owner.of(member.identity) for member in self.tracer.members() if member.traced}

    def _note_running(self, owners: set[_Owner]) -> None:
        for owner in owners:
            self._jobs.setdefault(owner, _Job(time.time(), self._lost)).quiet_since = None

    def _sweep(self) -> None:
        now, running = time.monotonic(), self._running()
        quiet = {owner: job for owner, job in self._jobs.items() if owner not in running}
        old = [owner for owner, job in quiet.items() if job.quiet_since and now - job.quiet_since > self._keep_s]
        ended = [owner for owner, job in quiet.items() if job.quiet_since is None]
        self._save(ended, lambda: self._noting_losses(self.tracer.measured()))
        # A Slurm job that is between two steps has not finished.
        alive = slurm_jobs() if any("slurm_job" in dict(owner.labels) for owner in old) else set()
        finished = {owner for owner in old if dict(owner.labels).get("slurm_job") not in alive}
        for owner in (*ended, *old):
            self._jobs[owner].quiet_since = now
        if finished:
            self.tracer.forget(lambda process: _Owner.of(process) in finished)
            self._jobs = {owner: job for owner, job in self._jobs.items() if owner not in finished}

    def _save(self, owners: list[_Owner], snapshot: Callable[[], Profile]) -> None:
        if not self._shelf or not owners:
            return
        node = snapshot()
        for owner in owners:
            job, profile = self._jobs[owner], self._profile_of(owner, node)
            if not profile.processes:
                continue
            try:
                job.place = job.place or self._shelf.place_for(owner.uid, dict(owner.labels))
                self._shelf.put(job.place, owner.uid, profile)
            except TraceError as error:
                self._say(error.cause)

    def _profile_of(self, owner: _Owner, node: Profile) -> Profile:
        """The tracer's own notes name other users' programs and files, so they go to the log instead."""
        job, labels = self._jobs[owner], dict(owner.labels)
        processes = tuple(process for process in node.processes if _Owner.of(process) == owner)
        sizes = {process.world_size for process in processes if process.world_size}
        lost = {reason: number - job.lost_before.get(reason, 0) for reason, number in node.lost.items()}
        names = (f"{kind} {labels[key]}" for kind, key in (("job", "slurm_job"), ("pod", "pod")) if key in labels)
        profile = replace(
            node,
            run_id=os.urandom(8).hex(),
            target=next(names, f"processes of {labels.get('user')}"),
            start_time=job.start_time,
            job=labels.get("slurm_job"),
            world_size=sizes.pop() if len(sizes) == 1 else None,
            processes=processes,
            lost=lost,
            notes=(_NEVER_HELD, *notes.of_losses(lost, self._settings.limits)),
        )
        return with_findings(profile)

    def _log_notes(self) -> None:
        said, self._said = self._said, list(self.tracer.notes)
        for note in self._said:
            if note not in said:
                self._say(note)
