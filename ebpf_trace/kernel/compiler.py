"""Compiles probes/ into BPF instructions. It uses BCC, and needs no kernel headers."""

import json
import subprocess
import sys
import threading
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

from ebpf_trace import PROBES
from ebpf_trace.errors import TraceError
from ebpf_trace.kernel import bcc_child, hold_records, sampler_records  # noqa: F401 (they declare records to check)
from ebpf_trace.kernel.bytecode import patch
from ebpf_trace.kernel.c_types import layout_checks
from ebpf_trace.kernel.compiled import Compiled, find, keep, key_of

_PYTHONS = ("/usr/bin/python3", sys.executable)
_INSTALL = "Install it: apt install python3-bpfcc, or dnf install python3-bcc. PyPI's bcc is something else."
_KERNEL_FIELDS = (
    ("task_struct", "group_leader"),
    ("task_struct", "pid"),
    ("task_struct", "utask"),
    ("task_struct", "sas_ss_sp"),
    ("task_struct", "sas_ss_size"),
    ("uprobe_task", "return_instances"),
    ("return_instance", "stack"),
    ("return_instance", "orig_ret_vaddr"),
    ("return_instance", "next"),
    ("task_struct", "nvcsw"),
    ("task_struct", "nivcsw"),
    ("task_struct", "se"),
    ("sched_entity", "sum_exec_runtime"),
    ("task_struct", "blocked"),
    ("task_struct", "mm"),
    ("mm_struct", "exec_vm"),
    ("task_struct", "files"),
    ("files_struct", "fdt"),
    ("fdtable", "fd"),
    ("file", "f_inode"),
    ("inode", "i_ino"),
    ("inode", "i_size"),
    ("inode", "i_ctime_sec|__i_ctime|i_ctime"),
)
"""The fields of kernel structures that the probes read. Each one's offset becomes a macro, such as UTASK_OFFSET.

A field that has been renamed has its names from the newest to the oldest.
"""
_NANOSECONDS = ("inode", "i_ctime_nsec|__i_ctime|i_ctime")
"""Before Linux 6.11 a ctime is one structure, and its nanoseconds are its second word."""
_SAMPLER_FIELDS = {
    "task_struct": "group_leader utask __state on_cpu pid comm thread_pid real_cred se min_flt maj_flt nvcsw nivcsw"
    " wake_cpu",
    "uprobe_task": "return_instances",
    "return_instance": "stack orig_ret_vaddr next",
    "pid": "level numbers",
    "cred": "uid",
    "sched_entity": "cfs_rq",
    "cfs_rq": "rq throttle_count",
    "rq": "curr cpu",
}
"""The same for the sampler, whose macros are like TASK_STRUCT_PID. The scheduler's depend on the kernel's options."""
_SCHEDULER = ("sched_entity", "cfs_rq", "rq")
_BESIDE_TRACER = "wait"
"""The first child compiles this reader too, so that both take about as long."""
_one_at_a_time = threading.Lock()
"""With it, two compilations share one reading of our source and of BTF."""


def compile_source(source: str, programs: Sequence[str], flags: Sequence[str] = ()) -> Compiled:
    """Returns the instructions of each named program. They still refer to a map by its index in `enum map`."""
    probes = PROBES.resolve()
    for python in filter(lambda path: Path(path).exists(), _PYTHONS):
        with subprocess.Popen(
            [python, "-I", bcc_child.__file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            env={"BCC_KERNEL_SOURCE": str(probes / "headers"), "PATH": "/usr/sbin:/usr/bin:/sbin:/bin"},
            start_new_session=True,  # A Ctrl-C must reach only us.
        ) as child:
            # We read BTF while the child imports BCC.
            with _one_at_a_time:
                request = {"source": source, "flags": [f"-I{probes}", *flags, *_offset_flags()], "programs": programs}
            answer, messages = child.communicate(json.dumps(request))
        if child.returncode == 0:
            raw = Compiled(**json.loads(answer))
            return raw._replace(
                programs={name: patch(bytes.fromhex(code)).hex() for name, code in raw.programs.items()}
            )
        if child.returncode != bcc_child.NO_BCC:
            lines = messages.splitlines() or [f"status {child.returncode}"]
            cause = next((line for line in lines if "error" in line), lines[-1])
            raise TraceError(f"BCC could not compile the probes: {cause}", "Run `ebpf-trace doctor`.")
    raise TraceError("BCC is not installed for the system's Python", _INSTALL)


@cache
def _offset_flags() -> list[str]:
    from ebpf_trace.kernel import btf  # Only the first run on a kernel compiles, so the others skip this import.

    fields = (*_KERNEL_FIELDS, _NANOSECONDS)
    try:
        offsets = btf.field_offsets(Path(btf.VMLINUX).read_bytes(), fields)
    except (OSError, btf.BadBtf) as error:
        raise TraceError(f"cannot read this kernel's BTF: {error}", "Run `ebpf-trace doctor`.") from None
    macros = {field.partition("|")[0].upper(): offset for (_, field), offset in zip(fields, offsets, strict=True)}
    macros["I_CTIME_NSEC"] += 8 * (macros["I_CTIME_NSEC"] == macros["I_CTIME_SEC"])
    return [f"-D{name}_OFFSET={offset}" for name, offset in macros.items()]


def compile_probes(readers: Iterable[str], timeline: bool = False, cached: bool = True) -> dict[str, bytes]:
    """Compiles the tracer's own programs and read_NAME for each reader, in two children at the same time."""
    files, readers = ["tracer.c", "holds.c"], set(readers)
    programs = ["probe", "thread_ends", "find_caller", "libraries_change"]
    if _BESIDE_TRACER in readers:
        readers.remove(_BESIDE_TRACER)
        files.append(f"readers/{_BESIDE_TRACER}.c")
        programs.append(f"read_{_BESIDE_TRACER}")
    with ThreadPoolExecutor(1) as other:
        half = other.submit(compile_readers, readers, timeline, cached)
        return _compile(files, programs, timeline, cached) | half.result()


def compile_readers(readers: Iterable[str], timeline: bool, cached: bool = True) -> dict[str, bytes]:
    names = sorted(readers)
    files, programs = [f"readers/{name}.c" for name in names], [f"read_{name}" for name in names]
    return _compile(files, programs, timeline, cached) if names else {}


def _compile(files: Sequence[str], programs: Sequence[str], timeline: bool, cached: bool) -> dict[str, bytes]:
    with _one_at_a_time:
        flags = [f"-DLAYOUT_CHECKS={' '.join(layout_checks())}", *(["-DTIMELINE"] if timeline else [])]
        key = key_of([*programs, *flags])
    compiled = find(key) if cached else None
    if compiled is None:
        compiled = compile_source(_source(files), programs, flags)
        keep(key, compiled)
    return {name: bytes.fromhex(code) for name, code in compiled.programs.items()}


def compile_sampler(cached: bool = True) -> Compiled:
    programs, flags = ["tick", "look_at", "look_here", "find_threads"], [f"-DLAYOUT_CHECKS={' '.join(layout_checks())}"]
    key = key_of([*programs, *flags])
    if cached and (compiled := find(key)):
        return compiled
    from ebpf_trace.kernel import btf

    fields = [(structure, field) for structure, names in _SAMPLER_FIELDS.items() for field in names.split()]
    try:
        offsets, iterator = btf.optional_offsets(Path(btf.VMLINUX).read_bytes(), fields, "bpf_iter_task")
    except (OSError, btf.BadBtf) as error:
        raise TraceError(f"cannot read this kernel's BTF: {error}") from None
    missing = [field for field, offset in zip(fields, offsets, strict=True) if offset < 0]
    if needed := [".".join(field) for field in missing if field[0] not in _SCHEDULER]:
        raise TraceError(f"this kernel has no {needed[0]}")
    flags += [f"-D{'_'.join(field).upper()}=({offset})" for field, offset in zip(fields, offsets, strict=True)]
    compiled = compile_source(_source(["sampler.c"]), programs, flags)
    compiled = compiled._replace(iterator=iterator, missing=tuple(map(".".join, missing)))
    keep(key, compiled)
    return compiled


def _source(files: Sequence[str]) -> str:
    """BCC finds programs only in the text that it is given, not in what that includes."""
    texts = (f'#line 1 "{file}"\n{(PROBES / file).read_text()}' for file in (*files, "layout_checks.c"))
    return '#include "all_records.h"\n' + "".join(texts)


def all_readers() -> list[str]:
    return [path.stem for path in PROBES.glob("readers/*.c")]
