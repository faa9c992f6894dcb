"""Made-up jobs, as profiles at any moment of their run. Run as a program, it shows one in the live view."""

import random
import sys
import threading
import time
from dataclasses import replace
from functools import cache

from ebpf_trace.analysis.findings import with_findings
from ebpf_trace.profile.histogram import LATENCY, SIZE
from ebpf_trace.profile.model import (
    CallSite,
    FunctionRow,
    InFlight,
    Kernel,
    Library,
    Location,
    ParallelRegion,
    Peer,
    Process,
    Profile,
    Region,
    RegionCall,
)

SECOND = 10**9
START = 1_700_000_000.0


def row(name, latencies_ns=(1_000,), times=1, lib="mpi", **fields):
    """A function that was called `times` times with each of the latencies."""
    total_ns = sum(latencies_ns) * times
    counted = {
        "calls": len(latencies_ns) * times,
        "total_ns": total_ns,
        "self_ns": total_ns,
        "min_ns": min(latencies_ns),
        "max_ns": max(latencies_ns),
        "latency": tuple((index, number * times) for index, number in LATENCY.of(latencies_ns)),
    }
    return FunctionRow(lib, name, **counted | fields)


def process(*functions, pid=100, seconds=10, **fields):
    return Process(pid, **{"comm": "app", "observed_ns": int(seconds * SECOND), "functions": functions} | fields)


def profile(*processes, seconds=10, **fields):
    return Profile("run", "node1", "PID 100", START, START + seconds, processes=processes, **fields)


@cache
def _around(median_ns):
    draw = random.Random(median_ns)
    return tuple(int(median_ns * draw.lognormvariate(0, 0.5)) for _ in range(100))


def _rank(rank, ranks, seconds):
    def steady(name, median_ns, hundreds_per_s=1, payload=None, **fields):
        made = row(name, _around(median_ns), hundreds_per_s * seconds, errors=0, **fields)
        if payload:
            made = replace(made, sized_bytes=made.calls * payload, sizes=((SIZE.index(payload), made.calls),))
        return made

    reduce = steady("MPI_Allreduce", 200_000 if rank == 2 else 4_000_000 + rank % 7 * 150_000, 1, 8)
    send = steady("MPI_Isend", 3_000, 4, 65_536)
    test = steady("MPI_Test", 300, 10, category="poll", sampled=True, exact=False)
    launch = steady("cuLaunchKernel", 7_000, 3, lib="cuda", category="launch")
    parallel = steady("GOMP_parallel", 1_500_000, lib="omp")
    functions = (
        reduce,
        send,
        replace(test, estimated_calls=test.calls * 200, estimated_ns=test.total_ns * 200),
        steady("MPI_Waitall", 400_000),
        replace(steady("cuMemcpyHtoD", 90_000, 1, 1 << 20, lib="cuda"), errors=3, error_codes={"CUDA_ERROR_X": 3}),
        launch,
        replace(parallel, errors=None),
        FunctionRow("mpi", "MPI_Comm_rank", calls=2, untimed_calls=2, exact=False),
    )
    solver = Location(function="solve", file="/src/solver.c", line=88)
    inside = (RegionCall("mpi", "MPI_Allreduce", reduce.calls, reduce.total_ns),)
    return process(
        *functions,
        pid=4711 + rank,
        seconds=seconds,
        rank=rank,
        world_size=ranks,
        overhead=0.004,
        libraries=(Library("mpi", "/lib/libmpi.so.40"),),
        in_flight=() if rank == 2 else (InFlight("mpi", "MPI_Allreduce", 2_000_000, thread=1, site=solver),),
        call_sites=(
            CallSite("mpi", "MPI_Allreduce", solver, reduce.calls, reduce.total_ns, reduce.bytes),
            CallSite("mpi", "MPI_Isend", Location("/bin/app", 0x4F, "halo"), send.calls, send.total_ns, send.bytes),
        ),
        peers=(Peer("mpi", (rank + 1) % ranks, send.calls, send.bytes),),
        kernels=(Kernel("void stencil<double, 3>(double*, double const*, int)", launch.calls, launch.total_ns),),
        parallel_regions=(ParallelRegion(replace(solver, line=61), parallel.calls, parallel.total_ns, (4, 3, 3, 2)),),
        regions=(
            Region("step", 100 * seconds, seconds * SECOND * 9 // 10),
            Region("solve", 100 * seconds, seconds * SECOND * 7 // 10, ("step",), functions=inside),
        ),
    )


def solver(ranks=4, seconds=10):
    """A job with some of everything, in which rank 2 is late."""
    processes = (_rank(rank, ranks, seconds) for rank in range(ranks))
    return with_findings(profile(*processes, seconds=seconds, max_overhead=0.02, lost={"table_full": 0}))


if __name__ == "__main__":
    from ebpf_trace.views import live

    began = time.monotonic()
    live.run(lambda: solver(int(sys.argv[1]), 10 + int(time.monotonic() - began)), threading.Event())
    print("the view has ended", file=sys.stderr)
