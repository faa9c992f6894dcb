"""Writes series in Prometheus's text format, or in OpenMetrics.

prometheus-client checks and escapes every label of every line anew, which takes longer than the rest of a scrape.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import accumulate

from ebpf_trace.profile.stacks import STATES
from ebpf_trace.views.prometheus.metrics import SUM, Labels, Metric, Values

_ESCAPES = str.maketrans({"\\": r"\\", "\n": r"\n", '"': r"\""})


def exposition(series: Iterable[tuple[Labels, Values]], bounds_ns: Sequence[int], open_metrics: bool = False) -> str:
    """The caller ends OpenMetrics with its `# EOF`."""
    bounds = [*(repr(bound / 1e9) for bound in bounds_ns), "+Inf"]
    lines: defaultdict[Metric, list[str]] = defaultdict(list)
    for pairs, values in series:
        # To Prometheus, an empty label is an absent one.
        labels = {name: f'{name}="{value.translate(_ESCAPES)}"' for name, value in pairs if value}
        braces = "{" + ",".join(labels[name] for name in sorted(labels)) + "}" if labels else ""
        for (metric, part), value in values.items():
            number = value / metric.per_unit
            if metric.by_state:
                before, after = _around(labels, "state")
                lines[metric].append(f"{_sample_name(metric)}{before}{STATES[part]}{after} {number}\n")
            elif metric.kind != "histogram":
                lines[metric].append(f"{_sample_name(metric)}{braces} {number}\n")
            elif part == SUM:
                name, (before, after) = metric.name, _around(labels, "le")
                counts = list(accumulate(round(values.get((metric, index), 0)) for index in range(len(bounds))))
                buckets = zip(bounds, counts, strict=True)
                lines[metric] += [f"{name}_bucket{before}{bound}{after} {count}.0\n" for bound, count in buckets]
                lines[metric].append(f"{name}_count{braces} {counts[-1]}.0\n{name}_sum{braces} {number}\n")
    parts = []
    for metric, own in lines.items():
        family = metric.name if open_metrics else _sample_name(metric)
        parts += [f"# HELP {family} {metric.help}\n# TYPE {family} {metric.kind}\n", *own]
    return "".join(parts)


def _sample_name(metric: Metric) -> str:
    return metric.name + "_total" if metric.kind == "counter" else metric.name


def _around(labels: dict[str, str], added: str) -> tuple[str, str]:
    """The text before and after the value of one more label, with all in the order of their names."""
    names = sorted(labels)
    before = "".join([f"{labels[name]}," for name in names if name < added])
    after = "".join([f",{labels[name]}" for name in names if name > added])
    return f'{{{before}{added}="', f'"{after}}}'
