"""`ebpf-trace doctor`: whether this machine can trace, and the cure for what it lacks."""

import ctypes.util
import platform
from collections.abc import Callable
from contextlib import closing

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
from ebpf_trace.views import units


@click.command("doctor")
def command() -> int:
    """Check the kernel, privileges and BCC."""
    checks: list[tuple[str, Callable[[], str], set[str]]] = [
        ("privileges", _privileges, set()),
        ("kernel", _kernel, {"privileges"}),
        ("events", _events, {"privileges"}),
        ("BCC", _bcc, set()),
        ("probes", _probes, {"privileges", "kernel", "BCC"}),
        ("sampler", _sampler, {"privileges", "kernel", "BCC"}),
        ("libdw", _libdw, set()),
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
    if not maps.control.threads_used:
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
