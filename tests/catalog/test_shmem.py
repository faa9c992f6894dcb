import pytest

from tests.catalog.ledgers import Ledger, peers, table, traced
from tests.harness import oshrun

pytestmark = [pytest.mark.kernel, pytest.mark.slow_variants]

# Without these, Debian's OpenSHMEM crashes in shmem_finalize, traced or not.
BINDINGS = {
    "shmem_init": (1, None),
    "shmem_my_pe": (1, None),
    "shmem_barrier_all": (2, None),
    "shmem_putmem": (10, 1000),
    "shmem_put64": (1, 56),
    "shmem_iput32": (1, 20),
    "shmem_quiet": (1, None),
    "shmem_getmem": (1, 33),
    "shmem_double_get": (1, 32),
    "shmem_broadcast64": (1, 48),
    "shmem_finalize": (1, None),
}


@pytest.mark.parametrize("underscores", [None, "-fno-second-underscore", "-fsecond-underscore"])
def test_c_and_a_double_of_the_fortran_bindings_give_the_same_table(build, tmp_path, underscores):
    if underscores:
        double = build("shmem_fortran_double.c", "-shared", "-fPIC", compiler="oshcc")
        program = build("shmem_bindings.f90", underscores, double, compiler="oshfort")
    else:
        program = build("shmem_bindings.c", compiler="oshcc")
    run = traced(tmp_path, *oshrun(program))
    for rank in (0, 1):
        process = run.process(rank=rank, world_size=2)
        assert table(process, "shmem") == BINDINGS
        assert table(process, "mpi") == {}
        assert peers(process) == {(1 - rank, False): (12, 1076), (1 - rank, True): (2, 65)}


def test_bytes_and_peers_are_what_the_program_states(build, tmp_path):
    run = traced(tmp_path, *oshrun(build("shmem_payloads.c", compiler="oshcc")))
    for rank in (0, 1):
        process = run.process(rank=rank)
        ledger = Ledger(tmp_path, process)
        assert table(process, "shmem") == ledger.table
        assert peers(process) == ledger.peers
        assert table(process, "mpi") == {}
