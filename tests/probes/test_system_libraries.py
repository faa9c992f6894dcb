"""--lib pthread, libc and math on the system's own glibc, with probes scoped to our processes; and the real NCCL."""

import re
import subprocess
from collections import Counter

import pytest

from tests.cuda import toolkit
from tests.harness import EBPF_TRACE, trace
from tests.wheels import installed

pytestmark = [pytest.mark.kernel, pytest.mark.slow_variants]

WITHOUT_AVX = "glibc.cpu.hwcaps=-AVX,-AVX2,-AVX512F,-AVX512VL,-FMA,-SSE4_1,-SSSE3"


@pytest.fixture
def program(build):
    return build("probes/system_calls.c", "-O0", "-fno-builtin", "-pthread", "-lm")


def own(run, key="calls"):
    """The C library calls itself too, so only the program's own call sites are known by construction."""
    total = Counter()
    for site in (site for process in run.processes for site in process["call_sites"]):
        if (site["site"]["function"] or "").startswith("mine_"):
            total[site["name"]] += site[key] or 0
    return +total


def unharmed(program, libs, *options, env=None):
    run = trace(program, options=["--exact", "--lib", libs, *options], env=env)
    assert (run.status, run.stdout) == (0, subprocess.check_output([program], text=True, env=env))
    return run, {row["name"]: row for row in run.processes[0]["functions"]}


def test_threads(program):
    run, rows = unharmed(program, "pthread")
    each_thread = ("barrier_wait", "mutex_lock", "cond_timedwait", "mutex_unlock")
    counts = {"barrier_init": 1, "create": 3, "join": 4} | dict.fromkeys(each_thread, 30)
    assert own(run) == {f"pthread_{name}": count for name, count in counts.items()}
    assert (rows["pthread_exit"]["calls"], rows["pthread_exit"]["total_ns"]) == (3, None)
    assert {name: row["error_codes"] for name, row in rows.items() if row["errors"]} == {"pthread_join": {"EDEADLK": 1}}
    assert not run.processes[0]["in_flight"]


@pytest.mark.parametrize("tunables", ["", WITHOUT_AVX], ids=["this-cpu", "without-avx"])
def test_libc_and_math_whichever_implementation_is_in_use(program, tunables):
    run, rows = unharmed(program, "libc,math", env={"GLIBC_TUNABLES": tunables})
    in_loop = "malloc calloc mmap munmap strcpy strcat memcpy strlen strchr write read fread"
    maths = "sin cosf exp log pow sqrt floor fabs"
    expected = dict.fromkeys(in_loop.split(), 20) | dict.fromkeys(maths.split(), 30)
    assert own(run) == expected | {"free": 40, "open": 1, "fopen": 2, "fork": 1, "wait": 3}
    sizes = {"malloc": 1000, "calloc": 300, "mmap": 4096, "memcpy": 200, "write": 100, "read": 50, "fread": 32}
    assert own(run, "bytes") == {name: 20 * size for name, size in sizes.items()}
    assert [rows[name]["errors"] for name in ("mmap", "read", "fopen", "malloc")] == [1, 3, 1, 0]
    assert (rows["vfork"]["calls"], rows["vfork"]["total_ns"]) == (1, None)
    assert all(row["exact"] for row in rows.values()) and "cannot be traced" not in run.notes
    assert "for each new process" in run.notes


@pytest.mark.parametrize("links", ["session", "multi"])
@pytest.mark.parametrize("loaded_later", [False, True])
def test_a_thread_is_cancelled_as_it_would_be_untraced(build, loaded_later, links):
    if loaded_later:
        command = [build("probes/loads_and_runs.c"), build("probes/cancelled.cc", "-shared", "-fPIC", "-DLIBRARY")]
    else:
        command = [build("probes/cancelled.cc")]
    run = trace(*command, options=["--exact", "--lib", "libc,pthread", "--links", links])
    assert (run.status, run.stdout) == (0, "cleaned up read\ncleaned up wait\n")
    assert "cancels threads" in run.notes and run.calls()["pthread_join"] == 2
    assert run.rows()["malloc"]["total_ns"] and run.process()["timing"] == ("return" if loaded_later else "exits")


def test_an_exception_passes_through_stdio(build):
    run = trace(build("probes/throwing_stream.cc"), options=["--exact", "--lib", "libc"])
    assert (run.status, run.stdout, run.calls()["fread"]) == (0, "caught 7\n", 1)


def test_ifuncs_in_a_static_program(build):
    program = build("probes/system_calls.c", "-O0", "-fno-builtin", "-static", "-pthread", "-lm")
    run, rows = unharmed(program, "math")
    assert [rows[name]["calls"] for name in ("sin", "cosf", "exp")] == [30] * 3 and "load time" not in run.notes


def test_the_hazard_of_cancelling_is_real(build):
    run = trace(build("probes/cancelled.cc"), options=["--lib", "libc,pthread", "--return-probes", "always"])
    assert run.stdout != "cleaned up read\ncleaned up wait\n"


def test_nccl_is_traced_by_default_on_the_real_library(build):
    [header] = installed("nccl").rglob("nccl.h")
    library = header.parent.parent / "lib/libnccl.so.2"
    listing = subprocess.check_output([EBPF_TRACE, "list", library], text=True)
    declared = set(re.findall(r"^\S[^(#/]*\bp(nccl[A-Z]\w+)\(", header.read_text(), re.MULTILINE))
    exported = set(subprocess.check_output(["nm", "-D", "--defined-only", library], text=True).split())
    assert len(declared) > 30 and declared & exported <= set(listing.split()) and "cannot" not in listing

    flags = f"-I{header.parent}", f"-I{toolkit() / 'include'}", library, f"-Wl,-rpath,{library.parent}"
    run = trace(build("probes/nccl_calls.c", *flags))
    rows = run.rows()
    assert (rows.pop("ncclGetVersion")["errors"], len(rows)) == (0, 11)
    for row in rows.values():
        assert (row["calls"], row["bytes"], row["error_codes"]) == (12, int(run.stdout), {"ncclInvalidArgument": 12})
