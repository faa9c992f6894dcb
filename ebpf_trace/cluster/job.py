"""A whole job as one profile, read from the Prometheus that scrapes its nodes."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from statistics import fmean

from ebpf_trace.analysis.efficiency import START_AND_END
from ebpf_trace.analysis.findings import with_findings
from ebpf_trace.catalog.gpu import gpu_runtime
from ebpf_trace.catalog.roles import Role, with_role
from ebpf_trace.cluster import nodes
from ebpf_trace.cluster.gpus import read_gpus, with_collectives, with_gpus
from ebpf_trace.cluster.query import Prometheus, matchers
from ebpf_trace.cluster.series import JobSeries, RankSplit
from ebpf_trace.errors import TraceError
from ebpf_trace.profile.labels import LAUNCH, LAUNCH_ID
from ebpf_trace.profile.merge import coverage
from ebpf_trace.profile.model import Finding, FunctionRow, Process, Profile
from ebpf_trace.profile.sums import best_ns
from ebpf_trace.text import printable

WINDOW_S = 300
"""The straggler, its cause and the efficiency are judged on this much of the recent past."""

_COARSE = "Percentiles come from the exporters' buckets. Those of `serve` put them within a factor of about two."


class JobReader:
    def __init__(self, server: Prometheus, job: str, user: str | None = None) -> None:
        self._server = server
        self._job = job
        self._label = {LAUNCH if LAUNCH_ID.fullmatch(job) else "slurm_job": job}
        self._user = user
        self._namesakes: list[str] = []
        self._last: Profile | None = None
        self._scraped: dict[str, float] = {}
        self._silent: Collection[str] = ()

    def snapshot(self) -> Profile:
        """Returns the job's profile.

        It returns the previous one until every node has been scraped again, so that a rate between two profiles covers
        all nodes.
        """
        self._server.take_warning()  # That of a snapshot that failed.
        at = self._server.now()
        if self._user is None:
            self._user = self._main_user(at)
        selected = matchers(**self._label, user=self._user)
        scraped = self._server.by("instance", f"timestamp(ebpf_trace_processes{{{selected}}})", at)
        silent = nodes.silent_in_job(self._server, selected, at)
        if not scraped:
            raise TraceError(_silence(silent)) if silent else self._unknown()
        renewed = all(time > self._scraped.get(instance, 0) for instance, time in scraped.items())
        if not self._last or renewed or silent != self._silent:
            self._last = self._read(JobSeries(self._server, selected, at), fmean(scraped.values()), silent)
            if warning := self._server.take_warning():
                self._last = _partial(self._last, warning)
            self._scraped, self._silent = scraped, silent
        return self._last

    def _main_user(self, at: float) -> str:
        """Picks the user with the most processes in the job.

        Anybody can claim a job's ID in the environment, so the series of different users are never added.
        """
        seen = f"max_over_time(ebpf_trace_processes{{{matchers(**self._label)}}}[{nodes.MEMORY}])"
        processes = self._server.by("user", f"sum by (user) ({seen})", at)
        if not processes:
            raise self._unknown()
        user, *self._namesakes = sorted(processes, key=lambda user: (-processes[user], user))
        return user

    def _unknown(self) -> TraceError:
        whose = f" of {self._user}" if self._user else ""
        if warning := self._server.take_warning():
            return TraceError(f"{warning} Job {self._job}{whose} is not in that part.")
        return TraceError(
            f"No node reports job {self._job}{whose}: it has ended, or has called no traced library yet.",
            "Leave out --job to list the jobs that are running.",
        )

    def _read(self, series: JobSeries, end_time: float, silent: Collection[str]) -> Profile:
        ranks, rest = _ranks_and_rest(series)
        functions = tuple(series.functions())
        whole = replace(
            rest, functions=functions, kernels=tuple(series.kernels()), regions=tuple(series.regions(functions))
        )
        gpus = read_gpus(series, WINDOW_S)
        longest_ns = max(process.observed_ns for process in ranks or [rest])
        budget = f"max({series.of_its_nodes('ebpf_trace_max_overhead_ratio')})"
        profile = Profile(
            run_id=f"prometheus-{self._job}",
            host=None,
            target=printable(f"job {self._job} of {self._user}"),
            start_time=end_time - longest_ns / 1e9,
            end_time=end_time,
            job=self._job,
            max_overhead=self._server.by("", budget, series.at).get(""),
            processes=(*(replace(process, neighbours=(), communicators=()) for process in ranks), whole),
            lost=series.lost(longest_ns / 1e9),
            notes=tuple(self._notes(series)),
        )
        profile = replace(profile, processes=with_gpus(profile.processes, gpus))
        recent = with_gpus(_with_past(series, [*_recently(series, ranks), rest]), gpus)
        judged = with_findings(replace(profile, processes=with_collectives(recent, functions)))
        findings = []
        if silent:
            findings.append(Finding("silent", _silence(silent)))
        elif coverage(profile) and (others := nodes.silent(self._server)):
            text = f"The missing ranks may be on a node that does not answer: {nodes.in_words(others)}."
            findings.append(Finding("silent", printable(text)))
        findings += [_with_function(finding, functions) for finding in judged.findings]
        return replace(profile, findings=(*findings, *_gpu_errors(functions)), efficiency=judged.efficiency)

    def _notes(self, series: JobSeries) -> Iterator[str]:
        if series.largest("processes") == 0:
            yield "None of the job's traced processes is running: it has ended, or is between two steps."
        changed = series.of_its_nodes(f"changes(ebpf_trace_start_time_seconds[{nodes.MEMORY}]) > 0")
        if restarted := self._server.by("instance", changed, series.at):
            yield printable(f"The exporter was restarted on {nodes.in_words(restarted)}. Totals there begin then.")
        if self._namesakes:
            yield printable(f"Processes of {', '.join(self._namesakes)} also carry this job's ID. --user shows those.")
        yield _COARSE


def _partial(profile: Profile, warning: str) -> Profile:
    """Marks every row, as the warning does not say which series are missing."""
    processes = tuple(
        replace(process, functions=tuple(replace(row, exact=False) for row in process.functions))
        for process in profile.processes
    )
    finding = Finding("partial", f"{warning} Totals may be too low, and the other findings may lack some ranks.")
    return replace(profile, processes=processes, findings=(finding, *profile.findings))


def _silence(instances: Collection[str]) -> str:
    return printable(f"No answer from {nodes.in_words(instances)}: the job's processes there are not seen.")


def _ranks_and_rest(series: JobSeries) -> tuple[list[Process], Process]:
    """The ranks in order, and one entry for all other processes."""
    world_size = series.largest("world_size")
    ranks: dict[int, Process] = {}
    others = []
    splits = series.splits()
    # A later step of the job may have the same rank on another node.
    for process in sorted(series.ranks(), key=lambda process: process.ended):
        if process.rank is None or process.rank in ranks:
            others.append(process)
        else:
            ranks[process.rank] = _with_split(
                replace(process, world_size=round(world_size) if world_size else None), splits
            )
    rest = Process(
        pid=None,
        comm="?",
        observed_ns=sum(process.observed_ns for process in others),
        in_flight=tuple(call for process in others for call in process.in_flight),
        quiet_ns=max((each.quiet_ns for each in others if each.in_flight and each.quiet_ns is not None), default=None),
        overhead=series.largest("estimated_overhead_ratio"),
    )
    return [ranks[rank] for rank in sorted(ranks)], rest


def _with_split(process: Process, splits: Mapping[tuple[str, int | None], RankSplit]) -> Process:
    split = splits.get((process.host or "", process.rank), RankSplit())
    return replace(process, thread_times=split.thread_times, neighbours=split.neighbours)


def _recently(series: JobSeries, ranks: Sequence[Process]) -> Sequence[Process]:
    """Restates each rank's waiting and split over the same last minutes. An ended job is judged on its whole run."""
    running_ns = [process.observed_ns for process in ranks if not process.ended]
    if not running_ns:
        return ranks
    window_ns = min(max(running_ns), WINDOW_S * 10**9)
    shares, splits = series.recent_waiting(f"{WINDOW_S}s"), series.splits(f"{WINDOW_S}s")

    def recent(process: Process) -> Process:
        share = None if process.ended else shares.get((process.host or "", process.rank))
        waiting_ns = None if share is None else round(share * window_ns)
        return _with_split(replace(process, observed_ns=window_ns, stated_waiting_ns=waiting_ns), splits)

    return list(map(recent, ranks))


def _with_past(series: JobSeries, processes: Sequence[Process]) -> tuple[Process, ...]:
    """Gives each process the job's longest earlier call of the functions that it is in.

    A call is not stuck until it is much longer than earlier ones. Prometheus has their times only for the whole job.
    """
    longest = {row.name: row for row in series.longest_calls()} if any(p.in_flight for p in processes) else {}
    return tuple(
        replace(process, functions=tuple(longest[call.name] for call in process.in_flight if call.name in longest))
        for process in processes
    )


def _with_function(finding: Finding, functions: Sequence[FunctionRow]) -> Finding:
    """Adds the job's most-waited-in function to a finding on lateness. Prometheus has that for no single rank."""
    waits = [row for row in functions if row.lib in with_role(Role.RANKS) and row.name not in START_AND_END]
    if finding.kind not in ("straggler", "imbalance") or not waits:
        return finding
    return replace(finding, text=f"{finding.text} The job waits longest in {printable(max(waits, key=best_ns).name)}.")


def _gpu_errors(functions: Sequence[FunctionRow]) -> Iterator[Finding]:
    """Error codes are not exported, so harmless errors are told apart by the function's name, as the alert does."""
    platforms = defaultdict(list)
    for row in sorted(functions, key=lambda row: -(row.errors or 0)):
        if row.errors and row.lib in with_role(Role.GPU_RUNTIME):
            runtime = gpu_runtime(row.lib)
            if row.name not in runtime.harmless_without_codes:
                platforms[runtime.platform].append(row)
    for platform, failing in platforms.items():
        named = ", ".join(f"{row.name} ({row.errors:,})" for row in failing[:3])
        more = f" and {len(failing) - 3:,} more functions" if len(failing) > 3 else ""
        yield Finding("cuda_errors", printable(f"{platform} calls fail: {named}{more}."))
