"""A parser has given up its rights, so it may be unable to read any file but the one that it is handed."""

import subprocess
import sys

import pytest

from tests.paths import system_library

ANALYSE = """
import os, sys
from ebpf_trace.cli.options import settings_from
from ebpf_trace.tracing.parse.analysis import FileAnalysis
from ebpf_trace.tracing.parse.child import load_all_code

settings = settings_from(libs=["mpi,omp,libc"], probes=["libstdc++:std::thread::*"], include=[], exclude=[], links=None)
files = {path: os.open(path, os.O_RDONLY) for path in sys.argv[1:]}
load_all_code()
loading = ("open", "import", "ctypes.dlopen", "os.scandir")
sys.addaudithook(lambda event, about: event in loading and print(event, about[0]))
for path, fd in files.items():
    analysis = FileAnalysis(fd, path, settings)
    if facts := analysis.facts().functions:
        assert analysis.plan(0, False).placements and analysis.plan(1, False).placements
        assert analysis.describe_points(False).points
    analysis.place_bodies(analysis.facts().bodies, 1)
    print(bool(facts))
"""


@pytest.mark.slow
def test_an_analysis_loads_nothing(build):
    libraries = [system_library(name) for name in ("libmpi.so.40", "libgomp.so.1", "libc.so.6", "libstdc++.so.6")]
    program = build("harm/alternate_stack.c", "-fopenmp")
    printed = subprocess.check_output([sys.executable, "-c", ANALYSE, *libraries, program], text=True)
    # capstone looks for an optional accelerator, and does without it.
    assert printed.replace("import capstone.ccapstone\n", "").split() == ["True"] * 4 + ["False"]
