"""Finds a process's owner: its user, and its Slurm job or Kubernetes pod."""

import pwd
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from ebpf_trace.linux import procfs
from ebpf_trace.process.handle import Gone, ProcessHandle, Unreadable
from ebpf_trace.text import printable

POD_LOGS = Path("/var/log/pods")
"""Where the kubelet keeps a folder NAMESPACE_POD_UID for each pod."""

_NUMBER = r"[1-9][0-9]{0,9}"
_SLUID = r"s[0-9A-Z]{13}"  # The opaque ID by which Slurm names a job's cgroup from 26.05 on.
JOB_ID = re.compile(f"{_NUMBER}|{_SLUID}")

# These patterns match only at the top of a hierarchy, where only root makes cgroups. Below a delegated cgroup, a user
# could create any name. From inside a cgroup namespace, a path starts with some "/..".
_SLURM_CGROUP = re.compile(
    r"(?:/\.\.)*"
    r"(?:/slurm(?:_[^/]+)?/uid_[0-9]+|(?:/[^/]+\.slice)*/(?:[^/]+_)?slurmstepd\.scope)"
    rf"/(?:job_({_NUMBER})|({_SLUID}))(?:/|$)"
)
_POD_CGROUP = re.compile(
    r"(?:/\.\.)*(?:/(?:kube[^/]*|burstable|besteffort))*?"
    r"/(?:kube[^/]*-)?pod([0-9a-f]{8}(?:[-_]?[0-9a-f]{4}){4}[0-9a-f]{8})(?:\.slice)?(?:/|$)"
)
_STEPD_TITLE = re.compile(rf"slurmstepd: \[({_NUMBER})[.\]]".encode())
_DNS_NAME = re.compile(r"[a-z0-9](?:[a-z0-9.-]{0,251}[a-z0-9])?")


@dataclass(frozen=True, slots=True)
class Owner:
    uid: int
    user: str
    job: str | None = None
    """The Slurm job ID. It is the SLUID if the cgroup is named by one, and nothing else gives the number."""
    verified: bool = False
    """Whether `job` comes from something that only root controls. If not, any user could have claimed the ID."""
    sluid: str | None = None
    """Slurm's opaque ID for the job, if its cgroup is named by one."""
    pod: str | None = None
    """The pod's name, or its UID if the name is unknown."""
    namespace: str | None = None

    @property
    def labels(self) -> dict[str, str]:
        if self.job:
            return {"slurm_job": self.job, "user": self.user}
        if self.pod:
            return {"pod": self.pod} | ({"namespace": self.namespace} if self.namespace else {})
        return {"user": self.user}


def owner_of(target: ProcessHandle) -> Owner:
    try:
        environ = target.environ()
    except Unreadable:
        environ = {}
    return identify(target.uid, target.cgroups().values(), environ, _job_of_stepd_above(target.pid))


def slurm_jobs() -> set[str]:
    """The jobs that have a process on this node, by evidence that only root controls."""
    jobs = set()
    for pid in procfs.pids():
        with suppress(Gone, Unreadable), ProcessHandle(pid) as target:
            owner = owner_of(target)
            if owner.job and owner.verified:
                jobs.add(owner.job)
    return jobs


def identify(
    uid: int,
    cgroups: Iterable[str],
    environ: Mapping[str, str],
    stepd_job: str | None = None,
    pod_logs: Path = POD_LOGS,
) -> Owner:
    """Finds the owner from the best evidence: the cgroup, else an ancestor slurmstepd, else the environment."""
    job = sluid = pod = namespace = None
    for path in cgroups:
        if match := _SLURM_CGROUP.match(path):
            job, sluid = match.groups()
        elif not pod and (match := _POD_CGROUP.match(path)):
            pod, namespace = _pod_names(match[1].replace("_", "-"), environ, pod_logs)
    job = job or stepd_job
    claimed = None if job else _valid(environ, re.compile(_NUMBER), "SLURM_JOB_ID", "SLURM_JOBID")
    job = job or claimed or sluid
    return Owner(uid, _user_name(uid), job, bool(job) and not claimed, sluid, pod, namespace)


def _job_of_stepd_above(pid: int) -> str | None:
    """Reads the job ID from an ancestor slurmstepd's title. Any process can take that title, so only root's counts."""
    for ancestor, found in procfs.lineage(pid):
        if found.comm == b"slurmstepd" and procfs.status(ancestor).get(b"Uid", [])[:1] == [b"0"]:
            try:
                match = _STEPD_TITLE.match(procfs.read(f"/proc/{ancestor}/cmdline"))
            except OSError:
                return None
            return match[1].decode() if match else None
    return None


def _pod_names(pod_uid: str, environ: Mapping[str, str], pod_logs: Path) -> tuple[str, str | None]:
    for folder in pod_logs.glob(f"*_*_{pod_uid}"):
        namespace, pod, *_ = printable(folder.name).split("_")
        return pod, namespace
    return _valid(environ, _DNS_NAME, "POD_NAME", "HOSTNAME") or pod_uid, _valid(environ, _DNS_NAME, "POD_NAMESPACE")


def _valid(environ: Mapping[str, str], pattern: re.Pattern[str], *names: str) -> str | None:
    return next((environ[name] for name in names if pattern.fullmatch(environ.get(name, ""))), None)


@lru_cache(maxsize=1024)
def _user_name(uid: int) -> str:
    try:
        return printable(pwd.getpwuid(uid).pw_name)
    except KeyError:
        return str(uid)
