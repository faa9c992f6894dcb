"""Root reads what other people map. A bad file or name costs one note, never the run."""

import os
import shutil
import struct
import subprocess
from pathlib import Path

import pytest

from ebpf_trace.kernel.constants import MAX_FUNCTIONS
from tests.binaries.damage import damaged_copies
from tests.binaries.tiny_elf import defining
from tests.drivers.harm import CALLS, SONAMES, STATUS, counted, ready
from tests.harness import EBPF_TRACE, attached, trace
from tests.paths import system_library

pytestmark = [pytest.mark.kernel, pytest.mark.slow_variants]

HOSTILE = os.fsdecode(b"\x1b[2J\x1b]0;x\x07\xff\xc2\x9b\n\xe2\x82")


@pytest.fixture
def program(build):
    return build("harm/maps_files.c", compiler="mpicc.openmpi")


def traced(command, env, meanwhile=lambda: None):
    with ready(command, env) as job:
        meanwhile()
        with attached("-p", job.pid, "--exact") as tracing:
            job.act()
            run = tracing.stop()
        assert (run.status, counted(run, pid=job.pid)) == (0, CALLS), run.stderr
        assert job.finish()[1] == STATUS
    return run


def test_each_bad_file_costs_one_note(program, own_mpi, tmp_path):
    library = Path(own_mpi["LD_LIBRARY_PATH"], SONAMES["mpich"])
    files = {name: tmp_path / f"lib{name}.so" for name in ("cut", "emptied", "huge", "junk", "crowded")}
    for name in ("cut", "emptied"):
        files[name].write_bytes(library.read_bytes()[: 1 << 20])
    huge = bytearray(defining(["PMPI_Init"]))
    struct.pack_into("<Q", huge, len(huge) - 2 * 64 + 32, 1 << 36)  # the size of its symbol table
    files["huge"].write_bytes(huge)
    os.truncate(files["huge"], 1 << 37)
    files["junk"].write_bytes(b"#!/bin/sh\n" * 100)
    files["crowded"].write_bytes(defining(["PMPI_Init", *(f"PMPI_Made_up_{n}" for n in range(MAX_FUNCTIONS))]))

    run = traced([program, *files.values(), "/dev/zero"], own_mpi, lambda: os.truncate(files["emptied"], 0))
    for path in [*files.values(), "/dev/zero"]:
        assert sum(str(path) in note for note in run.profile["notes"]) == 1, (path, run.notes)


def test_a_library_with_a_terabyte_after_it_is_traced(program, own_mpi):
    os.truncate(Path(own_mpi["LD_LIBRARY_PATH"], SONAMES["openmpi"]), 1 << 40)
    assert not traced([program], own_mpi).notes


def test_fifos_where_the_library_and_the_program_were(program, own_mpi, tmp_path):
    program = Path(shutil.copy(program, tmp_path))

    def replace():
        for path in (program, Path(own_mpi["LD_LIBRARY_PATH"], SONAMES["openmpi"])):
            path.unlink()
            os.mkfifo(path)

    [process] = traced([program], own_mpi, replace).processes
    assert "failing_send.h" in str(process["call_sites"])


def test_a_loader_that_cannot_be_probed_does_not_end_a_started_run(build, own_mpi, tmp_path):
    (tmp_path / "hook.c").write_text(
        'asm(".globl _dl_debug_state; .type _dl_debug_state, @function; _dl_debug_state: hlt");'
    )
    program = build("harm/ordinary.c", tmp_path / "hook.c", compiler="mpicc.openmpi")
    run = trace(program, env=own_mpi, stdin=subprocess.DEVNULL)
    assert (run.status, counted(run, comm="ordinary")) == (STATUS, CALLS)


def is_text(output):
    return output.replace("\n", "").isprintable()


def test_names_stay_text(build, own_mpi, tmp_path):
    folder = Path(own_mpi["LD_LIBRARY_PATH"]).rename(tmp_path / HOSTILE)
    program, junk = folder / HOSTILE, folder / f"lib{HOSTILE}.so"
    built = build("harm/maps_files.c", "-g0", "-O0", compiler="mpicc.openmpi")
    subprocess.run(["objcopy", "--redefine-sym", f"act={HOSTILE}", built, program], check=True)
    junk.write_text("junk")
    names = ["NAME", "SLURM_JOB_ID", "SLURM_JOB_NAME", "SLURM_PROCID", "PMI_RANK"]
    env = own_mpi | {"LD_LIBRARY_PATH": str(folder)} | dict.fromkeys(names, HOSTILE)

    with ready([program, junk], env) as job:
        with attached("-p", job.pid, "-o", tmp_path / "profile.json") as tracing:
            job.act()
            run = tracing.stop()
        outputs = [run.stdout, run.stderr]
        commands = [["list", "-p", str(job.pid)], ["stuck", "-p", str(job.pid)]]
        commands += (["report", tmp_path / "profile.json", "--format", kind] for kind in ("text", "csv", "html"))
        for command in commands:
            result = subprocess.run([EBPF_TRACE, *command], capture_output=True, text=True)
            assert "Traceback" not in result.stderr and result.stdout, result.stderr
            outputs.append(result.stdout + result.stderr)
    assert run.status == 0 and "MPI_Barrier" in run.stdout and r"\x1b[2J" in run.stdout
    assert all(map(is_text, outputs))


@pytest.mark.slow
@pytest.mark.parametrize("soname", ["libgomp.so.1", "libmpi.so.40"])
def test_damaged_libraries_beside_a_sound_one(program, own_mpi, tmp_path, soname):
    original = system_library(soname)
    paths = []
    for seed, content in enumerate(damaged_copies(original, int(os.environ.get("FUZZ_ROUNDS", 100)) // 8)):
        paths.append(tmp_path / f"{seed}-{soname}")
        paths[-1].write_bytes(content)
    run = traced([program, *paths], own_mpi)
    libraries = {library["path"] for library in run.processes[0]["libraries"]}
    assert any(str(path) in libraries for path in paths) and any(str(path) in run.notes for path in paths)
