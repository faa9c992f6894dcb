"""Control groups, version 1 and 2: which ones a process is in, and where their hierarchies are mounted."""

import os
import re
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from ebpf_trace.linux import procfs


class Subtree(NamedTuple):
    """A cgroup and all those below it, in one hierarchy."""

    options: frozenset[str]
    """The hierarchy's mount options, which include its controllers. Version 2 has only the empty string."""
    top: PurePosixPath
    """The cgroup's path, as /proc/PID/cgroup shows it."""

    def contains(self, paths: Mapping[str, str]) -> bool:
        """Whether a process is in this subtree. `paths` are the process's cgroups, as `parse` returns them."""
        return any(
            self.options.issuperset(controllers.split(",")) and _is_below(PurePosixPath(path), self.top)
            for controllers, path in paths.items()
        )


def parse(text: bytes) -> dict[str, str]:
    """The paths in the text of /proc/PID/cgroup, by their controllers: "cpu,cpuacct", or "" for version 2."""
    lines = (line.split(":", 2) for line in os.fsdecode(text).split("\n") if line)
    return {controllers: path for _, controllers, path in lines}


def find(path: Path) -> list[Subtree]:
    """The cgroup in each mounted hierarchy that has it. `path` is its folder, or else its path in /proc/PID/cgroup."""
    as_folder, as_name = [], []
    folder = path.resolve()
    name = PurePosixPath(os.path.normpath("/" / path))
    for line in procfs.read("/proc/self/mountinfo").split(b"\n"):
        mount, _, source = line.partition(b" - ")
        if not source.startswith((b"cgroup ", b"cgroup2 ")):
            continue
        options = frozenset([""] if source.startswith(b"cgroup2") else os.fsdecode(source.split()[-1]).split(","))
        root, mount_point = map(_unescape, mount.split(b" ")[3:5])
        if folder.is_relative_to(mount_point) and os.path.isdir(folder):
            as_folder.append(Subtree(options, root / folder.relative_to(mount_point)))
        if name.is_relative_to(root) and os.path.isdir(mount_point / name.relative_to(root)):
            as_name.append(Subtree(options, name))
    return as_folder or as_name


def _is_below(path: PurePosixPath, top: PurePosixPath) -> bool:
    # /proc shows a cgroup that is outside our cgroup namespace with ".." in its path.
    return path.is_relative_to(top) and ".." not in path.relative_to(top).parts


def _unescape(field: bytes) -> PurePosixPath:
    """Decodes a path of /proc/PID/mountinfo, where white space and backslashes are octal escapes."""
    return PurePosixPath(os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda match: bytes([int(match[1], 8)]), field)))
