"""The recording rules that say why a rank is late. They restate analysis/cause.py, step by step and with its limits.

A test gives both the same ranks. Until the last step a cause is named by its `state`, so `compute` is `user`.
"""

from textwrap import dedent, indent

from dashboards.queries import CAUSE, JOB, LATENESS, WAITING
from ebpf_trace.analysis import cause, shares

_STATE = "rank:ebpf_trace_state:ratio_rate5m"
_TYPICAL = "slurm_job:ebpf_trace_typical_state:ratio_rate5m"
_SAMPLES = "increase(ebpf_trace_rank_samples_total[5m])"
_WITH = "ignoring (state) group_left ()"
"""Joins each state on the left to the one value that the same threads of the same rank have on the right."""
_OF_RANK = "ignoring (state, threads) group_left ()"
_THREADS = ("state", "other_threads")
"""The metrics of the lead thread and of the others."""
_ON_CPU = "user|kernel"
_DELAYS = "|".join(cause.DELAYS)


def _step(name: str) -> str:
    return f"rank:ebpf_trace_cause_{name}:ratio_rate5m"


def _only(series: str, states: str) -> str:
    return f'{series}{{state=~"{states}"}}'


def _sum(series: str) -> str:
    return f"sum without (state) ({series})"


def _rule(why: str, name: str, expression: str) -> str:
    return f"# {why}\n- record: {name}\n  expr: |\n{indent(dedent(expression).strip(), '    ')}\n"


def _states() -> str:
    lead, others = (f'ebpf_trace_rank_{each}_seconds_total{{state!="waiting"}}' for each in _THREADS)
    return f"""
        (
          label_replace(rate({lead}[5m]), "threads", "lead", "", "")
          or label_replace(
            rate({others}[5m])
            or 0 * {lead} and on ({JOB}) {others},
            "threads", "others", "", ""
          )
        ) / {_OF_RANK} ({_sum("rate(ebpf_trace_rank_state_seconds_total[5m])")} > 0)
        and ignoring (state, threads) ({WAITING} and {_SAMPLES} >= {shares.FEWEST_SAMPLES})
        and on ({JOB}) {LATENESS}
    """


def _excess() -> str:
    return f"""
        ({_STATE} and ignoring (state, threads) {LATENESS})
        - on ({JOB}, threads, state) group_left () {_TYPICAL}
    """


def _net(before: str) -> str:
    user, kernel = _only(before, "user"), _only(before, "kernel")
    return f"""
        clamp_min({user} + {_WITH} clamp_max({kernel}, 0), 0)
        or clamp_min({kernel} + {_WITH} clamp_max({user}, 0), 0)
        or clamp_min({before}, 0)
    """


def _blocking(before: str) -> str:
    kernel = _only(before, "kernel")
    enough = " or ".join(
        f"{times} * {_only(before, state)} >= {_WITH} {kernel}" for state, times in cause.KERNEL_PER_BLOCKED.items()
    )
    blocked = f"(topk without (state) (1, {_only(before, 'io|sleep')}) and ({enough}))"
    return f"""
        {blocked} + {_WITH} {kernel}
        or 0 * {kernel} and ignoring (state) {blocked}
        or {before}
    """


def _work(before: str) -> str:
    work = _sum(_only(before, _ON_CPU))
    of_cpu_time = f"({work} / ({_sum(_only(_STATE, _ON_CPU))} > 0) or 0 * {work})"
    delays = f"clamp_min({_only(before, _DELAYS)} - {_only(_STATE, _DELAYS)} * {_WITH} {of_cpu_time}, 0)"
    return f"""
        0 * (
          {_only(before, "kernel")} > {_WITH} {cause.KERNEL_SHARE} * {work}
          or ignoring (state) {_only(before, "user")}
        ) + {_WITH} (
          {_sum(_only(before, f"{_ON_CPU}|{_DELAYS}"))}
          - {_sum(delays)}
        )
        or {delays}
        or {_only(before, "io|sleep")}
    """


def _own_job(before: str) -> str:
    lead, others = (_sum(f'rate(ebpf_trace_rank_{each}_seconds_total{{state="preempted"}}[5m])') for each in _THREADS)
    preempted = f"({lead} + {others} or {lead})"
    share = f"clamp_max(rate(ebpf_trace_rank_preempted_by_job_seconds_total[5m]) / ({preempted} > 0), 1)"
    reason = f"(topk without (state) (1, {_only(before, f'{_ON_CPU}|io|sleep')}) >= {cause.A_REASON})"
    moved = f"({_only(before, 'preempted')} * {_OF_RANK} {share})"
    return f"""
        {reason} + {_WITH} {moved}
        or ({_only(before, "preempted")} - {moved}) and ignoring (state) {reason}
        or {before}
    """


def _threads(before: str) -> str:
    awake, others = f'{before}{{threads="lead", state!="sleep"}}', f'{before}{{threads="others"}}'
    awake_sum, others_sum = (f"sum without (state, threads) ({each})" for each in (awake, others))
    return f"""
        sum without (threads) ({awake} or {others})
        and ignoring (state) (
          {awake_sum} < {cause.DOMINANT} * {LATENESS}
          and {others_sum} >= {cause.EXPLAINED} * ({LATENESS} - {awake_sum})
        )
        or ignoring (state) sum without (threads) ({before}{{threads="lead"}})
    """


def _verdict(before: str) -> str:
    typical = f"quantile by ({JOB}) (0.5, {_SAMPLES} and ignoring (state, threads) {_STATE} unless {LATENESS})"
    return f"""
        sum without (state) (label_replace(
          label_replace(
            topk without (state) (1, {before})
            >= {_WITH} {cause.DOMINANT} * {_sum(before)}
            >= {_WITH} {cause.EXPLAINED} * {LATENESS}
            >= {_WITH} {cause.STANDARD_ERRORS} * sqrt(
              0.25 / {_SAMPLES} + on ({JOB}) group_left () 0.25 / {typical}
            ),
            "cause", "$1", "state", "(.*)"
          ),
          "cause", "compute", "state", "user"
        ))
    """


def rules() -> str:
    """As items of a YAML list."""
    typical = f"quantile by ({JOB}, threads, state) (0.5, {_STATE} unless ignoring (state, threads) {LATENESS})"
    found = [
        _rule("Each rank's split, in the jobs that have a late rank.", _STATE, _states()),
        _rule("The median of the ranks that are not late.", _TYPICAL, typical),
        _rule("A late rank's share of each state, less a typical rank's.", before := _step("excess"), _excess()),
    ]
    for name, expression, why in (
        ("net", _net, "Time that only moved between user and kernel is no extra work."),
        ("blocking", _blocking, "Writing a file takes the kernel's time as well, and so do many short sleeps."),
        ("work", _work, "On a busy CPU or under a quota, more work brings more delay. That belongs to the work."),
        ("own_job", _own_job, "The job's other ranks preempt one that is late for another reason, as they spin."),
        ("threads", _threads, "A lead thread that sleeps, or waits in OpenMP, may be waiting for its other threads."),
    ):
        found.append(_rule(why, _step(name), expression(before)))
        before = _step(name)
    return "\n".join([*found, _rule("The largest is the cause, if it is clear.", CAUSE, _verdict(before))])
