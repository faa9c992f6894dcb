"""What a set of processes is using: CPU time, memory, descriptors and BPF maps."""

import ctypes
import os
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import psutil

from ebpf_trace.kernel import bpf
from ebpf_trace.kernel.bpf import MapType
from ebpf_trace.kernel.sampler_records import Sample, SampleKey
from ebpf_trace.linux import procfs

_PIDFD_GETFD = 438
_SAMPLES = ctypes.sizeof(SampleKey), ctypes.sizeof(Sample)
_libc = ctypes.CDLL(None, use_errno=True)


def cpu_s(pids: Iterable[int]) -> float:
    """With the children that they have waited for."""
    seconds = 0.0
    for pid in pids:
        clock, times = ctypes.c_int(), psutil.Process(pid).cpu_times()
        # /proc counts in ticks of 10 ms, too coarse for a tenth of a percent.
        if error := _libc.clock_getcpuclockid(pid, ctypes.byref(clock)):
            raise OSError(error, os.strerror(error))
        seconds += time.clock_gettime(clock.value) + times.children_user + times.children_system
    return seconds


def resident_mb(pids: Iterable[int], peak: bool = False) -> float:
    return sum(int(procfs.status(pid).get(b"VmHWM" if peak else b"VmRSS", [b"0"])[0]) for pid in pids) * 1024 / 1e6


def descriptors(pids: Iterable[int]) -> int:
    return sum(psutil.Process(pid).num_fds() for pid in pids)


def _maps(pids: Iterable[int]) -> list[tuple[int, int, dict[str, str]]]:
    """Each BPF map once: a PID, its descriptor there, and what the kernel says of it."""
    found = {}
    for pid in pids:
        for path in Path(f"/proc/{pid}/fdinfo").iterdir():
            with suppress(FileNotFoundError):
                facts = dict(line.partition(":")[::2] for line in path.read_text().splitlines())
                if "map_type" in facts:
                    found[facts["map_id"]] = (pid, int(path.name), facts)
    return list(found.values())


def maps_mb(pids: Iterable[int]) -> float:
    """The kernel's memory, which is in no process's resident size unless it maps it."""
    return sum(int(facts["memlock"]) for _, _, facts in _maps(pids)) / 1e6


def rings_mb(pids: Iterable[int]) -> float:
    """BPF's rings and perf's."""
    bpf_bytes = sum(int(facts["memlock"]) for _, _, facts in _maps(pids) if int(facts["map_type"]) == MapType.RINGBUF)
    mappings = (each for pid in pids for each in psutil.Process(pid).memory_maps())
    return (bpf_bytes + sum(each.size for each in mappings if "perf_event" in each.path)) / 1e6


def hash_entries(pids: Iterable[int]) -> int:
    """Some hash maps are allocated whole, so a leak in one shows only in its number of entries.

    The sampler's sums are left out, as they are emptied every few seconds.
    """
    entries = 0
    for pid, number, facts in _maps(pids):
        key_size, value_size = int(facts["key_size"]), int(facts["value_size"])
        if int(facts["map_type"]) in (MapType.HASH, MapType.LRU_HASH) and (key_size, value_size) != _SAMPLES:
            pidfd = os.pidfd_open(pid)
            fd = _libc.syscall(_PIDFD_GETFD, pidfd, number, 0)
            os.close(pidfd)
            entries += sum(len(keys) // key_size for keys, _ in bpf.items(fd, key_size, value_size))
            os.close(fd)
    return entries
