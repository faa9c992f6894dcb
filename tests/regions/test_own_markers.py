"""Our header, Fortran module and Python module, as a program would use them."""

import shutil
import subprocess
import sys
import sysconfig

import pytest

from tests.harness import attached, running, trace
from tests.paths import PROGRAMS
from tests.pythons import conda_python
from tests.regions.marked import include, passes, regions

STRICT = ("-Wall", "-Wextra", "-Wshadow", "-Wconversion", "-Wredundant-decls", "-pedantic", "-Werror")
PYTHON = """
import sys
from {module} import ignored, phase, region

@region("solve")
def solve(fail):
    if fail:
        raise ValueError

if sys.argv[1:]:
    print(flush=True)
    input()
for step in range(5):
    with phase("schritt-ü"):
        solve(False)
        try:
            solve(True)
        except ValueError:
            pass
with ignored():
    with ignored():
        pass
    solve(False)
"""


def instrumented(build, compiler, *flags):
    flags = (*flags, f"-I{include()}", *STRICT)
    elsewhere = build("regions/instrumented.c", "-c", "-DELSEWHERE", *flags, compiler=compiler)
    return build("regions/instrumented.c", elsewhere, *flags, compiler=compiler)


@pytest.mark.slow_variants
@pytest.mark.kernel
@pytest.mark.parametrize(
    "line",
    ["gcc -std=c89", "gcc -O0 -s", "gcc -O3 -flto -s", "gcc -static -s", "g++ -std=c++98", "clang -std=c17"],
)
def test_a_program_for_instrument_h_builds_and_is_read(build, line):
    run = trace(instrumented(build, *line.split()))
    [process] = run.processes
    assert passes(process) == {"step": 3, "step/assemble": 3, "step/solve": 3} | ({"scope": 1} if "++" in line else {})
    assert regions(process)["step"]["phase"]
    columns = zip(*(map(float, each.split()) for each in run.stdout.splitlines()), strict=True)
    for path, seconds, least in zip(["step/assemble", "step/solve", "step"], columns, [0.03, 0.06, 0.09], strict=True):
        assert least <= sum(seconds) <= regions(process)[path]["total_ns"] / 1e9


def test_stops_give_seconds_when_nobody_traces(build):
    lines = subprocess.check_output([instrumented(build, "gcc", "-DUSE_TIME_MEASUREMENT")], text=True).splitlines()
    assembling, solving, step = map(float, lines[0].split())
    assert assembling >= 0.01 and solving >= 0.02 and assembling + solving <= step < 60


@pytest.mark.standard
def test_a_build_for_another_tool_gets_the_original_header(tmp_path):
    (tmp_path / "instrument.h").write_text("#define INSTRUMENT_INIT(node) the_original(node)\n")
    line = ["gcc", "-E", "-P", "-DUSE_LIKWID", f"-I{include()}", PROGRAMS / "regions/instrumented.c"]
    text = subprocess.check_output([*line, f"-I{tmp_path}"], text=True)
    assert "the_original(0)" in text and "ebpf_trace_marker" not in text
    assert "needs the original instrument.h" in subprocess.run(line, capture_output=True, text=True).stderr


@pytest.mark.kernel
def test_the_originals_stand_ins_and_cxx_strings(build, tmp_path):
    double = "#ifndef GUARD\n#define GUARD\n#define INSTRUMENT_INIT(node)\n#define TAU_PROFILE(a, b, c)\n#endif\n"
    (tmp_path / "instrument.h").write_text(double)
    (tmp_path / "beside.cc").write_text(
        '#include "instrument.h"\n#include <string>\n'
        'int main() { TAU_PROFILE(1, 2, 3); std::string name = "a"; char copy[] = "ab";\n'
        'INSTRUMENT_REGION_START(h, name + "b", T); INSTRUMENT_REGION_STOP(h, copy); }'
    )
    program = build(tmp_path / "beside.cc", f"-I{tmp_path}", "-include", f"{include()}/instrument.h", "-Werror")
    assert passes(trace(program).processes[0]) == {"ab": 1}


@pytest.mark.slow_variants
@pytest.mark.kernel
@pytest.mark.parametrize("flags", ["-O0", "-O3 -flto"])
def test_the_fortran_module(build, flags):
    program = build(f"{include()}/ebpf_trace.f90", PROGRAMS / "regions/own.f90", "-std=f2008", *flags.split())
    [process] = trace(program).processes
    assert (passes(process), process["unpaired_markers"]) == ({"step": 5, "step/solve": 10}, 0)
    assert regions(process)["step"]["phase"]


@pytest.mark.kernel
def test_the_python_module_from_its_first_call():
    run = trace(sys.executable, "-c", PYTHON.format(module="ebpf_trace.regions"))
    [process] = run.processes
    assert (run.status, passes(process)) == (0, {"schritt-ü": 5, "schritt-ü/solve": 10})
    assert regions(process)["schritt-ü"]["phase"] and regions(process)["schritt-ü"]["exact"]


@pytest.mark.kernel
@pytest.mark.slow
def test_the_tracer_and_the_module_under_condas_python_which_lacks_some_system_calls(tmp_path):
    version = sysconfig.get_python_version()
    subprocess.run([conda_python(version), "-m", "venv", "--without-pip", tmp_path], check=True)
    ours = tmp_path / f"lib/python{version}/site-packages/ours.pth"
    ours.write_text(f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})")
    python = tmp_path / "bin/python"
    run = trace(python, "-c", PYTHON.format(module="ebpf_trace.regions"), prefix=[python])
    [process] = run.processes
    assert (run.status, passes(process)) == (0, {"schritt-ü": 5, "schritt-ü/solve": 10})


@pytest.mark.kernel
def test_a_copy_of_the_python_module_in_a_running_process(tmp_path):
    shutil.copy(f"{include()}/ebpf_trace_regions.py", tmp_path)
    script = PYTHON.format(module="ebpf_trace_regions")
    with running("/usr/bin/python3", "-S", "-c", script, "wait", cwd=tmp_path) as job:
        job.stdout.readline()
        with attached("-p", job.pid) as tracing:
            print(file=job.stdin)
            [process] = tracing.wait().processes
    assert passes(process) == {"schritt-ü": 5, "schritt-ü/solve": 10}
