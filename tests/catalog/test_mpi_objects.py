"""Communicators and requests, read from outside a real MPI process."""

import os
import random
from contextlib import closing

import pytest

from ebpf_trace.abi import mpi as mpi_layout
from ebpf_trace.abi.objects import MpiObjects
from ebpf_trace.binaries.elf.file import ElfFile
from ebpf_trace.process.handle import ProcessHandle
from tests import wheels
from tests.harness import MPIS, mpirun, running

pytestmark = pytest.mark.slow

WHEELS = [("mpich", "mpicc_abi"), ("mpich", "mpicc"), ("openmpi", "mpicc")]


def objects_of(handle):
    names = ("libmpi.so", "libmpich.so", "libmpi_abi.so")
    mapping = next(each for each in handle.mappings() if os.path.basename(each.path or "").startswith(names))
    with open(mapping.path, "rb") as file:
        return MpiObjects(handle.read, mpi_layout.discover(ElfFile(file.fileno())).loaded_at(mapping.start))


def check_objects(*command, env=None):
    contexts = set()
    with running(*command, env=env) as job:
        for line in [job.stdout.readline() for _ in range(4)]:
            said = {name: int(value) for name, value in (word.split("=") for word in line.split())}
            with closing(ProcessHandle(said["pid"])) as handle:
                contexts.add(check_rank(objects_of(handle), said))
    [agreed] = contexts
    assert None not in agreed and len(set(agreed)) == 4


def check_rank(objects, said):
    """Returns the context IDs of the communicators that all ranks are in."""
    odd, names = said["rank"] % 2, ("world", "shuffled", "inter", "copy")
    world, shuffled, inter, copy = whole = [objects.communicator(said[name]) for name in names]
    assert [(each.members, each.size, each.inter) for each in whole] == [
        (((0, 4, 1),), 4, each is inter) for each in whole
    ]
    assert (world.name, world.context) == ("MPI_COMM_WORLD", 0)
    half = objects.communicator(said["half"])
    assert list(half.ranks()) == [odd, odd + 2]
    assert half.name.startswith("half") and half.name.isprintable()
    assert [objects.world_rank(said["shuffled"], rank) for rank in range(-1, 5)] == [None, 1, 3, 0, 2, None]
    assert [objects.world_rank(said["inter"], rank) for rank in (0, 1)] == [1 - odd, 3 - odd]

    pending = {name: objects.is_pending(said[name]) for name in ("first", "last", "matched", "inactive", "null")}
    assert pending == {"first": True, "last": True, "matched": False, "inactive": False, "null": False}

    chance = random.Random(1)
    guesses = [0, 1, 2**64 - 1, said["first"], *(chance.getrandbits(bits) for bits in (32, 47) * 50)]
    assert not any(map(objects.communicator, guesses))
    return world.context, shuffled.context, inter.context, copy.context


@pytest.mark.parametrize("mpi", MPIS)
def test_objects_are_what_the_program_made(build, mpi):
    check_objects(*mpirun(mpi, build("mpi_objects.c", compiler=f"mpicc.{mpi}"), ranks=4))


@pytest.mark.parametrize(("wheel", "compiler"), WHEELS)
def test_so_are_those_of_newer_libraries(build, wheel, compiler):
    prefix = wheels.installed(wheel)
    built = build("mpi_objects.c", f"-Wl,-rpath,{prefix}/lib", compiler=str(prefix / "bin" / compiler))
    check_objects(prefix / "bin/mpiexec", "-n", 4, built, env=wheels.mpi_environment(prefix))
