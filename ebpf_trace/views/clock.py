"""Clock times for the axis of a plot, in the local time zone as findings give them."""

import time

_DAY_S = 86_400
_STEPS_S = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10_800, 21_600, 43_200, _DAY_S)


def ticks(start_ms: int, end_ms: int, most: int) -> list[tuple[float, str]]:
    """At most `most` round times, each as its fraction of the way from the start to the end, and its label."""
    span_s = (end_ms - start_ms) / 1000
    least_s = span_s / max(most, 1)
    step_s = next((step for step in _STEPS_S if step >= least_s), int(least_s // _DAY_S + 1) * _DAY_S)
    offset_s = time.localtime(start_ms // 1000).tm_gmtoff
    first_s = -(-(start_ms + offset_s * 1000) // (step_s * 1000)) * step_s - offset_s
    form = "%b %d" if step_s >= _DAY_S else "%a %H:%M" if span_s > _DAY_S else "%H:%M" if step_s >= 60 else "%H:%M:%S"
    found = [
        ((second - start_ms / 1000) / span_s, time.strftime(form, time.localtime(second)))
        for second in range(first_s, -(-end_ms // 1000), step_s)
    ]
    return found or [(0, of(start_ms))]


def of(moment_ms: int) -> str:
    return time.strftime("%H:%M:%S", time.localtime(moment_ms // 1000))


def zone(moment_ms: int) -> str:
    return time.localtime(moment_ms // 1000).tm_zone
