"""The live view. `loop` and `terminal` do the input and output; the rest are functions of profiles and keys."""

from ebpf_trace.views.live.loop import run

__all__ = ["run"]
