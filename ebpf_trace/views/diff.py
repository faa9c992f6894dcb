"""A comparison of two runs, as text."""

from collections.abc import Iterator, Sequence

from ebpf_trace.analysis import words
from ebpf_trace.analysis.compare import COMMUNICATION, WHOLE, Change, Comparison, Run
from ebpf_trace.analysis.whole_run import OWN_CODE, Explanation, Kind, Part
from ebpf_trace.profile.model import FunctionRow
from ebpf_trace.profile.names import short_name, short_names
from ebpf_trace.profile.sums import best_calls, calls_are_bound
from ebpf_trace.text import printable
from ebpf_trace.views import marks, units

_ROWS = 20
_PARTS = 6
_PATH_CHARS = 60
_SAME = 0.02
"""Two whole runs whose times differ by less than this are called equally fast."""
_NOTABLE = 0.25


def to_text(comparison: Comparison) -> str:
    found = comparison.explanation
    sections = [
        [verdict(found), *_whole_basis(comparison, found)] if found else [_headline(comparison), *_basis(comparison)],
        [_describe("Before", comparison.before), _describe("After", comparison.after)],
        _explained(found) if found else [],
        _parts(comparison),
        _functions(comparison),
        _hosts(comparison),
        list(_libraries(comparison)),
        list(_findings(comparison)),
        _regions(comparison),
    ]
    return "\n\n".join("\n".join(map(printable, section)) for section in sections if section) + "\n"


def growth(change: Change) -> str:
    if change.bounds[0] or (change.bounds[1] and change.added_ns <= 0):
        return units.UNKNOWN
    if change.growth is None:
        return "new" if change.after_ns else units.UNKNOWN
    return f"{marks.AT_LEAST * change.bounds[1]}{round(change.growth, 3) + 0.0:+,.1%}"


def verdict(found: Explanation) -> str:
    """Which of two whole runs is faster, and why."""
    times = f"{units.duration(found.after_ns)} against {units.duration(found.before_ns)}"
    if _is_same(found):
        return f"The two runs are equally fast: {times}."
    ratio = found.after_ns / (found.before_ns or 1)
    slower = ratio > 1
    by = f"{ratio:,.1f} times as long" if ratio >= 2 else f"{abs(ratio - 1):.0%} {'more' if slower else 'less'} time"
    return f"The later run is {'slower' if slower else 'faster'}: it takes {times}, {by}. {_cause(found)}".rstrip()


def _is_same(found: Explanation) -> bool:
    return abs(found.after_ns - found.before_ns) <= _SAME * found.before_ns


def _cause(found: Explanation) -> str:
    waits = [part for part in found.parts if part.item.kind is Kind.WAITING]
    waiting = ""
    if sum(map(found.share, waits)) >= _NOTABLE:
        time = units.duration(abs(sum(part.added_ns for part in waits)))
        waiting = f"~{time} {'more' if found.after_ns > found.before_ns else 'less'} is spent"
        function = short_name(waits[0].item.name)
    if not found.causes:
        if not waiting:
            return "No one function accounts for it." if found.parts else ""
        return f"No function's own work accounts for it: {waiting} waiting in {function}."
    share = sum(map(found.share, found.causes))
    names = " and ".join(map(_title, found.causes))
    verb = "account" if len(found.causes) > 1 else "accounts"
    extent = "it" if share >= 0.8 else "most of it" if share > 0.5 else f"{share:.0%} of it"
    changes = ", and ".join(" to ".join(_part_times(part)) for part in found.causes)
    names = "The" + names[3:] if found.causes[0].item == OWN_CODE else names
    rest = f" As ranks wait for one another, {waiting} in {function}." if waiting else ""
    return f"{names} {verb} for {extent}: {changes}{_where(found)}.{rest}"


def _where(found: Explanation) -> str:
    return f" in rank{'s' * (len(found.ranks) > 1)} {words.ranges(found.ranks)}" if found.ranks else ""


def _title(part: Part) -> str:
    if part.item == OWN_CODE:
        return "the program's own code"
    name = short_name(part.item.name)
    return f"waiting in {name}" if part.item.kind is Kind.WAITING else name + (f" ({part.place})" if part.place else "")


def _part_times(part: Part) -> list[str]:
    return [marks.SAMPLED + units.duration(ns) if ns else "0 s" for ns in (part.before_ns, part.after_ns)]


def _explained(found: Explanation) -> list[str]:
    parts = [part for part in found.parts if abs(found.share(part)) >= _SAME and not _is_same(found)]
    rows = [
        [_title(part), *_part_times(part), f"{'+' * (part.added_ns > 0)}{units.duration(part.added_ns)}"]
        for part in sorted(parts, key=lambda part: -abs(part.added_ns))[:_PARTS]
    ]
    return _table([f"What changed{_where(found)} (estimated)", "Before", "After", "Change"], rows)


def _whole_basis(comparison: Comparison, found: Explanation) -> Iterator[str]:
    runs = {"earlier": comparison.before.whole, "later": comparison.after.whole}
    ends = any(run and run.start_and_end_ns for run in runs.values())
    yield (
        "Both are whole runs, and are compared by their time"
        + f", {'with' if found.counts_start else 'without'} Init and Finalize" * ends
        + "."
    )
    if comparison.work and abs(comparison.work - 1) > _SAME:
        yield f"By its call counts, the later run did {comparison.work:.2f} times as much work."
    for title, run in runs.items():
        if run and run.cut_short:
            yield f"The {title} run may have been cut short: a process ended inside a call."
        if run and not run.has_stacks and any(part.item == OWN_CODE for part in found.causes):
            yield f"The {title} run has no samples to name the program's function: it was short, or had --no-stacks."


def _headline(comparison: Comparison) -> str:
    parts = {change.name: change for change in comparison.parts}
    sentences = []
    if WHOLE in parts:
        whole = parts[WHOLE].growth or 0
        pace = "as long as before" if abs(whole) < 0.005 else f"{abs(whole):.0%} {'more' if whole > 0 else 'less'} time"
        sentences.append(f"The same work takes {pace}.")
    communication = parts[COMMUNICATION]
    if communication.before_ns or communication.after_ns:
        before, after = _times(comparison, communication)
        sentences.append(f"Communication was {before} and is {after}{' of the time' if _scaled(comparison) else ''}.")
    first = next((change for change in comparison.functions if not any(change.bounds)), None)
    if first and abs(first.added_ns) > 1:
        sentences.append(
            f"{short_name(first.name)} changed most ({growth(first)}{', estimated' if first.sampled else ''})."
        )
    return " ".join(sentences) or "Nothing changed."


def _scaled(comparison: Comparison) -> bool:
    """Whether times are shown as shares of each run's window."""
    return bool(comparison.before.window_ns and comparison.after.window_ns) and not comparison.explanation


def _basis(comparison: Comparison) -> Iterator[str]:
    before, after = comparison.before.why_a_window, comparison.after.why_a_window
    reasons = {"each": before} if before == after else {"the earlier": before, "the later": after}
    why = ", and ".join(f"{which} profile {reason}" for which, reason in reasons.items() if reason)
    yield f"These are compared as windows, and not as whole runs: {why}."
    yield _scaling(comparison)


def _scaling(comparison: Comparison) -> str:
    if comparison.work:
        return f"Changes are for equal work: by its call counts, the later run did {comparison.work:.2f} times as much."
    if _scaled(comparison):
        return "Changes are for equal windows: the call counts do not tell how much work each run did."
    return "Changes are not scaled: a profile does not say how long it was traced."


def _describe(title: str, run: Run) -> str:
    profile = run.profile
    facts = [profile.target, units.plural(run.processes, "process", "processes"), run.coverage]
    facts.append(f"{units.duration(run.window_ns)} each" if run.window_ns else None)
    facts += [f"{number:,} lost ({reason})" for reason, number in profile.lost.items() if number]
    return f"{title + ':':8}{', '.join(filter(None, facts))}"


def _times(comparison: Comparison, change: Change) -> tuple[str, str]:
    def time(run: Run, time_ns: float, bound: bool) -> str:
        text = units.percent(run.share(time_ns)) if _scaled(comparison) else units.duration(time_ns)
        return marks.estimate(text, bound, bound)

    before, after = change.bounds
    return time(comparison.before, change.before_ns, before), time(comparison.after, change.after_ns, after)


def _parts(comparison: Comparison) -> list[str]:
    rows = [
        [change.name, *_times(comparison, change), growth(change)]
        for change in comparison.parts
        if change.before_ns or change.after_ns
    ]
    return _table(["Time", "Before", "After", "Change"], rows)


def _rate(comparison: Comparison, run: Run, calls: float) -> str:
    return units.rate(calls * 1e9 / run.window_ns if run.window_ns and _scaled(comparison) else calls)


def _rate_title(comparison: Comparison) -> str:
    return "Calls/s" if _scaled(comparison) else "Calls"


def _functions(comparison: Comparison) -> list[str]:
    def rate(run: Run, row: FunctionRow | None) -> str:
        text = _rate(comparison, run, best_calls(row) / run.processes if row else 0)
        return marks.AT_LEAST + text if row and calls_are_bound(row) else text

    def median(row: FunctionRow | None) -> str:
        return units.duration(row.p50_ns if row else None)

    def mark(change: Change) -> str:
        return marks.completeness(row for row in (change.before, change.after) if row)

    shown = comparison.functions[:_ROWS]
    names = short_names(change.name for change in comparison.functions)
    rows = [
        [
            f"{names[change.name]} {mark(change)}",
            *_times(comparison, change),
            growth(change),
            f"{rate(comparison.before, change.before)} -> {rate(comparison.after, change.after)}",
            f"{median(change.before)} -> {median(change.after)}",
        ]
        for change in shown
    ]
    lines = _table(["Function", "Before", "After", "Change", _rate_title(comparison), "p50"], rows)
    lines += _more(len(comparison.functions) - _ROWS, "function")
    return lines + [f"{sign} {text}" for sign, text in marks.SHORT_MEANINGS.items() if sign in map(mark, shown)]


def _regions(comparison: Comparison) -> list[str]:
    """Each row starts with a fixed word, so that no script takes a region named "compute" for the line of that name."""
    before, after = comparison.before, comparison.after
    if bool(before.regions) != bool(after.regions):
        return [f"Only the {'earlier' if before.regions else 'later'} run has regions."]
    shown = comparison.regions[:_ROWS]
    rows = [
        [
            f"region {_cut(printable(change.time.name))} {marks.INEXACT * (not change.exact)}",
            *_times(comparison, change.time),
            growth(change.time) if change.exact else units.UNKNOWN,
            f"{_rate(comparison, before, change.calls[0])} -> {_rate(comparison, after, change.calls[1])}",
        ]
        for change in shown
    ]
    lines = _table(["Region", "Before", "After", "Change", _rate_title(comparison)], rows)
    lines += _more(len(comparison.regions) - _ROWS, "region")
    return lines + [f"{marks.INEXACT} not exact in one of the runs"] * any(not change.exact for change in shown)


def _cut(path: str) -> str:
    return path if len(path) <= _PATH_CHARS else "..." + path[3 - _PATH_CHARS :]


def _hosts(comparison: Comparison) -> list[str]:
    before, after = comparison.before.hosts, comparison.after.hosts
    if before.keys() == after.keys() and len(before) < 2:
        return []

    def moved(host: str) -> float:
        return abs((after.get(host) or 0) - (before.get(host) or 0))

    hosts = sorted({*before, *after}, key=lambda host: (host in before and host in after, -moved(host), host))
    rows = [
        [host, *(units.percent(side[host]) if host in side else "not used" for side in (before, after))]
        for host in hosts[:_ROWS]
    ]
    return _table(["Communication by host", "Before", "After"], rows) + _more(len(hosts) - _ROWS, "host")


def _libraries(comparison: Comparison) -> Iterator[str]:
    before, after = comparison.before.libraries, comparison.after.libraries
    changed = [lib for lib in sorted({*before, *after}) if before.get(lib) != after.get(lib)]
    for lib in changed:
        yield f"Library {lib}"
        yield from (f"  before: {file}" for file in sorted(before.get(lib, ["not used"])))
        yield from (f"  after:  {file}" for file in sorted(after.get(lib, ["not used"])))
    if before and not changed:
        yield "The libraries are the same."


def _findings(comparison: Comparison) -> Iterator[str]:
    before, after = comparison.before.profile.findings, comparison.after.profile.findings
    for title, findings, others in (("New", after, before), ("Gone", before, after)):
        known = {(finding.kind, finding.ranks) for finding in others}
        yield from (f"{title}: {finding.text}" for finding in findings if (finding.kind, finding.ranks) not in known)


def _more(number: int, noun: str) -> list[str]:
    return [f"and {units.plural(number, f'more {noun}')}"] if number > 0 else []


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    if not rows:
        return []
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    return ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in (header, *rows)]
