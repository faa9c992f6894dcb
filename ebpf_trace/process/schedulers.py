"""The table of batch schedulers: how each names a job, in the job's cgroup and in its variables.

A job's ID is written as its scheduler's own tools print it, but in characters that are safe in a label, a regular
expression and a path. So PBS's `12[3].server` and LSF's `12[3]` are `12-3`, and Flux's IDs start with a plain `f`.
"""

import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

NUMBER = r"[1-9][0-9]{0,9}"
SLUID = r"s[0-9A-Z]{13}"
"""The opaque ID by which Slurm names a job's cgroup from 26.05 on."""

_NUMBERED = re.compile(r"(0|[1-9][0-9]{0,11})(?:\[([0-9]{1,10})\]|-([0-9]{1,10}))?(?:\.[A-Za-z][\w.@-]*)?", re.ASCII)
_F58 = re.compile(r"[fƒ]([1-9A-HJ-NP-Za-km-z]{1,11})")
_COMPONENT = re.compile(r"SLURM_JOB_ID_(?:HET|PACK)_GROUP_[0-9]+")


class Scheduler(NamedTuple):
    name: str
    cgroup: re.Pattern[str]
    """Matches the start of the path of a job's cgroup, and has the group `id`.

    It matches only where no user can make a cgroup. A group `manager` is the UID of the account that made
    this one, which must have the scheduler's name.
    """
    claimed_ids: Callable[[Mapping[str, str], str | None], list[str]]
    """The IDs that the variables give a process, the whole job's first. It is also told the ID that is proven."""


def parse_job_id(text: str) -> str | None:
    """The ID of a job of any scheduler, in our spelling. None if the text is no such ID."""
    return text if re.fullmatch(SLUID, text) else next(iter(_numbered(text) or _flux([text])), None)


def claimed_job(environ: Mapping[str, str]) -> str | None:
    return next((job for scheduler in SCHEDULERS for job in scheduler.claimed_ids(environ, None)), None)


def _slurm_ids(environ: Mapping[str, str], proven: str | None) -> list[str]:
    """Each component of a heterogeneous job has an ID and a cgroup of its own, but its tasks get the first one's ID."""
    values = (environ.get(name, "") for name in ("SLURM_JOB_ID", "SLURM_JOBID"))
    first = next((value for value in values if re.fullmatch(NUMBER, value)), None)
    if first is None:
        return []
    return [first, proven] if proven and _is_component(proven, first, environ) else [first]


def _is_component(job: str, first: str, environ: Mapping[str, str]) -> bool:
    size = environ.get("SLURM_HET_SIZE") or environ.get("SLURM_PACK_SIZE", "")
    if not re.fullmatch(NUMBER, size):
        return False
    # Not every release lists the components. Their IDs are consecutive, except in a federation.
    listed = {value for name, value in environ.items() if _COMPONENT.fullmatch(name)}
    return {first, job} <= listed or 0 < int(job) - int(first) < int(size)


def _pbs_ids(environ: Mapping[str, str], _proven: str | None) -> list[str]:
    return _numbered(environ.get("PBS_JOBID", ""))


def _lsf_ids(environ: Mapping[str, str], _proven: str | None) -> list[str]:
    job, index = environ.get("LSB_JOBID", ""), environ.get("LSB_JOBINDEX", "")
    return _numbered(f"{job}[{index}]" if re.fullmatch(NUMBER, index) else job)


def _flux_ids(environ: Mapping[str, str], _proven: str | None) -> list[str]:
    """A batch job is an instance of Flux with jobs of its own, which are like the steps of a Slurm job."""
    path = environ.get("FLUX_JOB_ID_PATH", "").split("/")
    return _flux([*path, environ.get("FLUX_ENCLOSING_ID", ""), environ.get("FLUX_JOB_ID", "")])


def _numbered(text: str) -> list[str]:
    """For an element of a job array, its own ID and then the array's."""
    match = _NUMBERED.fullmatch(text)
    if match is None:
        return []
    index = match[2] or match[3]
    return [f"{match[1]}-{index}", match[1]] if index else [match[1]]


def _flux(texts: list[str]) -> list[str]:
    return [f"f{match[1]}" for match in map(_F58.fullmatch, texts) if match]


def _at_top(pattern: str) -> re.Pattern[str]:
    """From inside a cgroup namespace, a path starts with some "/.."."""
    return re.compile(rf"(?:/\.\.)*{pattern}(?:/|$)")


_ELEMENT = r"(?P<id>[0-9]+(?:\[[0-9]+\])?)(?:\.[^/]+)?"

SLURM = Scheduler(
    "Slurm",
    _at_top(
        r"(?:/slurm(?:_[^/]+)?/uid_[0-9]+|(?:/[^/]+\.slice)*/(?:[^/]+_)?slurmstepd\.scope)"
        rf"/(?:job_)?(?P<id>(?<=job_){NUMBER}|{SLUID})"
    ),
    _slurm_ids,
)
# PBS has jobid/12[3].server in version 1. In version 2 it has jobs/12.4, which does not tell an array from a job.
PBS = Scheduler("PBS", _at_top(rf"/(?:pbs_jobs|pbspro)\.service/job(?:id|s)/{_ELEMENT}"), _pbs_ids)
LSF = Scheduler("LSF", _at_top(rf"/lsf/[^/]+/job\.{_ELEMENT}"), _lsf_ids)
FLUX = Scheduler(
    "Flux",
    _at_top(
        r"/user\.slice/user-(?P<manager>[0-9]{1,9})\.slice/user@(?P=manager)\.service(?:/app\.slice)?"
        r"/imp-shell-[0-9]+-(?P<id>f[0-9A-Za-z]+)\.service"
    ),
    _flux_ids,
)

SCHEDULERS = (SLURM, PBS, LSF, FLUX)
"""Outermost first: Flux often runs inside another's job, and Slurm can set PBS's variables for old scripts."""
