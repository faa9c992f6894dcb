"""Which jobs run on the cluster, and which of its exporters have fallen silent."""

from collections.abc import Collection
from dataclasses import dataclass

from ebpf_trace.cluster.query import Prometheus
from ebpf_trace.cluster.series import host_of
from ebpf_trace.profile.labels import LAUNCH

MEMORY = "1h"
"""How long a node that has stopped answering is remembered."""
_NAMED_HOSTS = 8
_JOB_LABELS = f"slurm_job, {LAUNCH}, user"


@dataclass(frozen=True, slots=True)
class JobListing:
    """One line of `top`'s list of running jobs."""

    id: str
    """A Slurm job ID, or the `launch` label of a job outside Slurm."""
    user: str
    nodes: int
    processes: int
    world_size: int | None
    oldest_call_ns: int | None


def running_jobs(server: Prometheus) -> list[JobListing]:
    at = server.now()

    def by_job(operator: str, expression: str) -> dict[tuple[str, str], float]:
        """By job ID and user. Pods, and processes of no launch, have no ID."""
        samples = server.query(f"{operator} by ({_JOB_LABELS}) ({expression})", at)
        return {
            (job, labels.get("user", "")): value
            for labels, value in samples
            if (job := labels.get("slurm_job") or labels.get(LAUNCH))
        }

    on_each_node = f"sum by ({_JOB_LABELS}, instance) (ebpf_trace_processes) > 0"
    nodes, processes = by_job("count", on_each_node), by_job("sum", on_each_node)
    sizes = by_job("max", "ebpf_trace_world_size")
    ages = by_job("max", "ebpf_trace_oldest_call_age_seconds")
    return [
        JobListing(
            *key,
            round(nodes[key]),
            round(processes.get(key, 0)),
            round(sizes[key]) if key in sizes else None,
            round(ages[key] * 1e9) if key in ages else None,
        )
        for key in sorted(nodes, key=lambda key: (len(key[0]), key))
    ]


def answering(server: Prometheus) -> Collection[str]:
    return server.by("instance", "ebpf_trace_start_time_seconds")


def silent(server: Prometheus) -> Collection[str]:
    """The exporters whose scrape fails.

    A target counts as an exporter if it answered within `MEMORY`, or if its scrape job is named ebpf-trace.
    """
    known = f'last_over_time(ebpf_trace_start_time_seconds[{MEMORY}]) or up{{job="ebpf-trace"}}'
    return server.by("instance", f"up == 0 and on (job, instance) ({known})")


def silent_in_job(server: Prometheus, matchers: str, at: float) -> Collection[str]:
    """The exporters that have stopped answering, and whose last answer showed the job running."""
    running = f"last_over_time(ebpf_trace_processes{{{matchers}}}[{MEMORY}]) > 0"
    return server.by("instance", f"{running} unless on (job, instance) up == 1", at).keys()


def in_words(instances: Collection[str]) -> str:
    hosts = sorted(map(host_of, instances))
    more = len(hosts) - _NAMED_HOSTS
    return ", ".join(hosts[:_NAMED_HOSTS]) + (f" and {more:,} more" if more > 0 else "")
