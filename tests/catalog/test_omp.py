import pytest

from tests.catalog.ledgers import table, traced

pytestmark = pytest.mark.kernel

LOCKS = {"omp_init_lock": 1, "omp_set_lock": 20, "omp_unset_lock": 20}


def calls(run):
    return {name: count for name, (count, _) in table(run.process(), "omp").items()}


def test_libgomp_counts_the_programs_calls_inside_regions_and_none_of_its_own(build, tmp_path):
    assert calls(traced(tmp_path, build("omp_nesting.c", "-fopenmp"))) == LOCKS | {
        "GOMP_parallel": 10 + 1 + 4,
        "GOMP_critical_start": 40,
        "GOMP_critical_end": 40,
        "GOMP_barrier": 40 + 4,
        "GOMP_single_start": 4,
        "GOMP_task": 10,
        "GOMP_taskwait": 5,
        "GOMP_taskloop": 1,
    }


def test_so_does_libomp(build, tmp_path):
    counted = calls(traced(tmp_path, build("omp_nesting.c", "-fopenmp", compiler="clang")))
    expected = LOCKS | {
        "__kmpc_fork_call": 10 + 1 + 4,
        "__kmpc_critical": 40,
        "__kmpc_end_critical": 40,
        "__kmpc_barrier": 40 + 4,
        "__kmpc_single": 4,
        "__kmpc_omp_task": 10,
        "__kmpc_omp_taskwait": 5,
        "__kmpc_taskloop": 1,
    }
    # The rest is bookkeeping, which differs between versions of the compiler.
    assert {name: counted.get(name) for name in expected} == expected
    assert "__kmpc_serialized_parallel" not in counted


def test_fortran_has_the_names_of_c(build, tmp_path):
    assert calls(traced(tmp_path, build("omp_bindings.f90", "-fopenmp"))) == {
        "omp_set_num_threads": 1,
        "omp_init_lock": 1,
        "GOMP_parallel": 1,
        "omp_set_lock": 10,
        "omp_unset_lock": 10,
    }
