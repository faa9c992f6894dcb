"""Every job on the cluster."""

from grafana_foundation_sdk.models import dashboard as model

from dashboards import pages
from dashboards.panels import BYTES_PER_S, COUNT, SECONDS, SHARE, Column, Panel, figure, graph, listing
from dashboards.queries import JOB, WAITING, late_ranks, pop, rate, top

_RUNNING = f"sum by ({JOB}) (ebpf_trace_processes) > 0"
_NAME = "{{slurm_job}}{{launch}} {{user}} {{namespace}}"
_ALERTS = 'ALERTS{alertname=~"EbpfTrace.+", alertstate="firing"}'


def _jobs() -> Panel:
    panel = listing(
        "Running jobs",
        "Efficiency is over the last five minutes. A job's ID leads to its own dashboard.",
        Column("Processes", COUNT, _RUNNING),
        Column("Nodes", COUNT, f"count by ({JOB}) (sum by ({JOB}, instance) (ebpf_trace_processes) > 0)"),
        Column("World size", COUNT, f"max by ({JOB}) (ebpf_trace_world_size) and ({_RUNNING})"),
        Column("Parallel efficiency", SHARE, f"max by ({JOB}) ({pop('parallel_efficiency')})"),
        Column("Load balance", SHARE, f"max by ({JOB}) ({pop('load_balance')})"),
        Column("Oldest call", SECONDS, f"max by ({JOB}) (ebpf_trace_oldest_call_age_seconds)"),
    )
    for label in ("slurm_job", "launch"):
        fields = {"slurm_job": label, "user": "user"}
        chosen = "&".join(f"var-{name}=${{__data.fields.{field}:percentencode}}" for name, field in fields.items())
        url = f"/d/ebpf-trace-job?{chosen}&${{datasource:queryparam}}&${{__url_time_range}}"
        link = model.DynamicConfigValue(id_val="links", value=[{"title": "This job", "url": url}])
        panel.override_by_name(label, [link])
    return panel


def page() -> model.Dashboard:
    now = [
        figure("Nodes", "Exporters that answer.", COUNT, "count(ebpf_trace_start_time_seconds)"),
        figure("Jobs", "With a traced process that is running.", COUNT, f"count({_RUNNING}) or vector(0)"),
        figure("Processes", "Traced and running.", COUNT, "sum(ebpf_trace_processes) or vector(0)"),
        figure("Waiting", "The mean rank's share of time in MPI and SHMEM.", SHARE, f"avg({WAITING})"),
        figure("Oldest call", "The longest call in flight.", SECONDS, "max(ebpf_trace_oldest_call_age_seconds)"),
        figure("Alerts", "Those of ebpf-trace that are firing.", COUNT, f"count({_ALERTS}) or vector(0)"),
        _jobs(),
        listing(
            "Late ranks",
            "How much less each waits than its job's median rank, over the last five minutes, and the cause if it is "
            "clear. At most 100 ranks.",
            Column("Lateness", SHARE, top(late_ranks("", f"{JOB}, rank, instance"), 100)),
        ),
        listing(
            "Firing alerts",
            "Empty when all is well.",
            Column("Alerts", COUNT, f"count by (alertname, {JOB}) ({_ALERTS})"),
        ),
    ]
    past = [
        graph(
            "Ranks' worth of time spent waiting",
            "The ten jobs where tuning would free the most.",
            COUNT,
            {_NAME: top(f"sum by ({JOB}) ({WAITING})")},
        ),
        graph(
            "Lowest parallel efficiency",
            "The ten jobs whose ranks spend least of their time outside MPI and SHMEM.",
            SHARE,
            {_NAME: f"bottomk(10, {pop('parallel_efficiency')})"},
        ),
        graph(
            "Processes by user",
            "Or by namespace, on Kubernetes.",
            COUNT,
            {"{{user}} {{namespace}}": top("sum by (user, namespace) (ebpf_trace_processes)")},
        ),
        graph(
            "Payload by library",
            "Of the calls that were counted, and whose size was known.",
            BYTES_PER_S,
            {"{{lib}}": rate("bytes_total", "", "lib")},
        ),
    ]
    return pages.page("cluster", "cluster", [], {"Now": now, "Over time": past})
