"""What a file system's time stamps are worth."""

import ctypes
import os

from ebpf_trace.linux.syscall import libc

_KEEP_CHANGE_TIMES = {
    0xEF53: "ext4",
    0x58465342: "xfs",
    0x9123683E: "btrfs",
    0xF2F52010: "f2fs",
    0x2FC12FC1: "zfs",
    0x6969: "nfs",
    0x0BD00BD0: "lustre",
    0x47504653: "gpfs",
    0x00C36400: "ceph",
}
"""By the `f_type` of statfs."""
_LOOP_MAJOR = 7
_STATFS_WORDS = 15


def records_every_change(fd: int, device: int) -> bool:
    """Whether each write to this file changes its ctime, which no user can set. It may wait for a file server.

    A FUSE server reports what it likes, and an image holds what its maker chose. tmpfs misses writes through a mapping.
    An overlay may have any of these below it.
    """
    words = (ctypes.c_ulong * _STATFS_WORDS)()
    return os.major(device) != _LOOP_MAJOR and libc.fstatfs(fd, words) == 0 and words[0] in _KEEP_CHANGE_TIMES
