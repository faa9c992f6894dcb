"""The real systemd, as the first process of namespaces and a cgroup of its own. It knows no unit but ours."""

import os
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from tests import harness
from tests.cluster.nodes import run
from tests.deploy.layers import layered

# It may change nothing of the machine: what it would tune or clean is read-only or covered.
_BOOT = """
set -e
ip link set lo up
cover() {{ for folder; do mount -t tmpfs -o mode=755 none $folder; done; }}
cover /run
mkdir /run/dev /run/home /run/units
mount --bind {home} /run/home
cp -a /dev/null /dev/zero /dev/full /dev/random /dev/urandom /dev/tty /run/dev
cover /dev
cp -a /run/dev/. /dev
ln -s pts/ptmx /dev/ptmx
{layers}
cover /tmp /var/tmp /var/cache /var/lib /var/log /home
mkdir /home/user
mount --move /run/home /home/user
mount --bind -o ro /proc/sys /proc/sys
mount -t sysfs -o ro none /sys
mount -t cgroup2 none /sys/fs/cgroup
cd /run/units
ln -s /usr/lib/systemd/system/ebpf-trace.service
for target in sysinit basic multi-user; do printf '[Unit]\\nDefaultDependencies=no\\n' >$target.target; done
mkdir ebpf-trace.service.d
printf '[Service]\\nStandardOutput=append:/run/said\\nRestartSec=0\\n' >ebpf-trace.service.d/test.conf
cd /
exec setpriv --bounding-set=-sys_boot,-sys_time,-sys_module env -i container=test \
    SYSTEMD_UNIT_PATH=/run/systemd/system:/run/units SYSTEMD_GENERATOR_PATH=/none \
    SYSTEMD_ENVIRONMENT_GENERATOR_PATH=/none /lib/systemd/systemd --unit=multi-user.target --log-target=null
"""


@contextmanager
def _cgroup():
    mounts = run("findmnt", "-rno", "TARGET", "-t", "cgroup2").stdout.split() or pytest.skip("there is no cgroup v2")
    top = Path(tempfile.mkdtemp(prefix="ebpf-trace-systemd-", dir=mounts[0]))
    try:
        yield top
    finally:
        harness.until(lambda: "populated 0" in (top / "cgroup.events").read_text())
        for folder, _, _ in os.walk(top, topdown=False):
            os.rmdir(folder)


@contextmanager
def booted(installed, home):
    """Yields the prefix that runs a command there, where `home` is /home/user. The service logs to /run/said."""
    script = _BOOT.format(home=home, layers="\n".join(layered(installed)))
    namespaces = ("--cgroup", "--net", "--ipc", "--uts", "--mount", "--pid")
    with _cgroup() as cgroup:
        join = ("sh", "-c", f'echo $$ >{cgroup}/cgroup.procs && exec "$@"', "sh")
        boot = (*join, "unshare", *namespaces, "--fork", "--mount-proc", "--kill-child", "sh", "-c", script)
        with harness.running(*boot) as unshare:
            [first] = harness.until(psutil.Process(unshare.pid).children)
            harness.until(lambda: first.name() == "systemd")
            prefix = ("nsenter", f"--target={first.pid}", *namespaces[1:])
            harness.until(lambda: run(*prefix, "systemctl", "is-system-running").stdout == "running\n")
            yield prefix
