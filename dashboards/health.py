"""The exporters themselves: what they cost, and what they miss."""

from grafana_foundation_sdk.models import dashboard as model

from dashboards import pages
from dashboards.panels import BYTES, COUNT, PER_S, SECONDS, SHARE, Column, Panel, figure, graph, listing
from dashboards.queries import rate, top

_NODES = 'instance=~"$instance"'
_START = f"ebpf_trace_start_time_seconds{{{_NODES}}}"
_UP = f'(up{{{_NODES}}} and on (job, instance) (last_over_time({_START}[1h]) or up{{job="ebpf-trace"}}))'
_OVERHEAD = f"ebpf_trace_estimated_overhead_ratio{{{_NODES}}}"
_BY_NODE = "{{instance}}"


def _ours(query: str) -> str:
    """Restricts a metric that other exporters have too to our exporters, and keeps the ten highest."""
    return top(f"{query} and on (job, instance) {_START}")


def _now() -> list[Panel]:
    return [
        figure("Answering", "Exporters whose last scrape worked.", COUNT, f"sum({_UP})"),
        figure("Silent", "Exporters whose last scrape failed.", COUNT, f"sum(1 - {_UP})"),
        figure("Restarts", "In the time range.", COUNT, f"sum(changes({_START}[$__range]))"),
        figure("Lost calls", "Since each exporter started.", COUNT, f"sum(ebpf_trace_lost_total{{{_NODES}}})"),
        figure("Highest overhead", "The estimated slowdown of the most affected thread.", SHARE, f"max({_OVERHEAD})"),
        figure(
            "Series", "In one scrape of all.", COUNT, f"sum(scrape_samples_scraped and on (job, instance) {_START})"
        ),
        listing(
            "Exporters",
            "Silent ones come first. The notes are in each exporter's log.",
            Column("Up", COUNT, f"max by (instance) ({_UP})"),
            Column("Running for", SECONDS, f"time() - max by (instance) ({_START})"),
            Column("Processes", COUNT, f"sum by (instance) (ebpf_trace_processes{{{_NODES}}})"),
            Column("Lost", COUNT, f"sum by (instance) (ebpf_trace_lost_total{{{_NODES}}})"),
            Column("Notes", COUNT, f"max by (instance) (ebpf_trace_notes{{{_NODES}}})"),
            least_first=True,
        ),
    ]


def _missed() -> list[Panel]:
    inexact = f"count by (reason) (ebpf_trace_inexact{{{_NODES}}})"
    folded = f"sum by (what) (ebpf_trace_folded{{{_NODES}}})"
    return [
        graph("Lost", "Calls that went unrecorded.", PER_S, {"{{reason}}": rate("lost_total", _NODES, "reason")}, 8),
        graph("Inexact functions", "Counted once for each job and node.", COUNT, {"{{reason}}": inexact}, 8),
        graph(
            "Counted as other",
            "Names that found no room for series of their own, and ranks whose split is left out.",
            COUNT,
            {"{{what}}": folded},
            8,
        ),
    ]


def _cost() -> list[Panel]:
    overhead = {
        _BY_NODE: top(f"max by (instance) ({_OVERHEAD})"),
        "budget": f"min(ebpf_trace_max_overhead_ratio{{{_NODES}}})",
    }
    own = {
        "Processor": ("As a share of one core.", SHARE, "rate(process_cpu_seconds_total[$__rate_interval])"),
        "Memory": ("Resident, without the kernel's maps.", BYTES, "process_resident_memory_bytes"),
        "Descriptors": ("As a share of the limit.", SHARE, "process_open_fds / process_max_fds"),
        "Time for a scrape": ("As Prometheus measures it.", SECONDS, "scrape_duration_seconds"),
        "Series in a scrape": ("`serve` has at most 3,000.", COUNT, "scrape_samples_scraped"),
    }
    return [
        graph("Overhead", "The estimated slowdown of each node's most affected thread.", SHARE, overhead, 8),
        *(graph(title, about, unit, {_BY_NODE: _ours(query)}, 8) for title, (about, unit, query) in own.items()),
    ]


def page() -> model.Dashboard:
    variables = [pages.any_of("instance", "Node", "ebpf_trace_start_time_seconds")]
    rows = {"Now": _now(), "What is missed": _missed(), "Cost, on the ten highest nodes": _cost()}
    return pages.page("health", "tracer health", variables, rows)
