"""The unit, as installed, under the real systemd with all of its sandbox."""

import json
import subprocess

import pytest

from tests.cluster.nodes import run, tell
from tests.deploy import private_job
from tests.deploy.layers import layered, unshared
from tests.deploy.scrapes import scrape
from tests.deploy.systemd import booted
from tests.deploy.unit import capabilities
from tests.harness import until
from tests.nvml import SYSTEM, Gpus, single_program, stepping
from tests.prometheus_server import total

pytestmark = [pytest.mark.kernel, pytest.mark.slow]
CONFIG = "/etc/ebpf-trace/serve.toml"


class Machine:
    def __init__(self, prefix):
        self.prefix = prefix

    def __call__(self, script):
        return subprocess.check_output([*self.prefix, "sh", "-ec", script], text=True).strip()

    def property(self, name):
        return self(f"systemctl show --value --property={name} ebpf-trace")

    def await_starts(self, number):
        until(lambda: self.said().count("tracing this node") == number or self.property("ActiveState") == "failed")
        assert self.property("ActiveState") == "active", self.said()

    def said(self):
        return run(*self.prefix, "cat", "/run/said").stdout


@pytest.fixture
def machine(installed, build, public):
    private_job.lay_out(public / "home", build)
    with booted(installed, public / "home") as prefix:
        yield Machine(prefix)


def test_systemd_finds_no_fault_in_the_unit_or_the_drop_ins(installed):
    verify = "systemd-analyze verify /usr/lib/systemd/system/ebpf-trace.service"
    add = "install -Dm644 -t /etc/systemd/system/ebpf-trace.service.d /usr/share/ebpf-trace/*.conf"
    result = unshared(*layered(installed), verify, add, verify)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")


def test_the_service_traces_a_job_in_a_home_folder_that_it_cannot_see(machine):
    machine(f"sed -i 's/^# profile-dir/profile-dir/' {CONFIG}")
    with private_job.started(machine.prefix, "/home/user") as job:
        machine("systemctl start ebpf-trace")
        machine.await_starts(1)
        tell(job, 12)
        found = scrape(machine.prefix, "http://127.0.0.1:10435/metrics")
        assert total(found, "call_duration_seconds_count", slurm_job="7") == 12

        pid = machine.property("MainPID")
        status = dict(line.split(":") for line in machine(f"cat /proc/{pid}/status").splitlines())
        assert int(status["CapEff"], 16).bit_count() == len(capabilities())
        assert (int(status["Seccomp"]), int(status["NoNewPrivs"])) == (2, 1)
        assert machine(f"ls /proc/{pid}/root/home") == ""
        assert "Read-only" in run(*machine.prefix, "touch", f"/proc/{pid}/root/etc/new").stderr
        machine("systemctl stop ebpf-trace")
        tell(job, 1)
    assert (machine.property("Result"), machine.said().count("\n")) == ("success", 1), machine.said()
    profile = json.loads(machine(f"cat /var/lib/ebpf-trace/{private_job.PROFILE}/*.json"))
    assert private_job.call_sites(profile) == [("barriers_on_request.c", 12)]


def test_nvml_is_reached_only_with_its_drop_in(machine, build, public):
    """The double of NVML asks for a device, and a copy of /dev/null stands for that."""
    gpus = Gpus(build, public / "home", 1)
    gpus.tell(SYSTEM, "needs_device", 1)
    machine("cp -a /dev/null /dev/nvidiactl; cp /home/user/driver/libnvidia-ml.so.1 /usr/lib/; ldconfig")
    subprocess.run(["tar", "-cPf", public / "home/job.tar", *single_program(build)], check=True)
    machine("tar -xPf /home/user/job.tar")
    machine("mkdir -p /run/systemd/system/ebpf-trace.service.d")
    driver = "[Service]\nBindPaths=/home/user/driver:/proc/driver"
    machine(f"echo '{driver}' >/run/systemd/system/ebpf-trace.service.d/driver.conf; systemctl daemon-reload")
    machine("systemctl start ebpf-trace")
    machine.await_starts(1)
    with stepping(build, "sync", 0, 50_000, prefix=machine.prefix) as [pid]:
        gpus.run(0, pid, use=75)
        until(lambda: "NVML fails: Driver Not Loaded" in machine.said())
        machine("install -Dm644 -t /run/systemd/system/ebpf-trace.service.d /usr/share/ebpf-trace/gpu.conf")
        machine("systemctl daemon-reload; systemctl restart ebpf-trace")
        machine.await_starts(2)
        until(lambda: total(scrape(machine.prefix, "http://127.0.0.1:10435/metrics"), "gpu_use_ratio") == 0.75)


def test_it_is_restarted_after_a_crash_but_not_after_a_usage_error(machine):
    machine("systemctl start ebpf-trace")
    machine.await_starts(1)
    machine(f"kill -KILL {machine.property('MainPID')}")
    machine.await_starts(2)
    machine(f"echo 'usr = 1' >>{CONFIG}; systemctl restart ebpf-trace")
    until(lambda: machine.property("ActiveState") == "failed")
    assert machine.said().count("unknown key 'usr'") == 1
