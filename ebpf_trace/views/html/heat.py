"""The heat map of ranks against time. Its colours darken steadily, so it also reads in grey."""

from collections.abc import Iterator
from math import ceil

from ebpf_trace.analysis.heat import Band, HeatMap, heat_map
from ebpf_trace.profile.history import MOST_SLICES
from ebpf_trace.profile.jobs import Job
from ebpf_trace.views import clock, units
from ebpf_trace.views.html import png
from ebpf_trace.views.html.markup import WIDTH, Markup, box, join, label, legend, note, plot, rule, tag

_MOST_BANDS = 128
_MOST_DRAWN = 16
"""With more bands than this the map is an image, and only a band has a tooltip."""
_SCALE = ("#fbf3b9", "#dcebab", "#b3dba6", "#86c7ab", "#5db0b4", "#3f94b5", "#2f76ab", "#295897", "#223d78", "#172452")
_LEFT, _RIGHT, _TOP = 84, 84, 4
_ACROSS = WIDTH - _LEFT - _RIGHT
_LINE = 14
_HATCH = tag("pattern", rule(0, 6, 6, 0), id="hatch", width=6, height=6, patternUnits="userSpaceOnUse")


def ranks_against_time(job: Job) -> Markup | None:
    whole = heat_map(job.processes, _MOST_BANDS, MOST_SLICES + 1)
    if whole is None:
        return None
    # Of a job that has ended, the last half minute shows only how it shut down.
    has_recent = any(process.recent and not process.ended for process in job.processes)
    recent = heat_map(job.processes, _MOST_BANDS, MOST_SLICES + 1, recent=True) if has_recent else None
    recent = recent if recent and 4 * recent.column_ms <= whole.column_ms else None
    grouped = f" A row shows the least of {whole.ranks_per_band} neighbouring ranks." * (whole.ranks_per_band > 1)
    return join(
        [
            legend((colour, f"{10 * step}-{10 * step + 10}%") for step, colour in enumerate(_SCALE)),
            _drawing(whole),
            join([note("The last half minute:"), _drawing(recent)]) if recent else None,
            note(
                f"The share of each {units.duration(whole.column_ms * 1e6)} that a rank spent in communication. A late "
                f"rank waits least, so it is a light stripe.{grouped} Hatched time was not seen, or is outside Init "
                f"and Finalize. Times are {clock.zone(whole.start_ms)}."
            ),
        ]
    )


def _colour(share: float | None) -> str:
    return png.CLEAR if share is None else _SCALE[min(int(share * len(_SCALE)), len(_SCALE) - 1)]


def _who(band: Band) -> str:
    return f"rank{'s' * (band.first != band.last)} {band.title}"


def _drawing(found: HeatMap) -> Markup:
    step = min(max(384 // len(found.bands), 3), 24)
    height = step * len(found.bands)
    shapes = [_HATCH, box(_LEFT, _TOP, _ACROSS, height, "url(#hatch)")]
    if len(found.bands) > _MOST_DRAWN:
        colours = [list(map(_colour, band.shares)) for band in found.bands]
        shapes.append(png.image(colours, _LEFT, _TOP, _ACROSS, height))
    named_until = 0.0
    for index, band in enumerate(found.bands):
        top = _TOP + index * step
        baseline = top + step / 2 + 4
        late = "" if band.late is None else f"rank {band.late}"
        if len(found.bands) > _MOST_DRAWN:
            shapes.append(
                box(_LEFT, top, _ACROSS, step, "transparent", _who(band) + f": {late} waits least" * bool(late))
            )
        else:
            shapes += _cells(found, band, top, step)
        if index % (1 << (ceil(_LINE / step) - 1).bit_length()) == 0:
            shapes.append(label(_LEFT - 8, baseline, f"rank {band.first}", "end"))
        if late and baseline >= named_until:
            shapes.append(label(_LEFT + _ACROSS + 4, baseline, f"◀ {late}"))
            named_until = baseline + _LINE
    for fraction, text in clock.ticks(found.start_ms, found.end_ms, 8):
        x = _LEFT + fraction * _ACROSS
        shapes += [rule(x, _TOP + height, x, _TOP + height + 5), label(x, _TOP + height + 18, text, "middle")]
    return plot("Time in communication, by rank and time", _TOP + height + 24, shapes)


def _cells(found: HeatMap, band: Band, top: float, height: float) -> Iterator[Markup]:
    width = _ACROSS / found.columns
    for column, share in enumerate(band.shares):
        if share is not None:
            tip = f"{_who(band)} at {clock.of(found.start_ms + column * found.column_ms)}: {units.percent(share, 0)}"
            yield box(_LEFT + column * width, top, width + 0.5, height - 1, _colour(share), tip)
