from ebpf_trace.analysis.regions import attribution, sentence
from ebpf_trace.profile.model import Region, RegionCall

SOLVE = Region("solve", 1, 100, functions=(RegionCall("mpi", "MPI_Allreduce", 1, 40),))
HALO = Region("halo", 1, 50, ("solve",), exact=False, functions=(RegionCall("mpi", "MPI_Wait", 1, 45),))


def test_a_region_is_attributed_with_the_regions_inside_it():
    assert sentence(SOLVE) == "in solve, 40% is MPI_Allreduce"
    assert attribution(SOLVE, [SOLVE, HALO]) == [("MPI_Wait", 0.45), ("MPI_Allreduce", 0.4)]
    assert sentence(HALO, [SOLVE, HALO]) == "in halo, 90% is MPI_Wait (not every call was seen)"
    assert sentence(Region("open", 0, 0)) is None
