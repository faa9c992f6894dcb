"""The page: the answers first, then plots, then tables."""

from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from importlib.resources import files

from ebpf_trace.profile.jobs import Job, jobs_of
from ebpf_trace.profile.merge import coverage, totals
from ebpf_trace.profile.model import Efficiency, Profile
from ebpf_trace.views import units
from ebpf_trace.views.html import tables
from ebpf_trace.views.html.latency import latencies
from ebpf_trace.views.html.markup import Markup, clipped, join, note, section, tag
from ebpf_trace.views.html.matrix import matrix
from ebpf_trace.views.html.ranks import time_by_rank

_MOST_JOBS = 8

_HEAD = Markup(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    '<meta http-equiv="Content-Security-Policy" '
    """content="default-src 'none'; style-src 'unsafe-inline'; img-src data:">"""
)


def to_html(profile: Profile) -> str:
    processes = profile.processes
    rows = totals(processes)
    observed_ns = sum(process.observed_ns for process in processes if process.functions or process.in_flight)
    jobs = [job for job in jobs_of(profile) if any(p.functions or p.in_flight or p.state for p in job.processes)]
    title = profile.target or "profile"
    body = [
        tag("header", tag("p", "ebpf-trace", class_="brand"), tag("h1", clipped(title, 200)), _facts(profile)),
        *(tag("p", text, class_="warning") for text in _warnings(profile)),
        *(tag("p", finding.text, class_="finding") for finding in profile.findings),
        None if profile.findings else tag("p", "No findings." if rows else "No call was traced.", class_="calm"),
        *map(_efficiency, profile.efficiency[:_MOST_JOBS]),
        section("Where each rank is", _by_job(jobs, lambda job: tables.places(job.processes))),
        section("Time by rank", _by_job(jobs, lambda job: time_by_rank(job.processes))),
        section("Functions", tables.functions(rows, observed_ns)),
        section("Latency", latencies(rows)),
        section("Bytes between ranks", _by_job(jobs, matrix)),
        section("Call sites", tables.call_sites(processes, rows)),
        section("Regions", tables.regions(processes)),
        section("OpenMP", tables.openmp_regions(processes)),
        section("GPU kernels", tables.kernels(processes)),
        section("Libraries", tables.libraries(processes)),
        section("Notes", *map(note, profile.notes)),
    ]
    style = Markup(files(__package__).joinpath("style.css").read_text(encoding="utf-8"))
    head = tag("head", _HEAD, tag("title", f"ebpf-trace: {clipped(title, 80)}"), tag("style", style))
    return f"<!doctype html>\n{tag('html', head, tag('body', *body), lang='en')}\n"


def _facts(profile: Profile) -> Markup:
    hosts = {process.host or profile.host for process in profile.processes} - {None}
    ranks = sum(process.rank is not None for process in profile.processes)
    count = sum(process.folded or 1 for process in profile.processes)
    facts = [
        f"job {profile.job}" if profile.job else None,
        units.plural(ranks, "rank") if ranks else units.plural(count, "process", "processes"),
        units.plural(len(hosts), "host") if len(hosts) > 1 else next(iter(hosts), None),
    ]
    if profile.start_time:
        facts.append(f"{datetime.fromtimestamp(profile.start_time, UTC):%Y-%m-%d %H:%M} UTC")
        facts.append(units.duration((profile.end_time - profile.start_time) * 1e9))
    overheads = [process.overhead for process in profile.processes if process.overhead is not None]
    if overheads:
        facts.append(f"estimated overhead up to {units.percent(max(overheads))}")
    return note(" · ".join(filter(None, facts)))


def _warnings(profile: Profile) -> list[str]:
    seen = coverage(profile)
    lost = ", ".join(f"{number:,} ({reason})" for reason, number in profile.lost.items() if number)
    return [f"Only {seen} were seen."] * bool(seen) + [f"Lost: {lost}."] * bool(lost)


def _efficiency(metrics: Efficiency) -> Markup:
    figures = {
        "parallel efficiency": metrics.parallel_efficiency,
        "load balance": metrics.load_balance,
        "communication efficiency": metrics.communication_efficiency,
    }
    cards = (tag("div", tag("b", units.percent(value, 0)), name) for name, value in figures.items())
    basis = f"From {units.plural(metrics.ranks, 'rank')}" + (f" of {metrics.job}" if metrics.job else "")
    partial = metrics.job or metrics.sampled or metrics.ranks != metrics.world_size
    caveat = note(basis + (", estimated from sampled calls." if metrics.sampled else ".")) if partial else None
    return join([tag("div", *cards, class_="cards"), caveat])


def _by_job(jobs: Sequence[Job], draw: Callable[[Job], Markup | None]) -> Markup:
    largest = sorted(jobs, key=lambda job: -len(job.processes))[:_MOST_JOBS]
    parts = [join([tag("h3", job.name) if job.name else None, drawing]) for job in largest if (drawing := draw(job))]
    if parts and len(jobs) > _MOST_JOBS:
        parts.append(note(f"{units.plural(len(jobs) - _MOST_JOBS, 'smaller job')} not shown."))
    return join(parts)
