"""Finding the ranks of an srun that a started command runs. slurmd starts them, so they are not its descendants."""

import re
from dataclasses import dataclass

from ebpf_trace.linux import procfs
from ebpf_trace.process.handle import Gone, ProcessHandle, Unreadable
from ebpf_trace.process.launchers import SRUN
from ebpf_trace.process.owner import owner_of
from ebpf_trace.targets.selection import Nothing

ADVICE = (
    "srun's ranks are found on this node only, and after they have started. For every node and the first call, run"
    " `srun ebpf-trace -o profile.%h.json -- PROGRAM`, and then `ebpf-trace report profile.*.json`."
)

_JOB_OPTION = re.compile(r"\0--jobid[=\0]([0-9]+)(?:\0|$)")


@dataclass(frozen=True, slots=True)
class _Srun:
    target: ProcessHandle
    uid: int
    job: str | None
    """None when srun asks for an allocation of its own."""


class CommandSelection(Nothing):
    """Selects the ranks of any srun that the command runs, and nothing else. The holders report its other processes."""

    def __init__(self, description: str) -> None:
        super().__init__(description)
        self._sruns: tuple[_Srun, ...] = ()

    def note_exec(self, pid: int) -> bool:
        """Remember a process that has just called exec, if it is now srun. True for the first such process."""
        found = procfs.stat(pid)
        if not found or found.comm != SRUN.encode():
            return False
        try:
            target = ProcessHandle(pid)
        except Gone:
            return False
        try:
            option = _JOB_OPTION.search("\0".join(target.cmdline()))
            srun = _Srun(target, target.uid, option[1] if option else target.environ().get("SLURM_JOB_ID"))
        except (Gone, Unreadable):
            target.close()
            return False
        earlier, running = self._sruns, tuple(other for other in self._sruns if other.target.alive())
        self._sruns = (*running, srun)
        for other in set(earlier) - set(running):
            other.target.close()
        return not earlier

    def find(self) -> list[int]:
        return procfs.with_descendants(filter(self.admits, procfs.pids())) if self._sruns else []

    def admits(self, pid: int) -> bool:
        if not self._sruns:
            return False
        try:
            with ProcessHandle(pid) as target:
                owner = owner_of(target)
                port = target.environ().get("SLURM_SRUN_COMM_PORT")
        except (Gone, Unreadable):
            return False
        # Each task is given the port on which its srun listens. That tells it from the tasks of the job's other steps.
        return owner.job is not None and any(
            owner.uid == srun.uid
            and srun.job in (None, *owner.ids)
            and (_listens_on(srun.target, port) if port else srun.job is not None)
            for srun in self._sruns
        )


def _listens_on(target: ProcessHandle, port: str) -> bool:
    import psutil  # only a command that runs srun pays for the import

    try:
        sockets = psutil.Process(target.pid).net_connections("tcp")
    except psutil.Error:
        return False
    ports = {str(found.laddr[1]) for found in sockets if found.status == psutil.CONN_LISTEN and found.laddr}
    return port in ports and target.alive()
