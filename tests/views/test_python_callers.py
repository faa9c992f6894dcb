"""Python callers among the call sites."""

import re

from ebpf_trace.profile.model import CallSite, Location, PythonCaller
from ebpf_trace.views.grid import plain
from ebpf_trace.views.live.frame import Frame
from ebpf_trace.views.live.screen import Feed, screen
from ebpf_trace.views.live.state import Pane, State
from tests.made_up_jobs import SECOND, process, profile, row

BINDING = Location("/venv/lib/python3.12/site-packages/mpi4py/MPI.so", 0x293, "__pyx_pw_6mpi4py_3MPI_4Comm")


def test_the_live_view_shows_sampled_lines_and_never_the_bindings_addresses():
    names = "MPI_Allreduce", "MPI_Barrier"
    line = Location(function="step", file="solver.py", line=31)
    rank = process(
        *(row(name, [SECOND] * 3) for name in names),
        call_sites=tuple(CallSite("mpi", name, BINDING, 3, 3 * SECOND) for name in names),
        python_callers=(PythonCaller("mpi", "MPI_Allreduce", line, 20, 2 * SECOND),),
    )
    text = "\n".join(map(plain, screen(Feed(Frame(profile(rank))), State(pane=Pane.SITES), 120, 30)))
    assert re.search(r"MPI_Allreduce +~ +~solver.py:31 +step +- +~2.00 s", text)
    assert re.search(r"MPI_Allreduce +~ +mpi4py +- +- +~1.00 s", text)
    assert re.search(r"MPI_Barrier +mpi4py +- +3 +3.00 s", text) and "__pyx" not in text
