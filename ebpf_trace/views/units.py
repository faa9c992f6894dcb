"""Numbers as people read them: three significant digits, and a dash for what is unknown."""

from collections.abc import Iterable, Sequence
from itertools import groupby

UNKNOWN = "-"

_SECOND_NS = 1_000_000_000
_TIME_UNITS = ("ns", "us", "ms", "s")
_SIZE_UNITS = ("B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB")
_COUNT_UNITS = ("", "k", "M", "G", "T", "P", "E")


def _digits(value: float) -> str:
    # The limits are where rounding would add a fourth digit.
    return f"{value:.{2 if abs(value) < 9.995 else 1 if abs(value) < 99.95 else 0}f}"


def _scaled(value: float, step: int, units: Sequence[str]) -> tuple[str, str]:
    power = 0
    while abs(value) >= 999.5 and power < len(units) - 1:
        value /= step
        power += 1
    return _digits(value) if power else f"{value:.0f}", units[power]


def duration(ns: float | None) -> str:
    """As in `812 ns`, `8.19 us`, `41.0 ms`, `12.5 s`, `2m 05s`, `3h 20m` and `2d 04h`."""
    if ns is None:
        return UNKNOWN
    if abs(ns) < 99.95 * _SECOND_NS:
        return " ".join(_scaled(ns, 1000, _TIME_UNITS))
    sign = "-" if ns < 0 else ""
    minutes, seconds = divmod(round(abs(ns) / _SECOND_NS), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{sign}{days}d {hours:02}h"
    return f"{sign}{hours}h {minutes:02}m" if hours else f"{sign}{minutes}m {seconds:02}s"


def size(nbytes: float | None) -> str:
    """As in `512 B` and `78.1 KiB`."""
    return UNKNOWN if nbytes is None else " ".join(_scaled(nbytes, 1024, _SIZE_UNITS))


def count(number: int | None) -> str:
    """Every digit, as in `800,000`."""
    return UNKNOWN if number is None else f"{number:,}"


def compact(number: float | None) -> str:
    """As in `812`, `8.19k` and `4.20M`."""
    return UNKNOWN if number is None else "".join(_scaled(number, 1000, _COUNT_UNITS))


def rate(per_second: float | None) -> str:
    """Like `compact`, with a decimal for rare events, which never round to 0."""
    if not per_second or per_second >= 9.95:
        return compact(per_second)
    return "<0.1" if per_second < 0.05 else f"{per_second:.1f}"


def percent(fraction: float | None, decimals: int = 1) -> str:
    """As in `61.0%`. A small share never rounds to 0."""
    if fraction is None:
        return UNKNOWN
    least = 10.0**-decimals
    if 0 < fraction * 100 < least / 2:
        return f"<{least:.{decimals}f}%"
    return f"{fraction * 100:.{decimals}f}%"


def plural(number: int, noun: str, nouns: str | None = None) -> str:
    """As in `1 rank` and `8,192 ranks`."""
    return f"{number:,} {noun if number == 1 else nouns or noun + 's'}"


def ranges(numbers: Iterable[int], most: int = 8) -> str:
    """Formats numbers as in `0, 2-63`. After `most` ranges, it only counts the remaining numbers."""
    runs = [
        [number for _, number in run]
        for _, run in groupby(enumerate(sorted(set(numbers))), lambda pair: pair[1] - pair[0])
    ]
    text = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs[:most])
    rest = sum(map(len, runs[most:]))
    return f"{text} and {rest:,} more" if rest else text
