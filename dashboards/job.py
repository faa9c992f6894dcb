"""One job, on all its nodes."""

from grafana_foundation_sdk.builders.dashboard import QueryVariable
from grafana_foundation_sdk.models import dashboard as model

from dashboards import pages, panels
from dashboards.panels import BYTES_PER_S, COUNT, PER_S, SECONDS, SHARE, Column, Panel, figure, graph, listing
from dashboards.queries import WAITING, calls, late_ranks, p99, pop, rate, seconds, state_shares, top
from ebpf_trace.profile.stacks import STATES

_ID = 'slurm_job="$slurm_id", launch="$launch_id"'
_JOB = f'{_ID}, user="$user", namespace="$namespace"'
_WAITING = f"{WAITING}{{{_JOB}}}"
_AGES = f"ebpf_trace_oldest_call_age_seconds{{{_JOB}}}"
_OBSERVED = f"scalar({rate('rank_observed_seconds_total', _JOB, '')})"
_POP = {
    "Parallel efficiency": ("parallel_efficiency", "The mean rank's share of time outside MPI and SHMEM."),
    "Load balance": ("load_balance", "The mean rank's useful time over the busiest rank's."),
    "Communication efficiency": ("communication_efficiency", "The busiest rank's share of time outside MPI and SHMEM."),
}
_ESTIMATED = "For a sampled function it includes an estimate."


def _efficiency() -> list[Panel]:
    lines = {title: f"{pop(metric)}{{{_JOB}}}" for title, (metric, _) in _POP.items()}
    seen = f'count(ebpf_trace_oldest_call_age_seconds{{{_JOB}, rank=~"[0-9]+"}})'
    return [
        figure("Ranks seen", "If this is below the world size, every panel shows only a part.", COUNT, seen),
        figure("World size", "The job's ranks on all nodes.", COUNT, f"max(ebpf_trace_world_size{{{_JOB}}})"),
        figure("Oldest call", "The longest call in flight.", SECONDS, f"max({_AGES})"),
        *(figure(title, about, SHARE, lines[title]) for title, (_, about) in _POP.items()),
        graph("Efficiency", "Each point covers the five minutes before it.", SHARE, lines),
        graph(
            "Time by category",
            f"Finished calls, as a share of the processes' time. {_ESTIMATED}",
            SHARE,
            {"{{lib}} {{category}}": f"{seconds(_JOB, 'lib, category')} / {_OBSERVED}"},
        ),
    ]


def _ranks() -> list[Panel]:
    return [
        panels.stripes(
            "Waiting by rank",
            "The share of time in MPI and SHMEM. The others wait for a rank that waits little. At most 256 ranks: "
            "those that wait least.",
            "rank",
            f"bottomk(256, max by (rank) ({_WAITING}))",
        ),
        panels.stripes(
            "Waiting by node",
            "The mean of its ranks. A node that waits little is a slow one. At most 256 nodes.",
            "instance",
            f"bottomk(256, avg by (instance) ({_WAITING}))",
        ),
        listing(
            "Ranks that wait least",
            "A straggler is at the top, well below the rest.",
            Column("Waiting", SHARE, f"bottomk(20, max by (rank, instance) ({_WAITING}))"),
            width=12,
            least_first=True,
        ),
        listing(
            "Oldest calls in flight",
            "A call is named once it is a second old. In a hang, the odd rank is in another call or in none.",
            Column("Age", SECONDS, top(f"max by (rank, instance, function, peer) ({_AGES})", 1000)),
            width=12,
        ),
    ]


def _causes() -> list[Panel]:
    least = f"bottomk(100, {_WAITING})"

    def of_ranks(query: str) -> str:
        return f"max by (rank, instance) ({query} and ignoring (state) {least})"

    states = (
        Column("I/O" if state == "io" else state.title(), SHARE, of_ranks(state_shares(_JOB, f'="{state}"', "5m")))
        for state in STATES
    )
    faults = f"rate(ebpf_trace_rank_page_faults_total{{{_JOB}}}[5m])"
    shares = state_shares(_JOB)
    return [
        listing(
            "Late ranks",
            "How much less each waits than the median rank, over the last five minutes. The cause is blank unless one "
            "thing clearly differs from a typical rank. Empty when no rank is late.",
            Column("Lateness", SHARE, top(late_ranks(_JOB, "rank, instance"), 1000)),
            width=8,
        ),
        graph(
            "Outside waits: the rank that waits least",
            "Its lead thread's time by state, from samples. It may be another rank at each point.",
            SHARE,
            {"{{state}}": f"max by (state) ({shares} and ignoring (state) bottomk(1, {_WAITING}))"},
            width=8,
        ),
        graph(
            "Outside waits: the median rank",
            "The median of each state, over the lead threads of all ranks.",
            SHARE,
            {"{{state}}": f"quantile by (state) (0.5, {shares})"},
            width=8,
        ),
        listing(
            "Time by rank",
            "Each lead thread's last five minutes by state, from samples. At most 100 ranks: those that wait least.",
            *states,
            Column("Page faults a second", COUNT, of_ranks(faults)),
            least_first=True,
        ),
    ]


def _functions() -> list[Panel]:
    by = "function"
    return [
        graph(
            "Time by function",
            f"Finished calls, as a share of the processes' time. {_ESTIMATED}",
            SHARE,
            {"{{function}}": top(f"{seconds(_JOB, by)} / {_OBSERVED}")},
        ),
        graph("Calls", f"Over all ranks. {_ESTIMATED}", PER_S, {"{{function}}": top(calls(_JOB, by))}),
        graph(
            "Payload",
            "Of the calls that were counted, and whose size was known.",
            BYTES_PER_S,
            {"{{function}}": top(rate("bytes_total", _JOB, by))},
        ),
        listing(
            "Inexact functions",
            "Sampled to stay within the budget, or first called before the probes were on. Counts are lower bounds.",
            Column("Nodes", COUNT, f"count by (function, reason) (ebpf_trace_inexact{{{_JOB}}})"),
            width=12,
        ),
    ]


def _latency() -> list[Panel]:
    chosen = f'{_JOB}, function=~"$function"'
    return [
        panels.latencies("Latency: $function", "Calls a second, by duration.", chosen),
        panels.latencies("Latency of collectives", "A late rank adds a band.", f'{_JOB}, category="collective"'),
        graph(
            "99th percentile: $function",
            "Interpolated within a bucket, which spans a factor of four.",
            SECONDS,
            {"{{function}}": top(p99(chosen, "function"))},
            width=24,
        ),
    ]


def _regions() -> list[Panel]:
    inside = rate("region_function_seconds_total", _JOB, "region, function")
    return [
        graph(
            "Time by region",
            "Finished passes with the regions inside them, as a share of the processes' time.",
            SHARE,
            {"{{region}}": top(f"{rate('region_seconds_total', _JOB, 'region')} / {_OBSERVED}")},
            width=8,
        ),
        graph(
            "Passes", "Over all ranks.", PER_S, {"{{region}}": top(rate("region_calls_total", _JOB, "region"))}, width=8
        ),
        graph(
            "Functions in regions",
            "By the innermost region, as a share of the processes' time.",
            SHARE,
            {"{{function}} in {{region}}": top(f"{inside} / {_OBSERVED}")},
            width=8,
        ),
    ]


def _job_variables() -> list[QueryVariable]:
    """One list offers Slurm jobs, launches, and `none` for the series that have neither label.

    The list is called `slurm_job` because links use that name. Each hidden variable repeats the choice if it is a value
    of its own label, and is empty otherwise.
    """
    seen = "max by (slurm_job, launch) (last_over_time(ebpf_trace_processes[$__range]))"
    ids = f'label_replace(label_join({seen}, "id", "", "slurm_job", "launch"), "id", "none", "id", "")'
    choice = pages.one_of("slurm_job", "Job", "").query(f"query_result({ids})").regex('/id="([^"]*)"/')
    hidden = (
        pages.one_of(label, name, f'ebpf_trace_processes{{{label}="$slurm_job"}}')
        .name(name)
        .hide(model.VariableHide.HIDE_VARIABLE)
        for label, name in (("slurm_job", "slurm_id"), ("launch", "launch_id"))
    )
    return [choice, *hidden]


def page() -> model.Dashboard:
    variables = [
        *_job_variables(),
        pages.one_of("user", "User", f"ebpf_trace_processes{{{_ID}}}"),
        pages.one_of("namespace", "Namespace", f'ebpf_trace_processes{{{_ID}, user="$user"}}'),
        pages.any_of("function", "Function", f"ebpf_trace_call_duration_seconds_count{{{_JOB}}}"),
    ]
    rows = {
        "Efficiency": _efficiency(),
        "Ranks": _ranks(),
        "Causes": _causes(),
        "Functions": _functions(),
        "Latency": _latency(),
        "Regions": _regions(),
    }
    return pages.page("job", "job", variables, rows)
