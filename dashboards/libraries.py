"""PromQL matchers for the catalog's libraries by role, so that no dashboard or rule lists them by hand."""

from collections.abc import Iterable

from ebpf_trace.catalog.gpu import gpu_runtime
from ebpf_trace.catalog.patterns import expression
from ebpf_trace.catalog.roles import PARALLEL, Role, with_role

_GPU_RUNTIMES = {lib: gpu_runtime(lib) for lib in with_role(Role.GPU_RUNTIME)}


def _any_of(label: str, expressions: Iterable[str]) -> str:
    return f'{label}=~"{"|".join(sorted(set(expressions)))}"'


PARALLEL_LIBS = _any_of("lib", with_role(*PARALLEL))
GPU_LIBS = _any_of("lib", _GPU_RUNTIMES)
GPU_COLLECTIVE_LIBS = _any_of("lib", with_role(Role.GPU_COLLECTIVES))
GPU_DRIVERS = _any_of("lib", (lib for lib, runtime in _GPU_RUNTIMES.items() if not runtime.above_driver))
HARMLESS_GPU_FUNCTIONS = _any_of(
    "function",
    (expression(pattern) for runtime in _GPU_RUNTIMES.values() for pattern in runtime.harmless_without_codes.patterns),
)
"""The GPU functions that fail in a healthy job."""
