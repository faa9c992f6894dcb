"""The latency distributions of the functions that take the most time, on one logarithmic axis."""

from collections.abc import Sequence
from math import ceil, floor, log10, sqrt

from ebpf_trace.profile.histogram import LATENCY
from ebpf_trace.profile.model import FunctionRow
from ebpf_trace.profile.names import short_name
from ebpf_trace.views import units
from ebpf_trace.views.html.markup import WIDTH, Markup, box, clipped, join, label, note, plot, rule

_MOST_FUNCTIONS = 12
_LEFT, _RIGHT, _STEP, _TOP = 190, 150, 40, 18


def _bounds_ns(index: int) -> tuple[int, int]:
    """A bucket's bounds on the logarithmic axis. The first and last buckets have no finite width, so they get one."""
    lower = max(LATENCY.lower(index) - 1, 1)
    return lower, max(LATENCY.upper(index) or 2 * lower, lower + 1)


def _decade(power: int) -> str:
    unit = min(power // 3, 3)
    return f"{10 ** (power - 3 * unit):,} {('ns', 'us', 'ms', 's')[unit]}"


def latencies(totals: Sequence[FunctionRow]) -> Markup | None:
    rows = [row for row in totals if row.latency][:_MOST_FUNCTIONS]
    if not rows:
        return None
    first = floor(log10(min(_bounds_ns(row.latency[0][0])[0] for row in rows)))
    last = ceil(log10(max(_bounds_ns(row.latency[-1][0])[1] for row in rows)))

    def x_of(time_ns: float) -> float:
        return _LEFT + (log10(time_ns) - first) / (last - first) * (WIDTH - _LEFT - _RIGHT)

    bottom = _TOP + _STEP * len(rows)
    shapes = [label(WIDTH - 70, 12, "p50", "end"), label(WIDTH, 12, "p99", "end")]
    for power in range(first, last + 1):
        x = x_of(10**power)
        shapes += [rule(x, _TOP, x, bottom + 4), label(x, bottom + 18, _decade(power), "middle")]
    for number, row in enumerate(rows, 1):
        base = _TOP + number * _STEP
        shapes += [
            rule(_LEFT, base, WIDTH - _RIGHT, base),
            label(_LEFT - 10, base - 8, clipped(short_name(row.name), 24) + (" ~" if row.sampled else ""), "end"),
            label(WIDTH - 70, base - 8, units.duration(row.p50_ns), "end"),
            label(WIDTH, base - 8, units.duration(row.p99_ns), "end"),
        ]
        peak = max(count for _, count in row.latency) or 1
        for index, count in row.latency:
            lower_ns, upper_ns = _bounds_ns(index)
            height = max((_STEP - 6) * sqrt(count / peak), 2.0)
            about = units.duration((lower_ns + upper_ns) / 2)
            tip = f"{short_name(row.name)}: {units.plural(count, 'call')} of about {about}"
            shapes.append(box(x_of(lower_ns), base - height, x_of(upper_ns) - x_of(lower_ns), height, "#2f6fb5", tip))
    explanation = note("Height is the square root of the number of calls, so that rare slow calls stay visible.")
    return join([plot("Latency distributions", bottom + 24, shapes), explanation])
