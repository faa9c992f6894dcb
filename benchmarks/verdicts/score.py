"""Compares a job's findings with its truth, and sums the results up."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from benchmarks.verdicts.cost import Clock
from benchmarks.verdicts.jobs import KINDS, Job
from ebpf_trace.profile.model import Finding

COSTLY = 0.10
"""A fault counts towards the target if it costs this share of the run."""
RIGHT_AT_LEAST = 0.95
FALSE_AT_MOST = 0.01

_HANGS = frozenset({"stuck", "deadlock", "mismatch"})
_VERDICTS = _HANGS | {"straggler", "imbalance", "omp_imbalance", "omp_barriers", "omp_locks", "omp_serial"}
_UNEVEN_THREADS = frozenset({"omp_imbalance", "omp_barriers"})
_OPENMP_KINDS = {"uneven": _UNEVEN_THREADS, "turns": _UNEVEN_THREADS, "locks": {"omp_locks"}, "serial": {"omp_serial"}}
_DEADLOCKS = frozenset({"receives", "crossed", "requests", "wildcards", "hot"})


@dataclass(frozen=True, slots=True)
class Result:
    job: Job
    clock: Clock
    findings: Sequence[Finding]

    @property
    def verdicts(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.kind in _VERDICTS]

    @property
    def counts(self) -> bool:
        """Whether a target covers the job."""
        return self.job.family in ("healthy", "hang") or self.clock.cost >= COSTLY

    @property
    def found(self) -> bool:
        """Whether a finding is of the right kind."""
        return any(finding.kind in self._kinds for finding in self.verdicts)

    @property
    def who(self) -> bool:
        return any(map(self._names_the_ranks, self.verdicts))

    @property
    def wrong(self) -> bool:
        """Whether a sentence says what is not so. One that gives no cause is not wrong, but is not right either."""
        if self.job.family == "hang":
            return any(finding.kind not in _HANGS for finding in self.verdicts)
        return not all(self._names_the_ranks(each) and each.cause in (None, self.job.cause) for each in self.verdicts)

    @property
    def right(self) -> bool:
        """Whether the job meets its target."""
        family = self.job.family
        if family == "healthy":
            return not self.verdicts
        if family == "hang":
            return self.found
        why = family == "openmp" or any(finding.cause == self.job.cause for finding in self.verdicts)
        return self.who and why and not self.wrong

    @property
    def remark(self) -> str | None:
        """What is amiss, if anything. Only a "miss" counts against a target."""
        if self.counts and not self.right:
            return "miss"
        if self.wrong:
            return "wrong sentence"
        return "found, but not explained" if self.job.family == "hang" and not self.who else None

    @property
    def _kinds(self) -> set[str]:
        family = self.job.family
        return set(_HANGS if family == "hang" else _OPENMP_KINDS[self.job.fault] if family == "openmp" else {family})

    def _names_the_ranks(self, finding: Finding) -> bool:
        job, ranks = self.job, set(finding.ranks)
        if finding.kind not in self._kinds:
            return False
        if job.family != "hang":
            return job.family == "openmp" or ranks == set(job.late)
        if job.fault in ("mismatch", "skipped"):
            # Of two ranks that disagree, neither is the odd one.
            return finding.kind == "mismatch" and (
                ranks == set(job.late) or (job.ranks == 2 and set(job.late) <= ranks)
            )
        if job.fault in _DEADLOCKS:
            return finding.kind == "deadlock" and set(job.late) <= ranks
        return True

    def __str__(self) -> str:
        clock = self.clock
        measured = f"; the fault cost {clock.cost:.0%} of {clock.run_s:.1f} s" * (self.job.fault != "none")
        measured += f"; other uneven work cost {clock.unplanted:.0%}"
        said = [f"{each.kind} {list(each.ranks)} {each.cause or ''}: {each.text}" for each in self.verdicts]
        truth = f"Seed {self.job.seed}, {self.remark or 'fine'}: {self.job}{measured * bool(clock.run_s)}"
        return "\n    ".join([truth, *(said or ["No verdict."])])


@dataclass(frozen=True, slots=True)
class Target:
    name: str
    right: int
    of: int
    at_least: float

    @property
    def met(self) -> bool:
        return self.right >= self.at_least * self.of - 1e-9

    def __str__(self) -> str:
        if not self.of:
            return f"{self.name}: no such job"
        figure = f"{self.right} of {self.of} ({self.right / self.of:.1%})"
        return f"{self.name}: {figure}. Target {self.at_least:.0%}: {'met' if self.met else 'MISSED'}"


def targets(results: Sequence[Result]) -> list[Target]:
    def target(name: str, families: Sequence[str], at_least: float) -> Target:
        counted = [result for result in results if result.counts and result.job.family in families]
        return Target(name, sum(result.right for result in counted), len(counted), at_least)

    slow = ("straggler", "imbalance", "openmp")
    return [
        target(f"Who and why right, where the fault costs {COSTLY:.0%} or more", slow, RIGHT_AT_LEAST),
        target("Hangs found", ("hang",), 1),
        target("Healthy jobs with no verdict", ("healthy",), 1 - FALSE_AT_MOST),
    ]


def tables(results: Sequence[Result]) -> Iterator[str]:
    """Markdown, a line at a time."""
    yield from _table("Kind", results, lambda job: job.kind, KINDS.index)
    slow = [result for result in results if result.job.family in ("straggler", "imbalance")]
    yield from _table("Cause", slow, lambda job: job.cause)
    yield from _table("Pattern", results, lambda job: job.pattern)
    yield from _table("Library", results, lambda job: job.library)
    yield from _table("Mode", results, lambda job: job.mode)


def _table(title: str, results: Sequence[Result], label: Callable[[Job], str], order: Callable = str) -> Iterator[str]:
    if not results:
        return
    headings = ("Jobs", "Counted", "Right", "Found", "Who", "Wrong")
    rows = [(title, *headings), ("-" * 22, *("-" * 6 + ":" for _ in headings))]
    for name in sorted({label(result.job) for result in results}, key=order):
        group = [result for result in results if label(result.job) == name]
        counted = [result for result in group if result.counts]
        faulty = [result for result in counted if result.job.family != "healthy"]
        named = (sum(each.found for each in faulty), sum(each.who for each in faulty)) if faulty else ("", "")
        right, wrong = sum(each.right for each in counted), sum(each.wrong for each in group)
        rows.append((name, len(group), len(counted), right, *named, wrong))
    for name, *cells in rows:
        yield f"| {name:22} | " + " | ".join(f"{cell:>7}" for cell in cells) + " |"
    yield ""
