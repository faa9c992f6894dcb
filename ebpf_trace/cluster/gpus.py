"""A job's GPUs, turned back from their series into the rows of a profile."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ebpf_trace.analysis.gpu_waits import gpu_collectives
from ebpf_trace.cluster.series import JobSeries, host_of, number_in
from ebpf_trace.profile.gpus import REASONS, Gpu, Xid
from ebpf_trace.profile.model import FunctionRow, Process
from ebpf_trace.text import printable

_WHERE = ("instance", "rank", "gpu")
_ByRank = Mapping[tuple[str, int | None], Sequence[Gpu]]


def read_gpus(series: JobSeries, window_s: int) -> _ByRank:
    """By host and rank. The figures are means over the window."""

    def over(function: str, name: str, *more: str) -> dict[tuple[str, ...], float]:
        return series.over_time(function, f"gpu_{name}", window_s, *_WHERE, *more)

    if not (known := over("last", "info", "uuid", "model", "xids_watched")):
        return {}
    means = {
        name: over("avg", name)
        for name in ("use_ratio", "own_use_ratio", "foreign_use_ratio", "power_watts", "clock_hertz")
    }
    latest = {name: over("last", name) for name in ("total_memory_bytes", "power_limit_watts", "max_clock_hertz")}
    figures = {**means, **latest, "memory_bytes": over("max", "memory_bytes")}
    lowered, lost = over("avg", "lowered_ratio", "reason"), over("last", "lost")
    xids = defaultdict(list)
    for (*place, code), time in over("last", "xid_time_seconds", "xid").items():
        xids[tuple(place)].append(Xid(number_in(code) or 0, 1, min(max(time, 0), 2**35)))
    found = defaultdict(list)
    for instance, rank, number, uuid, model, watched in known:
        key, window_ns = (instance, rank, number), window_s * 10**9
        own = {name: values[key] for name, values in figures.items() if key in values}
        index, _, mig = number.partition(":")
        lowered_ns = {reason: round(lowered.get((*key, reason), 0) * window_ns) for reason in REASONS}
        gpu = Gpu(
            uuid=printable(uuid),
            index=number_in(index) or 0,
            mig=number_in(mig),
            model=printable(model) or None,
            observed_ns=window_ns,
            use=own.get("use_ratio"),
            own_use=own.get("own_use_ratio"),
            foreign_use=own.get("foreign_use_ratio"),
            memory_bytes=round(own.get("memory_bytes", 0)) or None,
            total_memory_bytes=round(own.get("total_memory_bytes", 0)) or None,
            power_w=own.get("power_watts"),
            power_limit_w=own.get("power_limit_watts"),
            clock_mhz=own.get("clock_hertz", 0) / 1e6 or None,
            max_clock_mhz=own.get("max_clock_hertz", 0) / 1e6 or None,
            lowered_ns=lowered_ns if (*key, REASONS[0]) in lowered else None,
            xids=tuple(xids[key]),
            xids_watched=watched == "true",
            lost=key in lost,
        )
        found[host_of(instance), number_in(rank)].append(gpu)
    return found


def with_gpus(processes: Sequence[Process], gpus: _ByRank) -> tuple[Process, ...]:
    """Gives each rank its GPUs, and adds an entry for each GPU of the processes that have no rank."""
    ranks = (
        process if process.rank is None else _having(process, gpus.get((process.host or "", process.rank), ()))
        for process in processes
    )
    rankless = ((host, gpu) for (host, rank), rows in gpus.items() if rank is None for gpu in rows)
    return (*ranks, *(_having(Process(None, "?", host=host), [gpu]) for host, gpu in rankless))


def _having(process: Process, gpus: Sequence[Gpu]) -> Process:
    return replace(process, gpus=tuple(gpus), recent_gpus=tuple(gpus))


def with_collectives(processes: Sequence[Process], functions: Sequence[FunctionRow]) -> tuple[Process, ...]:
    """Prometheus has calls only for the whole job. If its GPUs communicate, every rank takes part."""
    rows = gpu_collectives(functions)[:1]
    return tuple(
        replace(each, functions=(*each.functions, *rows)) if each.gpus or each.rank is not None else each
        for each in processes
    )
