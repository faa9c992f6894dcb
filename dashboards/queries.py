"""The pieces of PromQL that several dashboards use."""

JOB = "slurm_job, launch, user, namespace"
"""The labels that name a job, as in rules/recording.yml."""
WAITING = "rank:ebpf_trace_waiting:ratio_rate5m"
LATENESS = "rank:ebpf_trace_lateness:ratio_rate5m"
CAUSE = "rank:ebpf_trace_cause:ratio_rate5m"


def pop(metric: str) -> str:
    return f"slurm_job:ebpf_trace_{metric}:ratio_rate5m"


def rate(metric: str, selector: str, by: str) -> str:
    return f"sum by ({by}) (rate(ebpf_trace_{metric}{{{selector}}}[$__rate_interval]))"


def _summed(metrics: tuple[str, ...], selector: str, by: str) -> str:
    """Adds the rates of several metrics. All but the first may be absent, and a plain + would then return nothing."""
    first, *others = (rate(metric, selector, by) for metric in metrics)
    return "(" + " + ".join([first, *(f"({other} or 0 * {first})" for other in others)]) + ")"


def calls(selector: str, by: str) -> str:
    """Calls a second, including the estimate of those that sampling missed."""
    return _summed(("call_duration_seconds_count", "untimed_calls_total", "estimated_missed_calls_total"), selector, by)


def seconds(selector: str, by: str) -> str:
    """Seconds in calls per second, which is the mean number of threads inside.

    It includes polling, and the estimate of what sampling missed.
    """
    return _summed(("call_duration_seconds_sum", "spin_seconds_total", "estimated_missed_seconds_total"), selector, by)


def state_shares(selector: str, states: str = '!="waiting"', window: str = "$__rate_interval") -> str:
    """For each rank, those states' shares of its lead thread's time."""
    part, whole = (
        f"rate(ebpf_trace_rank_state_seconds_total{{{each}}}[{window}])"
        for each in (f"{selector}, state{states}", selector)
    )
    return f"{part} / ignoring (state) group_left () (sum without (state) ({whole}) > 0)"


def late_ranks(selector: str, by: str) -> str:
    """Each late rank's lateness, with the label `cause` if it has one."""
    late = f"{LATENESS}{{{selector}}}"
    return f"max by ({by}, cause) (0 * {CAUSE} + ignoring (cause) group_left () {late} or ignoring (cause) {late})"


def p99(selector: str, by: str) -> str:
    return f"histogram_quantile(0.99, {rate('call_duration_seconds_bucket', selector, f'{by}, le')})"


def top(query: str, most: int = 10) -> str:
    return f"topk({most}, {query})"
