"""Reading a tracer's /metrics."""

import re
import urllib.request

from prometheus_client.parser import text_string_to_metric_families

LISTEN = ("--listen", "127.0.0.1:0")


def scrape(tracing):
    """Each sample's value, by its name and labels."""
    url = re.search(r"http://127\.0\.0\.1:\d+/metrics", tracing.said())[0]
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as answer:
        families = text_string_to_metric_families(answer.read().decode())
    return {(each.name, frozenset(each.labels.items())): each.value for family in families for each in family.samples}


def total(samples, name, **labels):
    return sum(value for (found, has), value in samples.items() if found == name and has >= labels.items())


def calls(samples, function):
    return total(samples, "ebpf_trace_call_duration_seconds_count", function=function)
