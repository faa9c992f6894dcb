"""`ebpf-trace doctor`: whether this machine can trace, and the cure for what it lacks."""

import ctypes.util
import platform
import time
from collections.abc import Callable
from contextlib import closing, suppress

import click

from ebpf_trace.errors import TraceError
from ebpf_trace.kernel.calibration import calibrate
from ebpf_trace.kernel.compiler import all_readers, compile_probes, compile_sampler
from ebpf_trace.kernel.features import LinkKind, link_kinds, require_kernel, require_privileges
from ebpf_trace.kernel.links import Linker
from ebpf_trace.kernel.maps import Limits, Maps
from ebpf_trace.kernel.programs import Programs
from ebpf_trace.kernel.sampling import KernelSampler
from ebpf_trace.targets.events import Events
from ebpf_trace.text import printable
from ebpf_trace.tracing.gpu.child import CURE, NvmlChild, has_driver
from ebpf_trace.tracing.gpu.messages import Failed, Reading, Started
from ebpf_trace.views import units

_NVML_S = 20


@click.command("doctor")
def command() -> int:
    """Check the kernel, privileges, BCC and GPUs."""
    checks: list[tuple[str, Callable[[], str], set[str]]] = [
        ("privileges", _privileges, set()),
        ("kernel", _kernel, {"privileges"}),
        ("events", _events, {"privileges"}),
        ("BCC", _bcc, set()),
        ("probes", _probes, {"privileges", "kernel", "BCC"}),
        ("sampler", _sampler, {"privileges", "kernel", "BCC"}),
        ("libdw", _libdw, set()),
        ("GPUs", _gpus, set()),
    ]
    failed: set[str] = set()
    for name, check, needs in checks:
        if missing := needs & failed:
            click.echo(f"skip  {name:10}  needs {' and '.join(sorted(missing))}")
            continue
        try:
            click.echo(f"ok    {name:10}  {check()}")
        except (TraceError, OSError) as error:
            failed.add(name)
            click.echo(f"FAIL  {name:10}  " + f"\n{'':18}".join(map(printable, str(error).splitlines())))
    return 1 if failed else 0


def _privileges() -> str:
    require_privileges()
    return "may load BPF programs"


def _kernel() -> str:
    require_kernel()
    kinds = link_kinds()
    slow = ". These close slowly, so only the essential functions are traced by default"
    return f"Linux {platform.release()}, with {', '.join(kinds)} links" + slow * (kinds[0] is LinkKind.PERF)


def _events() -> str:
    Events().close()
    return "forks, execs and mappings can be followed"


def _bcc() -> str:
    compile_probes(all_readers(), cached=False)
    return "compiles the probes"


def _probes() -> str:
    maps = Maps(Limits(processes=1, threads=4, rows=1))
    programs = Programs(compile_probes(all_readers()), maps)
    for reader in all_readers():
        programs.reader(reader)
    maps.control.running = True
    costs = calibrate(maps, Linker(programs, link_kinds()[0]))
    if not any(maps.control.used):
        return "not tried, as this process may not run code from memory files"
    stepped = units.duration(costs.of_call(1, 1))
    return f"a traced call costs about {units.duration(costs.of_call(0, 1))}, or {stepped} where it is single-stepped"


def _sampler() -> str:
    maps = Maps(Limits(processes=1, threads=4, rows=1))
    with closing(maps), closing(KernelSampler(compile_sampler(), maps, wait_libs=0)) as sampler:
        sampler.tick_every(1_000_000_000)
    return "can tell why a rank is late"


def _libdw() -> str:
    if not ctypes.util.find_library("dw"):
        raise TraceError(
            "elfutils is not installed, so there are no source lines and no `stuck`",
            "Install it: apt install libdw1, or dnf install elfutils-libs.",
        )
    return "reads source lines and stacks"


def _gpus() -> str:
    if not has_driver():
        return "none are read, as NVIDIA's driver is not loaded"
    started, read, end_s = None, {}, time.monotonic() + _NVML_S
    with closing(NvmlChild()) as child, suppress(EOFError):
        while not (started and len(read) == started.gpus) and time.monotonic() < end_s:
            for message in child.receive(1):
                if isinstance(message, Failed):
                    what = "fails" if message.index is None else f"cannot read GPU {message.index}"
                    raise TraceError(f"NVML {what}: {message.why}", "" if message.lost else CURE)
                if isinstance(message, Started):
                    started = message
                elif isinstance(message, Reading):
                    read[message.index] = message
    if not started or len(read) < started.gpus:
        raise TraceError(f"NVML gives no answer within {_NVML_S} s", "See whether nvidia-smi hangs too.")
    devices = [device for reading in read.values() for device in reading.devices]
    parts = [f"NVML reads {units.plural(len(read), 'GPU')}, with driver {started.driver or units.UNKNOWN}"]
    parts += ["MIG devices have no figure of use"] * any(device.mig is not None for device in devices)
    parts += ["some do not list their processes"] * any(device.contexts is None for device in devices)
    parts += ["some report no Xid errors"] * (not all(reading.xids_watched for reading in read.values()))
    return printable("; ".join(parts))
