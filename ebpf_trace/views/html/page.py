"""The page: the answers first, then plots, then tables."""

from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from importlib.resources import files

from ebpf_trace.analysis import account, regions
from ebpf_trace.profile.jobs import Job, jobs_of
from ebpf_trace.profile.merge import coverage
from ebpf_trace.profile.model import Efficiency, Profile
from ebpf_trace.views import gpus, marks, requested, spent, units, waits
from ebpf_trace.views.html import stacks, tables
from ebpf_trace.views.html.heat import ranks_against_time
from ebpf_trace.views.html.latency import latencies
from ebpf_trace.views.html.markup import MOST_ROWS, Markup, clipped, join, note, section, tag
from ebpf_trace.views.html.matrix import matrix
from ebpf_trace.views.html.ranks import time_by_rank
from ebpf_trace.views.tables import in_flight
from ebpf_trace.views.times import is_active, observed_ns, usage

_MOST_JOBS = 8
_MOST_STRAGGLERS = 2

_HEAD = Markup(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    '<meta http-equiv="Content-Security-Policy" '
    """content="default-src 'none'; style-src 'unsafe-inline'; img-src data:">"""
)


def to_html(profile: Profile) -> str:
    processes = profile.processes
    functions = usage(processes)
    usages = list(functions.values())
    rows = [used.row for used in usages]
    jobs = [job for job in jobs_of(profile) if any(is_active(p) or p.state for p in job.processes)]
    active = list(filter(is_active, processes))
    helpers = [each for each in processes if each.helper_of is not None and not is_active(each)]
    stragglers = list(spent.stragglers(profile))[:_MOST_STRAGGLERS]
    title = profile.target or "profile"
    body = [
        tag("header", tag("p", "ebpf-trace", class_="brand"), tag("h1", clipped(title, 200)), _facts(profile)),
        *(tag("p", text, class_="warning") for text in _warnings(profile)),
        *(tag("p", finding.text, class_="finding") for finding in profile.findings),
        None if profile.findings else tag("p", "No findings." if rows else "No call was traced.", class_="calm"),
        *map(_efficiency, profile.efficiency[:_MOST_JOBS]),
        section("Where each rank is", _by_job(jobs, lambda job: tables.places(job.processes))),
        section("Ranks against time", _by_job(jobs, ranks_against_time)),
        section("Time by rank", _by_job(jobs, lambda job: time_by_rank(job.processes)), _splits(profile)),
        section("Waiting and transfer", _waiting(profile)),
        section("Time by communicator", tables.from_grid(waits.communicators(profile))),
        section("Time by peer waited for", tables.from_grid(waits.peers_waited_for(profile))),
        section("The late rank against a typical one", *map(stacks.comparison, stragglers)),
        section("Flame graph", stacks.flames([*active, *helpers], stragglers)),
        section("Time in the program's own code", tables.from_grid(spent.own_code(account.stacks_of(active)))),
        section("Functions", tables.functions(usages, observed_ns(processes))),
        section("Least and greatest rank", tables.from_grid(spent.extremes(profile, functions))),
        section("Calls in flight", tables.from_grid(in_flight(profile))),
        section("Latency", latencies(rows)),
        section("Bytes between ranks", _by_job(jobs, matrix)),
        section("Call sites", tables.call_sites(processes, rows)),
        section("Regions", *map(note, regions.sentences(processes)), tables.regions(processes)),
        section("Groups", tables.from_grid(requested.groups(rows))),
        section("Logged values", tables.from_grid(requested.values(rows))),
        section("OpenMP", tables.openmp_regions(processes)),
        section("GPUs", tables.from_grid(gpus.table(profile))),
        section("GPU kernels", tables.kernels(processes, rows)),
        section("Libraries", tables.libraries(processes)),
        section("Notes", *map(note, [*marks.timing(profile), *profile.notes])),
    ]
    style = Markup(files(__package__).joinpath("style.css").read_text(encoding="utf-8"))
    head = tag("head", _HEAD, tag("title", f"ebpf-trace: {clipped(title, 80)}"), tag("style", style))
    return f"<!doctype html>\n{tag('html', head, tag('body', *body), lang='en')}\n"


def _facts(profile: Profile) -> Markup:
    job = f"job {profile.job}" if profile.job and profile.job not in profile.target else None
    facts = [job, marks.seen(profile), marks.where(profile)]
    if profile.start_time:
        facts.append(f"{datetime.fromtimestamp(profile.start_time, UTC):%Y-%m-%d %H:%M} UTC")
        facts.append(units.duration((profile.end_time - profile.start_time) * 1e9))
    if (overhead := marks.overhead(profile)) is not None:
        facts.append(f"estimated overhead {units.percent(overhead)}")
    excess = marks.why_over_budget(profile)
    return join([note(" · ".join(filter(None, facts))), note(excess) if excess else None])


def _splits(profile: Profile) -> Markup | None:
    if not any(process.thread_times for process in profile.processes):
        return None
    table, count = spent.by_rank(profile, every=profile.only_ranks is not None)
    part = (
        note(f"Of {count:,}, those that wait least and most, and the median.") if 0 < len(table.rows) < count else None
    )
    return join([tables.from_grid(table), part])


def _waiting(profile: Profile) -> Markup | None:
    table, count = waits.by_rank(profile, every=profile.only_ranks is not None or len(profile.processes) <= MOST_ROWS)
    part = f" Of {count:,} ranks, these wait least and most, with the median." * (len(table.rows) < count)
    how = f"Shares of each rank's time, and of the last arrivals at collectives. They are estimates.{part}"
    return join([tables.from_grid(table), note(how)]) if table.rows else None


def _warnings(profile: Profile) -> list[str]:
    seen = coverage(profile)
    lost = marks.lost(profile)
    missing = f"Only {seen} are shown, as --rank asked." if profile.only_ranks else f"Only {seen} were seen."
    return [missing] * bool(seen) + [f"Lost: {lost}."] * bool(lost)


def _efficiency(metrics: Efficiency) -> Markup:
    names = ("parallel efficiency", "load balance", "communication efficiency")
    factors = marks.pop_factors(metrics)

    def card(name: str, text: str) -> Markup:
        parts = factors.get(name.removesuffix(" efficiency"), {})
        product = " x ".join(f"{title} {figure}" for title, figure in parts.items())
        estimated = " (estimated)" * ("transfer" in parts)
        return tag("div", tag("b", text), name, tag("small", f"= {product}{estimated}") if parts else None)

    cards = map(card, names, marks.pop_figures(metrics))
    basis = f"From {units.plural(metrics.ranks, 'rank')}" + (f" of {metrics.job}" if metrics.job else "")
    partial = metrics.job or metrics.sampled or metrics.ranks != metrics.world_size
    source = ", with only a lower bound on the waiting" if metrics.upper_bound else ", estimated from sampled calls"
    caveat = note(f"{basis}{source * metrics.sampled}.") if partial else None
    return join([tag("div", *cards, class_="cards"), caveat])


def _by_job(jobs: Sequence[Job], draw: Callable[[Job], Markup | None]) -> Markup:
    largest = sorted(jobs, key=lambda job: -len(job.processes))[:_MOST_JOBS]
    parts = [join([_heading(job, jobs), drawing]) for job in largest if (drawing := draw(job))]
    if parts and len(jobs) > _MOST_JOBS:
        parts.append(note(f"{units.plural(len(jobs) - _MOST_JOBS, 'smaller job')} not shown."))
    return join(parts)


def _heading(job: Job, jobs: Sequence[Job]) -> Markup | None:
    return tag("h3", job.name or ("Ranks" if job.ranks else "Other processes")) if len(jobs) > 1 else None
