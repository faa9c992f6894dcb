"""A /usr and an /etc that a test may change, in a mount namespace of its own."""

import os
import subprocess
from pathlib import Path

CHECKOUT = Path(__file__).parents[2]
DEPLOY = CHECKOUT / "deploy"
UPPER = "/run/layers/upper"
"""Holds what has been changed."""


def layered(installed=None):
    """Shell commands, for where /run is private. A copy that this machine has in /usr/local/bin is hidden."""
    steps = ["mount -t tmpfs -o mode=755 none /usr/local/bin"]
    for name in ("etc", "usr"):
        lower = f"{installed}/{name}:/{name}" if installed else f"/{name}"
        work = f"/run/layers/work/{name}"
        steps[:0] = [
            f"install -d {UPPER}/{name} {work}",
            f"mount -t overlay -o lowerdir={lower},upperdir={UPPER}/{name},workdir={work} none /{name}",
        ]
    return steps


def unshared(*steps):
    """Runs shell commands until one fails, with no network, no pip settings and a private /run and /var/cache."""
    script = "\n".join([*(f"mount -t tmpfs -o mode=755 none {each}" for each in ("/run", "/var/cache")), *steps])
    line = ["unshare", "--net", "--mount", "sh", "-ec", script]
    return subprocess.run(line, env={"PATH": f"/usr/sbin:/sbin:{os.defpath}"}, capture_output=True, text=True)
