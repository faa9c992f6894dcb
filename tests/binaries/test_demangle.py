import pytest

from ebpf_trace.binaries.demangle import demangle


@pytest.mark.parametrize(
    ("symbol", "name"),
    [
        ("_Z5saxpyifPfS_", "saxpy(int, float, float*, float*)"),
        ("_ZN2ns6kernelILi4EEEvPd", "void ns::kernel<4>(double*)"),
        ("__solver_MOD_step", "solver::step"),
        ("main", "main"),
        ("i", "i"),  # a mangled type, but not a mangled symbol
        ("_Znonsense", "_Znonsense"),
        ("_Z1f\udcff", "_Z1f\udcff"),
    ],
)
def test_names(symbol, name):
    assert demangle(symbol) == name


def test_a_very_long_symbol_keeps_its_leading_name():
    assert demangle("_ZN7cutlass6KernelI" + "i" * 2000 + "EEvv") == "cutlass::Kernel<...>"


def test_a_symbol_that_doubles_at_each_step_is_not_expanded():
    def doubling(steps):
        return "_Z1f1pIiiE" + "".join(
            f"S_IS{digit}_S{digit}_E" for digit in "0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZ"[:steps]
        )

    assert demangle(doubling(5)).count("int") == 2**7 - 2
    assert demangle(doubling(36)) == "f(...)"
