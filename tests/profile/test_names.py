import pytest

from ebpf_trace.profile.model import Location
from ebpf_trace.profile.names import short_name, short_names


@pytest.mark.parametrize(
    ("name", "short"),
    [
        ("LAMMPS_NS::PairLJCut::compute(int, int)", "LAMMPS_NS::PairLJCut::compute"),
        ("void ddSendrecv<gmx::BasicVector<float> >(gmx_domdec_t const*, int)", "ddSendrecv"),
        ("std::vector<int, std::allocator<int> >::size() const", "std::vector::size"),
        ("unsigned long const* ns::f<3>(void (*)(int))", "ns::f"),
        ("(anonymous namespace)::pack(int) [clone .isra.0]", "pack"),
        ("ns::name[abi:cxx11]() const &", "ns::name"),
        ("Grid::~Grid() [deleting]", "Grid::~Grid [deleting]"),
        ("Grid::operator()(int, int) const", "Grid::operator()"),
        ("Grid::operator[](int)", "Grid::operator[]"),
        ("bool ns::operator< <int>(A<int> const&, A<int> const&)", "ns::operator<"),
        ("std::ostream& ns::operator<< <3>(std::ostream&, A<3>)", "ns::operator<<"),
        ("Grid::operator unsigned long() const", "Grid::operator unsigned long"),
        ("operator new[](unsigned long)", "operator new[]"),
        ("solve(int)::{lambda(int)#2}::operator()(int) const", "solve::{lambda#2}::operator()"),
    ],
)
def test_a_cpp_name_keeps_only_its_scopes_and_itself(name, short):
    assert short_name(name) == short_name(short) == short


@pytest.mark.parametrize("name", ["MPI_Send", "__mod_MOD_step", "main._omp_fn.0", "solver+0x1a40", "(other)", "", "()"])
def test_other_names_stay(name):
    assert short_name(name) == name


def test_a_name_that_is_still_long_keeps_its_end():
    short = short_name("ns::" * 500 + "last(int)")
    assert (len(short), short[0], short[-8:]) == (100, "…", "ns::last")


def test_overloads_stay_apart():
    assert list(short_names(["f(int)", "f(double)", "g(int)", "g(int)"]).values()) == ["f(int)", "f(double)", "g"]


def test_a_place_without_a_line_reads_short_and_is_stored_whole():
    place = Location("/lib/libmd.so", 0x4F, "void md::send<float>(float*)")
    assert (str(place), place.function) == ("md::send+0x4f", "void md::send<float>(float*)")
