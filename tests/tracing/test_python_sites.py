"""Which line a Python process's call in flight is given."""

import pytest

from ebpf_trace.profile.model import InFlight, Location, PythonCaller
from ebpf_trace.tracing.sample.python_sites import with_python_site

BINDING = Location(
    "/venv/lib/python3.12/site-packages/mpi4py/MPI.so", 0x293, "__pyx_pw_6mpi4py_3MPI_4Comm_143Allreduce"
)
OWN = Location("/home/me/libmine.so", 4, "reduce", "mine.c", 7)
NOW_NS, MS = 10**10, 10**6


@pytest.mark.parametrize(
    ("site", "age_ms", "lines", "expected"),
    [
        (BINDING, 200, [31], "solver.py:40"),
        (None, 200, [31, 32], "solver.py:40"),
        (BINDING, 50, [31], "~solver.py:31"),
        (BINDING, 50, [31, 32], "None"),
        (OWN, 200, [31], "mine.c:7"),
    ],
)
def test_a_line_is_certain_only_if_a_look_saw_that_call(site, age_ms, lines, expected):
    latest = {9: (NOW_NS - 100 * MS, Location(file="solver.py", line=40))}
    callers = [PythonCaller("mpi", "MPI_Allreduce", Location(file="solver.py", line=line), 5, MS) for line in lines]
    call = InFlight("mpi", "MPI_Allreduce", age_ms * MS, thread=9, site=site)
    assert str(with_python_site(call, NOW_NS, latest, callers).site) == expected


def test_an_old_call_that_no_look_saw_gets_no_guess():
    callers = [PythonCaller("mpi", "MPI_Allreduce", Location(file="solver.py", line=31), 5, MS)]
    call = InFlight("mpi", "MPI_Allreduce", 5000 * MS, thread=9, site=BINDING)
    assert with_python_site(call, NOW_NS, {}, callers).site is None
