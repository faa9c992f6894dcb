"""Says so when a late Python rank loses its time to the garbage collector, or to waiting for the GIL."""

from collections.abc import Sequence

from ebpf_trace.analysis.culprit import culprit, extra_in
from ebpf_trace.analysis.shares import WHOLE_RUN
from ebpf_trace.profile.model import Process
from ebpf_trace.profile.stacks import AWAITING_GIL, COLLECTING

_MOST = 0.5


def interpreter_cause(
    late: Sequence[Process], typical: Sequence[Process], cause: str, extra: float, part_of_run: float, plural: bool
) -> tuple[str, str] | None:
    """A clause and a cure. The cause takes `extra` of the late ranks' time, during that part of the run."""
    it, its, s = ("they", "their", "") if plural else ("it", "its", "s")
    least = _MOST * extra * part_of_run

    def during(share: float) -> str:
        return f" for {min(share, 1):.0%} of {its} time" if part_of_run > WHOLE_RUN else ""

    share, more = extra_in(COLLECTING, late, typical)
    if cause in ("compute", "kernel") and more >= least:
        return (
            f"{it} run{s} Python's garbage collector{during(share)}",
            "Call gc.freeze() after setting up, or gc.disable() and collect on all ranks at the same step.",
        )
    share, more = extra_in(AWAITING_GIL, late, typical)
    if cause in ("compute", "sleep") and more >= least:
        holder = culprit(late, typical, ("user", "kernel"))
        held = f", while another of {its} threads runs {holder}" if holder else ""
        return f"{it} wait{s} for Python's GIL{during(share)}{held}", "Move that thread's work to another process."
    return None
