"""The host's calls to CUDA or HIP, and the GPUs, in one job or in all."""

from grafana_foundation_sdk.models import dashboard as model

from dashboards import pages, panels
from dashboards.libraries import GPU_DRIVERS, GPU_LIBS
from dashboards.panels import BYTES_PER_S, COUNT, PER_S, SECONDS, Column, Panel, graph, listing
from dashboards.queries import JOB, calls, rate, seconds, top

_JOBS = 'slurm_job=~"$slurm_job", launch=~"$launch", user=~"$user", namespace=~"$namespace"'
_CALLS = f"{_JOBS}, {GPU_LIBS}"
"""Selects both runtime and driver. The runtime calls the driver, so no panel adds the two together."""
_BY_FUNCTION = "{{function}}"


def _of(category: str) -> str:
    return f'{_CALLS}, category="{category}"'


def _calls() -> list[Panel]:
    errors = f"sum by ({JOB}, instance, function) (ebpf_trace_errors_total{{{_CALLS}}}) > 0"
    return [
        graph(
            "Threads in GPU calls",
            "Seconds in finished calls, a second. Waiting in sync means that the GPU is busy.",
            COUNT,
            {"{{lib}} {{category}}": seconds(_CALLS, "lib, category")},
        ),
        graph(
            "Calls",
            "For a sampled function it includes an estimate.",
            PER_S,
            {_BY_FUNCTION: top(calls(_CALLS, "function"))},
        ),
        graph(
            "Errors",
            "Some queries, such as cuPointerGetAttribute, fail in a healthy job.",
            PER_S,
            {_BY_FUNCTION: top(rate("errors_total", _CALLS, "function") + " > 0")},
        ),
        listing(
            "Failed calls", "Since each job was first traced.", Column("Errors", COUNT, top(errors, 100)), width=12
        ),
    ]


def _kernels() -> list[Panel]:
    launches = rate("kernel_launches_total", _JOBS, "kernel")
    enqueue = f"{rate('kernel_launch_seconds_total', _JOBS, 'kernel')} / {top(launches + ' > 0')}"
    return [
        graph("Launches", "Of the calls that were counted.", PER_S, {"{{kernel}}": top(launches)}),
        graph("Mean time to enqueue", "Not the kernel's time on the GPU.", SECONDS, {"{{kernel}}": enqueue}),
        panels.latencies("Latency of launches", "The driver's calls.", f"{_of('launch')}, {GPU_DRIVERS}"),
        panels.latencies("Latency of syncs", "The driver's calls.", f"{_of('sync')}, {GPU_DRIVERS}"),
    ]


def _memory() -> list[Panel]:
    copied = rate("bytes_total", _of("copy"), "function")
    return [
        graph("Bytes copied", "Of the calls that were counted.", BYTES_PER_S, {_BY_FUNCTION: copied}, width=8),
        graph(
            "Mean size of a copy",
            "Many copies of a few KiB cost far more than one large one.",
            panels.BYTES,
            {_BY_FUNCTION: f"{copied} / ({rate('call_duration_seconds_count', _of('copy'), 'function')} > 0)"},
            width=8,
        ),
        graph(
            "Memory calls",
            "Allocating and freeing at every step is slow: keep the buffers, or use a pool.",
            PER_S,
            {_BY_FUNCTION: top(calls(_of("memory"), "function"))},
            width=8,
        ),
    ]


def _gpus() -> list[Panel]:
    def of(metric: str) -> str:
        return f"ebpf_trace_gpu_{metric}{{{_JOBS}}}"

    def each(title: str, about: str, unit: str, query: str, legend: str = "") -> Panel:
        return graph(title, about, unit, {"{{instance}} GPU {{gpu}}" + legend: query}, width=8)

    def by_gpu(query: str, how: str = "max", more: str = "") -> str:
        return f"{how} by (instance, gpu{more}) ({query})"

    lowered = by_gpu(of("lowered_ratio"), more=", reason")
    errors = f"time() - max by ({JOB}, instance, gpu, xid) ({of('xid_time_seconds')})"
    return [
        each(
            "GPU use",
            "The ten least busy. A wait in NCCL counts as use.",
            panels.SHARE,
            f"bottomk(10, {by_gpu(of('use_ratio'))})",
        ),
        each(
            "GPU memory",
            "The ten GPUs on which these jobs hold most.",
            panels.BYTES,
            top(by_gpu(of("memory_bytes"), "sum")),
        ),
        each("GPU power", "The ten that draw most.", "watt", top(by_gpu(of("power_watts")))),
        each(
            "GPU clock", "The ten slowest, while they are busy.", "hertz", f"bottomk(10, {by_gpu(of('clock_hertz'))})"
        ),
        each(
            "Lowered clocks",
            "A busy GPU is meant to reach its power cap.",
            panels.SHARE,
            top(f"{lowered} > 0"),
            " {{reason}}",
        ),
        listing(
            "Xid errors",
            "Of the jobs that are still exported.",
            Column("Time since", SECONDS, errors),
            width=8,
            least_first=True,
        ),
    ]


def page() -> model.Dashboard:
    users = f"ebpf_trace_call_duration_seconds_count{{{GPU_LIBS}}}"
    titles = {"slurm_job": "Slurm job", "launch": "Launch", "user": "User", "namespace": "Namespace"}
    variables = [pages.any_of(label, title, users) for label, title in titles.items()]
    rows = {"Calls": _calls(), "GPUs": _gpus(), "Kernels": _kernels(), "Memory": _memory()}
    return pages.page("cuda", "CUDA and HIP", variables, rows)
