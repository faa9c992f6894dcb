"""The [gpu] table of a GPU runtime's catalog file: what the findings need to know about its functions."""

import tomllib
from dataclasses import dataclass, fields
from functools import cache, cached_property

from ebpf_trace.catalog.located import Table
from ebpf_trace.catalog.patterns import Patterns
from ebpf_trace.catalog.roles import Role, catalog_files, with_role


@dataclass(frozen=True)
class GpuRuntime:
    platform: str
    """The name that findings use, such as CUDA. A driver and the runtime above it have the same one."""
    above_driver: bool
    """The library passes its work on to a driver library of the platform, so the two see the same calls."""
    nvml: bool
    """NVML has figures for its GPUs."""
    allocations: Patterns
    """Functions that allocate a buffer outside any pool."""
    releases: Patterns
    """Functions that free such a buffer."""
    copies: Patterns
    waiting_copies: Patterns
    """Copies that a framework calls in place of a sync, so that their time is a wait for the GPU."""
    queries: Patterns
    """Functions that ask whether the GPU has finished, and do not wait for it."""
    start_up: Patterns
    """Functions that set up a context or load code. Their time is neither work nor waiting."""
    expected_to_fail: Patterns
    """Functions that a healthy program calls expecting an error."""
    harmless_errors: Patterns
    """Names of error codes that report no fault."""
    often_harmless: Patterns
    """Functions whose usual error is a harmless one. They are ignored where only a count of errors is known."""

    @cached_property
    def harmless_without_codes(self) -> Patterns:
        """The functions whose errors are ignored where their codes are not known, as in Prometheus."""
        return Patterns((*self.expected_to_fail.patterns, *self.often_harmless.patterns))


def parse_gpu(library: Table) -> GpuRuntime:
    keys = [field.name for field in fields(GpuRuntime)]
    table = library.table("gpu", keys)
    patterns = (table.patterns(key, Patterns) for key in keys[3:])
    return GpuRuntime(table.required("platform"), table.get("above_driver", False), table.get("nvml", False), *patterns)


@cache
def gpu_runtime(lib: str) -> GpuRuntime:
    """`lib` names a built-in library with the role `gpu_runtime`."""
    path = catalog_files()[lib]
    text = path.read_text(encoding="utf-8")
    return parse_gpu(Table(tomllib.loads(text), None, str(path), text.split("\n")))


def waits_for_gpu(lib: str, function: str, category: str) -> bool:
    """Whether the function blocks until the GPU has finished some work."""
    if category not in ("sync", "copy") or lib not in with_role(Role.GPU_RUNTIME):
        return False
    runtime = gpu_runtime(lib)
    return function not in runtime.queries if category == "sync" else function in runtime.waiting_copies
