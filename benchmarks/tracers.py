"""The contestants: ebpf-trace, bpftrace, BCC's funclatency, and probes that do nothing."""

import json
import os
import re
import signal
import subprocess
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.bench import Bench, Unmeasurable, require
from ebpf_trace import PROBES, cache
from ebpf_trace.binaries.elf.file import ElfFile
from ebpf_trace.binaries.probe_points import Chooser
from ebpf_trace.kernel import bpf
from ebpf_trace.kernel.bpf import AttachType, ProgramType
from ebpf_trace.kernel.bytecode import empty_program
from ebpf_trace.kernel.features import LinkKind, link_kinds
from tests.harness import EBPF_TRACE, PATIENCE_S, running

_CACHE = cache.FOLDERS[0]
# The peers look for tracefs in one place or the other, by their version.
_TRACEFS = (
    "mount -t tmpfs none /sys/kernel/debug && mkdir /sys/kernel/debug/tracing && "
    "mount -t tracefs none /sys/kernel/debug/tracing && mount --bind /sys/kernel/debug/tracing /sys/kernel/tracing"
)


def after_mounting(mounts: str) -> list[str]:
    """Goes before a command, which then keeps its PID and has these mounts to itself."""
    return ["unshare", "--mount", "--propagation=private", "sh", "-c", f'{mounts} && exec "$@"', "sh"]


def _emptying(*folders: Path) -> list[str]:
    return after_mounting(
        " && ".join(f"mkdir -p -m 700 {it} && mount -t tmpfs -o mode=700 none {it}" for it in folders)
    )


AFTER_BOOT = _emptying(cache.RUN_FOLDER, _CACHE / "costs")
"""The probes' calibration holds for one boot, and the rest of the cache outlasts it."""
NOTHING_PARSED = _emptying(_CACHE / "files", _CACHE / "contents")
NEVER_RUN = _emptying(cache.RUN_FOLDER, _CACHE)


@dataclass(frozen=True, slots=True)
class Tracer:
    process: "subprocess.Popen[str]"
    folder: Path
    ready_s: float

    def said(self) -> str:
        return (self.folder / "said").read_text(errors="replace")

    def profile(self) -> Any:
        return json.loads((self.folder / "profile.json").read_text())

    def stop(self) -> float:
        """Seconds from Ctrl-C until it has gone."""
        began = time.perf_counter()
        self.process.send_signal(signal.SIGINT)
        if self.process.wait():
            raise Unmeasurable(f"a tracer ended with status {self.process.returncode}: {self.said()[-500:]}")
        return time.perf_counter() - began


def total(profile: Any, key: str) -> Counter[str]:
    """A field of each function's row, summed over the processes."""
    sums: Counter[str] = Counter()
    for process in profile["processes"]:
        sums.update({row["name"]: row[key] or 0 for row in process["functions"]})
    return sums


@contextmanager
def _started(folder: Path, command: Iterable[object], ready: str, env: dict[str, str]) -> Iterator[Tracer]:
    said = folder / "said"
    began = time.perf_counter()
    with said.open("w") as output, running(*command, env=env, stdout=output, stderr=output) as process:
        while not (is_ready := ready.encode() in said.read_bytes()) and process.poll() is None:
            if time.perf_counter() - began > PATIENCE_S:
                break
            time.sleep(0.002)
        tracer = Tracer(process, folder, time.perf_counter() - began)
        if not is_ready:
            raise Unmeasurable(f"a tracer did not start: {tracer.said()[-500:]}")
        yield tracer


@contextmanager
def ebpf_trace(bench: Bench, pid: int, *options: object, prefix: Sequence[str] = ()) -> Iterator[Tracer]:
    folder = bench.folder()
    command = [*prefix, EBPF_TRACE, "-p", pid, "-o", folder / "profile.json", *options]
    with _started(folder, command, "ebpf-trace: tracing", {}) as tracer:
        yield tracer


@contextmanager
def bpftrace(bench: Bench, library: Path, functions: Sequence[str]) -> Iterator[Tracer]:
    """A latency histogram of each function, as bpftrace's manual writes it, in every process that maps the file."""
    entries, returns = (",".join(f"{kind}:{library}:{name}" for name in functions) for kind in ("uprobe", "uretprobe"))
    script = (
        f"{entries} {{ @start[tid] = nsecs; }} "
        f"{returns} /@start[tid]/ {{ @ns[probe] = hist(nsecs - @start[tid]); delete(@start[tid]); }}"
    )
    # "Attaching N probes" comes before the work. This is how bpftrace's own tests learn that it is done.
    attached = "__BPFTRACE_NOTIFY_PROBES_ATTACHED"
    command = [*after_mounting(_TRACEFS), require("bpftrace"), "-e", script]
    with _started(bench.folder(), command, attached, {attached: "1"}) as tracer:
        yield tracer


def bpftrace_calls(tracer: Tracer) -> int:
    return sum(map(int, re.findall(r"^\[.*[\])] +(\d+) \|", tracer.said(), re.MULTILINE)))


@contextmanager
def funclatency(bench: Bench, library: Path, function: str, pid: int) -> Iterator[Tracer]:
    command = [*after_mounting(_TRACEFS), require("funclatency-bpfcc"), "-p", pid, f"{library}:{function}"]
    env = {"BCC_KERNEL_SOURCE": str(PROBES.resolve() / "headers"), "PYTHONUNBUFFERED": "1"}
    with _started(bench.folder(), command, "Hit Ctrl-C", env) as tracer:
        yield tracer


def funclatency_calls(tracer: Tracer) -> int:
    return sum(map(int, re.findall(r"count: (\d+)", tracer.said())))


@contextmanager
def empty_probes(library: Path, functions: Iterable[str], pid: int) -> Iterator[None]:
    """The kernel's floor: an entry and a return probe that run no code, at each function's cheapest site."""
    with library.open("rb") as file, ExitStack() as stack:
        elf = ElfFile(file.fileno())
        offsets = []
        for symbol in (elf.functions[name] for name in functions):
            sites = Chooser(elf).choose(symbol.address, symbol.size, frozenset())
            assert sites
            offsets.append(elf.offset(sites.fast.address))
        attach = AttachType.UPROBE_MULTI if LinkKind.MULTI in link_kinds() else AttachType.NONE
        program, _ = bpf.load_program("empty", empty_program(), ProgramType.PROBE, attach)
        stack.callback(os.close, program)
        for at_return in (False, True):
            for offset in offsets:
                if attach is AttachType.NONE:
                    link = bpf.attach_uprobe_event(program, file.fileno(), offset, 0, pid, at_return)
                else:
                    link = bpf.attach_uprobes(program, attach, file.fileno(), [(offset, 0)], pid, at_return)
                stack.callback(os.close, link)
        yield
