"""The node exporter's life: it notices jobs come and go, saves their profiles, and forgets them in time."""

import os
import queue
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from ebpf_trace.analysis.findings import with_findings
from ebpf_trace.analysis.ranks import notes_on_ranks
from ebpf_trace.cluster.shelf import Shelf
from ebpf_trace.cluster.watch import Node
from ebpf_trace.errors import TraceError
from ebpf_trace.linux.syscall import trim_heap
from ebpf_trace.process.owner import batch_jobs
from ebpf_trace.profile.labels import LAUNCH
from ebpf_trace.profile.model import Profile
from ebpf_trace.tracing import notes
from ebpf_trace.tracing.jobs import JobLabels
from ebpf_trace.tracing.settings import Settings
from ebpf_trace.tracing.tracer import Tracer

_TICK_S = 1.0
_NEVER_HELD = "The node exporter stops no process, so it misses the calls that come before its probes are on."


@dataclass(slots=True)
class _Seen:
    """What the exporter remembers of one job."""

    start_time: float
    quiet_since: float | None = None
    """When it was first seen with no traced process. A later step may follow."""
    path: Path | None = None
    """Where its profile is saved."""


class Exporter:
    def __init__(
        self, settings: Settings, node: Node, keep_s: float, shelf: Shelf | None, say: Callable[[str], None]
    ) -> None:
        self._settings = settings
        self._keep_s = keep_s
        self._shelf = shelf
        self._say = say
        self._news: queue.SimpleQueue[set[JobLabels] | None] = queue.SimpleQueue()
        self._jobs: dict[JobLabels, _Seen] = {}
        self._said: list[str] = []
        self._still_reading = False
        self.tracer = Tracer(settings, node, changed=lambda: self._news.put(self._running()), inspector=node.inspector)

    def start(self) -> None:
        self.tracer.start()
        self._still_reading = self.tracer.unread
        if self._still_reading:
            self._say("Some processes' files are still being read. Each of them is traced once its files have been.")

    def ask_to_stop(self) -> None:
        """Any thread may call it."""
        self._news.put(None)

    def run(self) -> None:
        """Runs until it is asked to stop, or the tracer fails. With no job to mind, it never wakes."""
        due = 0.0
        while not self.tracer.finished:
            self._log_notes()
            if self._still_reading and not self.tracer.unread:
                self._still_reading = False
                self._say("The files of every process that was there at the start have been read.")
            with suppress(queue.Empty):
                ticks = self._jobs or self._still_reading
                running = self._news.get(timeout=max(due - time.monotonic(), 0) if ticks else None)
                if running is None:
                    return
                self._note_running(running)
            if time.monotonic() >= due:
                self._sweep()
                due = time.monotonic() + _TICK_S

    def stop(self) -> None:
        """Saves what has been seen of the jobs that still run."""
        profile = self.tracer.stop()
        self.tracer.await_gone()
        self._note_running(set(map(JobLabels.of, profile.processes)) - self._jobs.keys())
        self._save([job for job, seen in self._jobs.items() if seen.quiet_since is None], lambda: profile)
        if self.tracer.failure:
            raise self.tracer.failure

    def _running(self) -> set[JobLabels]:
        return set(map(JobLabels.of, self.tracer.running()))

    def _note_running(self, jobs: set[JobLabels]) -> None:
        for job in jobs:
            self._jobs.setdefault(job, _Seen(time.time())).quiet_since = None

    def _sweep(self) -> None:
        now, running = time.monotonic(), self._running()
        quiet = {job: seen for job, seen in self._jobs.items() if job not in running}
        old = [job for job, seen in quiet.items() if seen.quiet_since and now - seen.quiet_since > self._keep_s]
        ended = [job for job, seen in quiet.items() if seen.quiet_since is None]
        self._save(ended, self.tracer.measured)
        # A batch job that is between two steps has not finished.
        alive = batch_jobs() if any("slurm_job" in dict(job.labels) for job in old) else set()
        finished = {job for job in old if dict(job.labels).get("slurm_job") not in alive}
        for job in (*ended, *old):
            self._jobs[job].quiet_since = now
        if finished:
            self.tracer.forget(finished)
            self._jobs = {job: seen for job, seen in self._jobs.items() if job not in finished}
            trim_heap()

    def _save(self, jobs: list[JobLabels], node_profile: Callable[[], Profile]) -> None:
        if not self._shelf or not jobs:
            return
        node = node_profile()
        for job in jobs:
            seen = self._jobs[job]
            try:
                if (profile := self._profile_of(job, node)).processes:
                    seen.path = seen.path or self._shelf.place_for(job.uid, dict(job.labels))
                    self._shelf.put(seen.path, job.uid, profile)
            except TraceError as error:
                self._say(error.cause)
            except Exception as error:  # One job's numbers must not cost the others their exporter.
                self._say(f"a profile of uid {job.uid} could not be saved ({type(error).__name__}: {error})")

    def _profile_of(self, job: JobLabels, node: Profile) -> Profile:
        """It has only the job's own notes and losses. The node's name other users' programs, and go to the log."""
        labels = dict(job.labels)
        processes = tuple(process for process in node.processes if JobLabels.of(process) == job)
        sizes = {process.world_size for process in processes if process.world_size}
        lost = self.tracer.lost_by(job)
        kinds = (("job", "slurm_job"), ("pod", "pod"), ("job", LAUNCH))
        names = (f"{kind} {labels[key]}" for kind, key in kinds if key in labels)
        profile = replace(
            node,
            run_id=os.urandom(8).hex(),
            target=next(names, f"processes of {labels.get('user')}"),
            start_time=self._jobs[job].start_time,
            job=labels.get("slurm_job"),
            world_size=sizes.pop() if len(sizes) == 1 else None,
            processes=processes,
            lost=lost,
            notes=(
                _NEVER_HELD,
                *self.tracer.notes.about(job),
                *notes_on_ranks(processes),
                *notes.of_markers(processes),
                *notes.of_losses(lost, self._settings.limits, shared_node=True),
            ),
        )
        return with_findings(profile)

    def _log_notes(self) -> None:
        said, self._said = self._said, list(self.tracer.notes)
        for note in self._said:
            if note not in said:
                self._say(note)
