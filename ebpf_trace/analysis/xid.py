"""The errors that a GPU's driver reports by an Xid code, and the loss of a GPU."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence

from ebpf_trace.analysis import words
from ebpf_trace.analysis.slow_gpu import gpu_names
from ebpf_trace.profile.gpus import Gpu, Xid, in_use
from ebpf_trace.profile.jobs import Job
from ebpf_trace.profile.model import Finding, Process

OF_PROGRAMS = frozenset({13, 31, 43, 45, 68})
"""The codes after which NVIDIA's device plugin for Kubernetes still takes the GPU for healthy."""
CLEAN_UP = 45
"""It follows other errors, and also an ordinary kill."""
_MEANINGS = {
    13: "an exception in a kernel",
    31: "an access to a bad address",
    43: "work stopped after a fault",
    48: "a double-bit memory error",
    63: "failing memory was set aside",
    64: "failing memory could not be set aside",
    74: "an NVLink error",
    79: "it fell off the bus",
    92: "many single-bit memory errors",
    94: "a contained memory error",
    95: "an uncontained memory error",
}
_MOST_CODES = 3


def gpu_errors(job: Job) -> Iterator[Finding]:
    used = [(process, gpu) for process in job.processes for gpu in in_use(process.gpus)]
    by_code: dict[int, list[tuple[Process, Gpu, Xid]]] = defaultdict(list)
    for process, gpu in used:
        for xid in gpu.xids:
            if xid.code != CLEAN_UP:
                by_code[xid.code].append((process, gpu, xid))
    if by_code:
        yield _of_xids(job, by_code)
    if lost := [(process, gpu) for process, gpu in used if gpu.lost]:
        users = [process for process, _ in lost]
        text = f"the driver can no longer reach {gpu_names(lost, job.processes)}, of {words.who(users)}"
        yield words.finding("gpu_lost", f"{text}. Tell the node's administrator", users, False)


def _of_xids(job: Job, by_code: dict[int, list[tuple[Process, Gpu, Xid]]]) -> Finding:
    codes = sorted(by_code, key=lambda code: (code in OF_PROGRAMS, code))
    parts = [_clause(job, code, by_code[code]) for code in codes[:_MOST_CODES]]
    if rest := codes[_MOST_CODES:]:
        parts.append(f"other codes were {words.ranges(rest)}")
    advice = "That is usually a fault of the program, which compute-sanitizer can find"
    if codes[0] not in OF_PROGRAMS:
        advice = "The GPU or its driver may be at fault: tell the node's administrator"
    users = [process for rows in by_code.values() for process, _, _ in rows]
    last_time = max(xid.last_time for _, _, xid in by_code[codes[0]])
    return words.finding("gpu_xid", f"{'; '.join(parts)}. {advice}", users, False, xid=codes[0], last_time=last_time)


def _clause(job: Job, code: int, rows: Sequence[tuple[Process, Gpu, Xid]]) -> str:
    gpus = gpu_names([(process, gpu) for process, gpu, _ in rows], job.processes)
    meaning = f" ({_MEANINGS[code]})" if code in _MEANINGS else ""
    moment = time.strftime("%H:%M:%S", time.localtime(max(xid.last_time for _, _, xid in rows)))
    again = "last " * any(xid.count > 1 for _, _, xid in rows)
    users = words.who([process for process, _, _ in rows])
    return f"{gpus}, of {users}, reported Xid {code}{meaning}{',' * bool(again)} {again}at {moment}"
