"""The labels that say which job a process belongs to, in metrics and in the folders of saved profiles."""

import re
from binascii import crc32
from collections.abc import Mapping

from ebpf_trace.profile.model import Process

LAUNCH = "launch"
LAUNCH_ID = re.compile(r"run-[0-9a-f]{8}")
"""The values of the label `launch`. None of them can be mistaken for a Slurm job ID."""


def labels_of(process: Process) -> Mapping[str, str]:
    """The labels of the process's owner, plus `launch` for a rank that is in neither a Slurm job nor a pod.

    `Process.launch` is long, and comes from the user's environment. Its checksum is short, is safe in a query or a
    path, and is the same on every node.
    """
    if process.rank is None or not process.launch or process.labels.keys() & {"slurm_job", "pod"}:
        return process.labels
    return {**process.labels, LAUNCH: f"run-{crc32(process.launch.encode(errors='backslashreplace')):08x}"}
