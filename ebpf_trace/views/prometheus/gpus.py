"""The gauges of each rank's GPUs, over the last seconds. They take only the room that a scrape has left."""

from collections.abc import Iterator, Sequence

from ebpf_trace.profile.gpus import REASONS, Gpu, in_use
from ebpf_trace.profile.model import Process
from ebpf_trace.views.prometheus import metrics
from ebpf_trace.views.prometheus.measurements import label_value
from ebpf_trace.views.prometheus.metrics import Labels, Values

Group = list[tuple[Labels, Values]]
"""Series that are shown together or not at all."""


def groups(processes: Sequence[Process]) -> Iterator[Group]:
    """One job's series: the errors first, then each running rank's GPUs.

    Of several processes with the same rank, or none, on one GPU, the first stands for all.
    """
    errors: dict[Labels, Values] = {}
    figures: dict[Labels, Group] = {}
    for process in processes:
        recent = {gpu.uuid: gpu for gpu in process.recent_gpus}
        for gpu in in_use(process.gpus):
            labels = ("rank", "" if process.rank is None else str(process.rank)), ("gpu", gpu.number)
            for xid in gpu.xids:
                values = errors.setdefault((*labels, ("xid", str(xid.code))), {})
                values[metrics.GPU_XID_TIME, 0] = max(values.get((metrics.GPU_XID_TIME, 0), 0), xid.last_time * 1e9)
            if gpu.lost:
                errors[labels] = {(metrics.GPU_LOST, 0): 1}
            if gpu.uuid in recent and len(figures.get(labels, ())) < 2:
                figures[labels] = [_info(labels, gpu), *_figures(labels, recent[gpu.uuid])]
            elif gpu.xids or gpu.lost:
                figures.setdefault(labels, [_info(labels, gpu)])
    yield from ([each] for each in errors.items())
    yield from figures.values()


def _info(labels: Labels, gpu: Gpu) -> tuple[Labels, Values]:
    about = (("uuid", gpu.uuid), ("model", gpu.model or ""), ("xids_watched", str(gpu.xids_watched).lower()))
    return (*labels, *((name, label_value(text)) for name, text in about)), {(metrics.GPU_INFO, 0): 1}


def _figures(labels: Labels, gpu: Gpu) -> Iterator[tuple[Labels, Values]]:
    values = {
        metrics.GPU_USE: gpu.use,
        metrics.GPU_OWN_USE: gpu.own_use,
        metrics.GPU_FOREIGN_USE: gpu.foreign_use,
        metrics.GPU_MEMORY: gpu.memory_bytes,
        metrics.GPU_TOTAL_MEMORY: gpu.total_memory_bytes,
        metrics.GPU_POWER: gpu.power_w,
        metrics.GPU_POWER_LIMIT: gpu.power_limit_w,
        metrics.GPU_CLOCK: gpu.clock_mhz and gpu.clock_mhz * 1e6,
        metrics.GPU_MAX_CLOCK: gpu.max_clock_mhz and gpu.max_clock_mhz * 1e6,
    }
    yield labels, {(metric, 0): value for metric, value in values.items() if value is not None}
    # A mean over time needs the zeros too.
    for reason in REASONS if gpu.lowered_ns is not None else ():
        yield (*labels, ("reason", reason)), {(metrics.GPU_LOWERED, 0): gpu.lowered(reason)}
