"""Where the time goes in the program's own code."""

import re
import subprocess
from collections import Counter
from pathlib import Path

import pytest

from ebpf_trace.analysis import account
from tests.drivers.causes import profile_of
from tests.harness import mpirun, trace
from tests.paths import marked

pytestmark = pytest.mark.kernel


def on_cpu(process):
    return [row for row in process.stacks if row.state in ("user", "kernel")]


def shares(rows, key):
    times_ns = Counter()
    for row in rows:
        times_ns[key(row)] += row.time_ns
    return Counter({name: time_ns / times_ns.total() for name, time_ns in times_ns.items()})


@pytest.mark.slow_variants
@pytest.mark.parametrize("compiler", ["g++", "clang++"])
def test_time_in_libraries_and_templates_goes_to_the_programs_function(build, compiler):
    program = build("own_code.cc", "-fopenmp", "-fomit-frame-pointer", "-l:libblas.so.3", compiler=compiler)
    [process] = profile_of(trace(program, "2500", options=(), env={"OPENBLAS_NUM_THREADS": "1"})).processes
    rows = on_cpu(process)
    charged = shares(rows, lambda row: row.charged and (row.charged.function, row.charged.place))
    for function, share in (("stencil", 0.5), ("multiply", 0.3), ("order", 0.2)):
        [found] = [each for key, each in charged.items() if key and key[1] == marked("own_code.cc", function)]
        assert found == pytest.approx(share, abs=0.12), charged
    assert ("solver::multiply", marked("own_code.cc", "multiply")) in charged

    # The main thread's stacks pass the return probes on the region's body and on the call that opened it.
    paths = shares(rows, lambda row: tuple(frame.function for frame in row.frames if frame.own))
    from_main = sum(share for path, share in paths.items() if path[:2] == ("main", "solver::step"))
    assert 0.25 < from_main < 0.75, paths
    assert any(path[-2] == "solver::Grid::smooth" for path in paths if path and path[-1].endswith("stencil"))
    assert [thread.role for thread in process.thread_times][:2] == ["lead", "worker"]
    assert account.split(process).share("sleep", "io") < 0.1


@pytest.mark.slow
def test_shares_by_function_agree_with_perf_on_the_same_run(tmp_path):
    melt = Path("/usr/share/lammps/examples/melt/in.melt").read_text()
    (tmp_path / "in.melt").write_text(re.sub(r"(?m)^run\s.*", "run 7000", melt))
    perf = ("perf", "record", "-q", "-e", "cpu-clock", "-F", "499", "-o", tmp_path / "perf.data", "--")
    run = trace(*mpirun("openmpi", "lmp", "-in", "in.melt", "-log", "none"), options=(), prefix=perf, cwd=tmp_path)
    rows = [row for process in profile_of(run).processes for row in on_cpu(process)]
    rows = [row for row in rows if row.frames and row.frames[-1].module.startswith("liblammps")]
    ours = shares(rows, lambda row: row.frames[-1].function)

    report = ["perf", "report", "-i", tmp_path / "perf.data", "--stdio", "-n", "--comms", "lmp", "--sort", "dso,sym"]
    lines = re.findall(r"(\d+) +liblammps\S+ +\[\.\] (.*)", subprocess.check_output(report, text=True))
    theirs = Counter()
    for samples, name in lines:
        theirs[re.sub(r"<.*>", "", name.strip())] += int(samples)
    assert theirs.total() > 2000
    for name in {name for name, _ in (*theirs.most_common(5), *ours.most_common(5))}:
        assert ours[name] == pytest.approx(theirs[name] / theirs.total(), abs=0.05), (name, ours, theirs)
