"""Finds out what this kernel can do. Distributions backport features, so we try each one where we can."""

import errno
import os
import platform
import re
from enum import StrEnum
from pathlib import Path

from ebpf_trace.errors import TraceError
from ebpf_trace.kernel import bpf
from ebpf_trace.kernel.bpf import AttachType, ProgramType
from ebpf_trace.kernel.bytecode import empty_program, swapping_program

_GET_ATTACH_COOKIE = 174
_OLDEST = {"x86_64": "5.15", "aarch64": "5.18"}
"""The first releases with all that the probes use. The last to come were BPF cookies, and arm64's compare-and-swap."""
_CAP_DAC_OVERRIDE, _CAP_DAC_READ_SEARCH, _CAP_SYS_PTRACE = 1, 2, 19
_CAP_SYS_ADMIN, _CAP_PERFMON, _CAP_BPF = 21, 38, 39


class LinkKind(StrEnum):
    SESSION = "session"
    """Entry and return of many functions in one link (Linux 6.13)."""
    MULTI = "multi"
    """One link for the entries of many functions, and one for their returns (Linux 6.6)."""
    PERF = "perf"
    """A perf event for each entry and each return (Linux 5.15). Each takes about 0.1 s to close."""


def _capabilities() -> int:
    return int(Path("/proc/self/status").read_bytes().partition(b"\nCapEff:")[2].split()[0], 16)


def reads_other_users() -> bool:
    """Whether we have the capabilities to inspect other users' processes and open their files."""
    held = _capabilities()
    return bool(held >> _CAP_SYS_PTRACE & 1 and (held >> _CAP_DAC_READ_SEARCH & 1 or held >> _CAP_DAC_OVERRIDE & 1))


def require_privileges() -> None:
    held = _capabilities()
    if not (held >> _CAP_SYS_ADMIN & 1 or (held >> _CAP_PERFMON & 1 and held >> _CAP_BPF & 1)):
        raise TraceError("tracing needs root", "Run it with sudo.")


def require_kernel() -> None:
    kernel, machine = f"this kernel ({platform.release()})", platform.machine()
    if machine not in _OLDEST:
        raise TraceError(f"{machine} is not supported", "ebpf-trace runs on x86_64 and aarch64.")
    if not Path("/sys/bus/event_source/devices/uprobe").exists():
        raise TraceError(f"{kernel} has no uprobes", "Boot one built with CONFIG_UPROBE_EVENTS, with /sys mounted.")
    for feature, code in (("cookies", empty_program(_GET_ATTACH_COOKIE)), ("compare-and-swap", swapping_program())):
        try:
            os.close(bpf.load_program("feature", code, ProgramType.PROBE)[0])
        except PermissionError as error:
            raise TraceError(
                f"{kernel} does not let this process use BPF",
                "Run as root on the host, or in a privileged container, with kernel lockdown off.",
            ) from error
        except OSError as error:
            raise TraceError(
                f"{kernel} is too old: it has no BPF {feature}",
                f"Use Linux 6.1 or later. On {machine}, the features that ebpf-trace needs came in {_OLDEST[machine]}.",
            ) from error
    if not Path("/sys/kernel/btf/vmlinux").exists():
        raise TraceError(f"{kernel} has no BTF", "Boot one built with CONFIG_DEBUG_INFO_BTF, as distributions' are.")


def seccomp_stops_returns() -> bool:
    """Whether a return probe may kill a process that has a seccomp filter.

    From Linux 6.11, a probed function returns through a system call, which the filter may forbid. The fix, "seccomp:
    passthrough uretprobe systemcall without filtering", came in 6.14. We go by the version here, because trying it
    would take a fatal signal. The system call has been backported, so we assume that all earlier kernels are affected.
    """
    return platform.machine() == "x86_64" and _release() < (6, 14)


def on_demand_flag() -> int:
    """The flag for a hash map whose entries are allocated as they come, or 0 where the probes must not use one.

    They may since Linux 6.1, which gave BPF an allocator that is safe in any context. Trying it on an older kernel
    would put a warning in its log.
    """
    return bpf.NO_PREALLOC if _release() >= (6, 1) else 0


def _release() -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", platform.release())[:2]))


def _refusal(attach: AttachType, pid: int) -> int | None:
    """Tries to make a link on a directory, and returns the errno.

    EBADF means that the kernel supports this kind of link, because it got as far as checking the file.
    """
    program, _ = bpf.load_program("feature", empty_program(), ProgramType.PROBE, attach)
    directory = os.open("/", os.O_PATH)
    try:
        os.close(bpf.attach_uprobes(program, attach, directory, [(0, 0)], pid))
    except OSError as error:
        return error.errno
    finally:
        os.close(directory)
        os.close(program)
    return None


def link_kinds() -> list[LinkKind]:
    """The kinds of link that work on this kernel, best first."""
    # Until "bpf: fix multi-uprobe PID filtering logic", a multi link saw only a process's first thread. The same
    # series made a negative PID invalid, which is how we recognise a fixed kernel.
    multi = (
        _refusal(AttachType.UPROBE_MULTI, 0) == errno.EBADF and _refusal(AttachType.UPROBE_MULTI, -1) == errno.EINVAL
    )
    session = multi and _refusal(AttachType.UPROBE_SESSION, 0) == errno.EBADF
    return [kind for kind, works in zip(LinkKind, (session, multi, True), strict=True) if works]
