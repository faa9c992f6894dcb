"""The heat map of ranks against time. A cell's height and colour give its share of time in MPI and SHMEM."""

from functools import lru_cache

from ebpf_trace.analysis.heat import HeatMap, heat_map
from ebpf_trace.profile.jobs import Job, jobs_of
from ebpf_trace.text import printable
from ebpf_trace.views import clock, marks, units
from ebpf_trace.views.grid import Line
from ebpf_trace.views.live import charts
from ebpf_trace.views.live.frame import Frame

_CHROME = 2
"""The title and the axis."""
_LABEL_WIDTH = 12
_THICKEST = 6


@lru_cache(maxsize=4)
def heat_panel(frame: Frame, whole_run: bool, width: int, height: int) -> list[Line]:
    """The map of the job with the most ranks. Empty if there is no history, or no room.

    A row of one rank ends in its present share. A row of several ends in the one that is late, if any is.
    """
    job = max(jobs_of(frame.profile), key=lambda job: len(job.ranks), default=None)
    if job is None or not job.ranks or height < _CHROME + 2:
        return []
    digits = len(str(job.ranks[-1]))
    grouped = len(job.ranks) > height - _CHROME
    gutter, margin = (2 * digits + 2, digits + 2) if grouped else (digits + 1, len(" ~100%"))
    room = width - gutter - margin
    found = heat_map(job.processes, height - _CHROME, room, recent=not whole_run)
    if found is None:
        return []
    thickness = min(room // found.columns, _THICKEST)
    now = {
        rank.process.rank: marks.estimate(units.percent(rank.share, 0), rank.sampled, rank.bound)
        for rank in frame.ranks
        if rank.job == job.name
    }
    lines = [_title(found, job, whole_run, width)]
    for band in found.bands:
        cells = ((glyph * thickness, style) for glyph, style in map(charts.heat_cell, band.shares))
        aside = ("" if band.late is None else f"◀{band.late}") if grouped else f"{now.get(band.first, ''):>5}"
        lines.append([(f"{band.title:>{gutter - 1}} ", "dim"), *cells, (f" {aside}", "bold")])
    return [*lines, [(" " * gutter + _axis(found, found.columns * thickness, width - gutter), "dim")]]


def _title(found: HeatMap, job: Job, whole_run: bool, width: int) -> Line:
    span = "whole run" if whole_run else f"last {units.duration((found.end_ms - found.start_ms) * 1e6)}"
    about = [f"waiting{f' in {printable(job.name)}' if job.name else ''}", span]
    about += [f"least of each {found.ranks_per_band} ranks"] * (found.ranks_per_band > 1)
    return charts.with_heat_scale(", ".join(about), width)


def _axis(found: HeatMap, length: int, room: int) -> str:
    axis = ""
    for fraction, label in clock.ticks(found.start_ms, found.end_ms, length // _LABEL_WIDTH):
        column = int(fraction * length)
        if len(axis) <= column < room - len(label):
            axis = f"{axis.ljust(column)}└{label} "
    return axis.rstrip()
