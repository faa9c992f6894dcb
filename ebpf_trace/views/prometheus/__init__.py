"""The Prometheus exporter: profiles in, a bounded set of series out."""

from ebpf_trace.views.prometheus.limits import DETAILED, NODE, Limits
from ebpf_trace.views.prometheus.server import Server

__all__ = ["DETAILED", "NODE", "Limits", "Server"]
