"""The table of each process's GPUs, and the live view's line about all of them."""

from collections.abc import Iterable, Sequence
from statistics import fmean

from ebpf_trace.analysis import words
from ebpf_trace.profile.gpus import REASONS, Gpu, in_use
from ebpf_trace.profile.jobs import jobs_of
from ebpf_trace.profile.model import Process, Profile
from ebpf_trace.views import tables, units
from ebpf_trace.views.grid import Column, Line, Row, Table, name

_NOTICEABLE = 0.005
_COLUMNS = (
    Column("who", left=True, cut=12),
    Column("host", left=True, cut=12, drop=5),
    Column("GPU", left=True),
    Column("model", left=True, cut=12, drop=7),
    Column("use"),
    Column("own use", drop=6),
    Column("memory", drop=3),
    Column("power", drop=4),
    Column("clock", drop=2),
    Column("lowered for", left=True, cut=14, drop=1),
    Column("Xid", left=True, cut=8),
)


def _lately(process: Process) -> list[Gpu]:
    used = {gpu.uuid for gpu in in_use(process.gpus)}
    return [gpu for gpu in process.recent_gpus if gpu.uuid in used]


def table(profile: Profile, recent: bool = False) -> Table:
    """A row for each GPU that a process works on. Those with errors come first, then the slowed, then the idle."""
    found = []
    for job in jobs_of(profile) if any(process.gpus for process in profile.processes) else ():
        for process in job.processes:
            who = words.who([process]) + (f" of {job.name}" if job.name else "")
            now = {gpu.uuid: gpu for gpu in process.recent_gpus if recent}
            for whole in in_use(process.gpus):
                # With no recent reading, the figures of a running process are not known.
                shown = now.get(whole.uuid, Gpu(whole.uuid, whole.index)) if recent and not process.ended else whole
                found.append((_urgency(whole, shown), _row(who, process, whole, shown)))
    rows = tuple(row for _, row in sorted(found, key=lambda pair: pair[0]))
    hosts = {row.cells[1].text for row in rows}
    return Table(_COLUMNS, rows).without(*["host"] * (len(hosts) < 2))


def _urgency(whole: Gpu, shown: Gpu) -> tuple[bool, float, float]:
    """Rounded, so that like GPUs stay in the order of their ranks."""
    lowered = max(shown.lowered(reason) for reason in REASONS if reason != "power_cap")
    return not (whole.xids or whole.lost), -round(lowered * 4), round((1 if shown.use is None else shown.use) * 2)


def _row(who: str, process: Process, whole: Gpu, shown: Gpu) -> Row:
    shares = {reason: shown.lowered(reason) for reason in REASONS if shown.lowered(reason) >= _NOTICEABLE}
    lowered = ", ".join(f"{reason.replace('_', ' ')} {share:.0%}" for reason, share in shares.items())
    errors = ", ".join([*(str(xid.code) for xid in whole.xids), *["lost"] * whole.lost])
    memory = units.size(shown.memory_bytes)
    if shown.memory_bytes is not None and whole.total_memory_bytes:
        memory += f" ({shown.memory_bytes / whole.total_memory_bytes:.0%})"
    cells = (
        name(who),
        name(process.host or units.UNKNOWN),
        name(whole.number, "green"),
        name(whole.model or units.UNKNOWN, "dim"),
        tables.number(shown.use, units.percent(shown.use, 0), "bold"),
        tables.number(shown.own_use, units.percent(shown.own_use, 0)),
        tables.number(shown.memory_bytes, memory),
        tables.number(shown.power_w, _out_of(shown.power_w, whole.power_limit_w, "W")),
        tables.number(shown.clock_mhz, _out_of(shown.clock_mhz, whole.max_clock_mhz, "MHz")),
        name(lowered or (units.UNKNOWN if shown.lowered_ns is None else "no"), "" if lowered else "dim"),
        name(errors or ("none" if whole.xids_watched else units.UNKNOWN), "bold red" if errors else "dim"),
    )
    return Row((who, f"GPU {whole.number}", process.host or "", whole.uuid), cells)


def _out_of(value: float | None, most: float | None, unit: str) -> str:
    if value is None:
        return units.UNKNOWN
    return f"{value:.0f}/{most:.0f} {unit}" if most else f"{value:.0f} {unit}"


def fact(processes: Iterable[Process]) -> Line | None:
    """Such as "GPU use 93%", over the last seconds."""
    uses: Sequence[float] = list(
        {gpu.uuid: gpu.use for process in processes for gpu in _lately(process) if gpu.use is not None}.values()
    )
    return [("GPU use ", "dim"), (units.percent(fmean(uses), 0), "")] if uses else None
