"""Finds a process's owner: its user, and its batch job or Kubernetes pod."""

import pwd
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from ebpf_trace.linux import procfs
from ebpf_trace.process.handle import Gone, ProcessHandle, Unreadable
from ebpf_trace.process.schedulers import NUMBER, SCHEDULERS, SLUID, SLURM, Scheduler, parse_job_id
from ebpf_trace.text import printable

POD_LOGS = Path("/var/log/pods")
"""Where the kubelet keeps a folder NAMESPACE_POD_UID for each pod."""

# This matches only at the top of a hierarchy, where only root makes cgroups. Below a delegated cgroup, a user could
# create any name. From inside a cgroup namespace, a path starts with some "/..". A runtime that does not use systemd,
# under a kubelet that does, puts SLICE:RUNTIME:CONTAINER at the top or below its own service.
_POD_CGROUP = re.compile(
    r"(?:/\.\.)*(?:(?:/(?:kube[^/]*|burstable|besteffort))*?|(?:/[^/]+\.slice)?/(?:containerd|crio|k3s)[^/]*\.service)"
    r"/(?:kube[^/]*-)?pod([0-9a-f]{8}(?:[-_]?[0-9a-f]{4}){4}[0-9a-f]{8})(?:\.slice)?(?:[/:]|$)"
)
_STEPD_TITLE = re.compile(rf"slurmstepd: \[({NUMBER})[.\]]".encode())
_DNS_NAME = re.compile(r"[a-z0-9](?:[a-z0-9.-]{0,251}[a-z0-9])?")


@dataclass(frozen=True, slots=True)
class Owner:
    uid: int
    user: str
    job: str | None = None
    """The batch job's ID. It is the SLUID if the cgroup is named by one, and nothing else gives the number."""
    sluid: str | None = None
    """Slurm's opaque ID for the job, if its cgroup is named by one."""
    pod: str | None = None
    """The pod's name, or its UID if the name is unknown."""
    namespace: str | None = None
    proven: frozenset[str] = frozenset()
    """The IDs that come from something that only root controls. One may name a part of `job`, or its whole array."""
    ids: frozenset[str] = frozenset()
    """Every ID that names this process's job or a part of it, proven or claimed."""

    @property
    def verified(self) -> bool:
        """If not, any user could have claimed the ID in `job`."""
        return self.job in self.proven

    @property
    def labels(self) -> dict[str, str]:
        if self.job:  # The label has Slurm's name under every scheduler.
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


def batch_jobs() -> set[str]:
    """The jobs that have a process on this node, by evidence that only root controls."""
    jobs = set()
    for pid in procfs.pids():
        with suppress(Gone, Unreadable), ProcessHandle(pid) as target:
            owner = owner_of(target)
            if owner.job and owner.proven:
                jobs.add(owner.job)
    return jobs


def identify(
    uid: int,
    cgroups: Collection[str],
    environ: Mapping[str, str],
    stepd_job: str | None = None,
    pod_logs: Path = POD_LOGS,
) -> Owner:
    """Finds the owner from the best evidence: the cgroup, else an ancestor slurmstepd, else the environment."""
    proofs = {each: job for each in SCHEDULERS for path in cgroups if (job := _job_of_cgroup(each, path))}
    sluid = proofs.pop(SLURM) if re.fullmatch(SLUID, proofs.get(SLURM, "")) else None
    if stepd_job:
        proofs.setdefault(SLURM, stepd_job)
    pod_uid = next((match[1] for match in map(_POD_CGROUP.match, cgroups) if match), None)
    ids = []
    for scheduler in sorted(SCHEDULERS, key=lambda each: each not in proofs and not (sluid and each is SLURM)):
        proof = proofs.get(scheduler)
        if pod_uid and not proof and scheduler is not SLURM:
            continue  # A pod keeps its own labels when it runs a scheduler inside, as under the Flux Operator.
        claimed = scheduler.claimed_ids(environ, proof)
        ids += claimed if proof is None or proof in claimed else [proof]
        if sluid and scheduler is SLURM:
            ids.append(sluid)
    pod, namespace = _pod_names(pod_uid.replace("_", "-"), environ, pod_logs) if pod_uid else (None, None)
    proven = frozenset(filter(None, (*proofs.values(), sluid)))
    return Owner(uid, _user_name(uid), next(iter(ids), None), sluid, pod, namespace, proven, frozenset(ids))


def _job_of_cgroup(scheduler: Scheduler, path: str) -> str | None:
    match = scheduler.cgroup.match(path)
    if match is None:
        return None
    manager = match.groupdict().get("manager")
    return None if manager and _user_name(int(manager)) != scheduler.name.lower() else parse_job_id(match["id"])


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
