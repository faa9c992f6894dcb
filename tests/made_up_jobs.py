"""Made-up jobs, as profiles at any moment of their run. Run as a program, it shows one in the live view."""

import random
import sys
import threading
import time
from dataclasses import replace
from functools import cache

from ebpf_trace.analysis.findings import with_findings
from ebpf_trace.profile.communicators import Communicator, runs_of
from ebpf_trace.profile.histogram import LATENCY, SIZE
from ebpf_trace.profile.history import History
from ebpf_trace.profile.model import (
    CallSite,
    CommunicatorTime,
    FunctionRow,
    InFlight,
    Kernel,
    Library,
    Location,
    Neighbour,
    ParallelRegion,
    Peer,
    PeerWait,
    Process,
    Profile,
    Region,
    RegionCall,
    ThreadTime,
)
from ebpf_trace.profile.stacks import Frame, StackTime, pack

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


def own(function, line=0, file="solver.c", **fields):
    return Frame(function, "app", file if line else "", line, own=True, **fields)


def lead(**seconds):
    """A process's `thread_times`, from the seconds that its lead thread spent in each state."""
    times = {f"{state}_ns": round(time * SECOND) for state, time in seconds.items()}
    return (ThreadTime("lead", 1, round(50 * sum(seconds.values())), **times),)


def with_stacks(of, *rows, whole=True):
    """Gives a process of one thread these rows of frames, state and seconds, and the split that follows from them."""
    states = {state: sum(time for _, other, time in rows if other == state) for _, state, _ in rows}
    stacks = pack((StackTime(tuple(frames), state, round(time * SECOND)) for frames, state, time in rows), whole)
    return replace(of, thread_times=lead(**states), stacks=stacks)


def _sampled_rank(rank, seconds, late):
    step, reduce = (own("main", 20), own("step", 41)), Frame("PMPI_Allreduce", "libmpi.so.40")
    lists, waits = (0.7, 0.05) if late else (0.2, 0.55)
    rows = [
        ((*step, own("build_lists", 212, "neigh.c")), "user", lists * 0.75),
        ((*step, own("build_lists", 215, "neigh.c")), "user", lists * 0.25),
        ((*step, own("md::Pair::compute", 90, "pair.cpp"), Frame("memcpy", "libc.so.6")), "user", 0.15),
        ((*step, own("md::Pair::compute", 90, "pair.cpp")), "preempted", 0.05),
        ((own("main", 22), own("dump", 77, "out.c"), Frame("fsync", "libc.so.6")), "io", 0.049),
        *(((own("main", 23), own(name, 5)), "user", 0.0005) for name in ("tick", "tock")),
        ((*step, own("residual", 60), own("sum_all", 88), reduce), "waiting", waits * 0.75),
        ((own("main", 21), own("energy", 70), own("sum_all", 88), reduce), "waiting", waits * 0.25),
    ]
    calls = row("MPI_Allreduce", [round(waits * SECOND / 100)], round(100 * seconds), category="collective")
    site = Location("/bin/app", 16, "sum_all(double*, int)", "/src/solver.c", 88)
    traced = process(
        calls,
        pid=4711 + rank,
        seconds=seconds,
        rank=rank,
        call_sites=(CallSite("mpi", "MPI_Allreduce", site, calls.calls, calls.total_ns),),
        neighbours=(Neighbour(912, "backup", 14, round(0.04 * seconds * SECOND)),),
    )
    return with_stacks(traced, *((frames, state, part * seconds) for frames, state, part in rows), whole=rank in (0, 2))


def sampled(ranks=4, seconds=10, late=2):
    """A job with splits and stacks. Rank 2 spends 70% of its time in build_lists, and the others 20%."""
    processes = (replace(_sampled_rank(rank, seconds, rank == late), world_size=ranks) for rank in range(ranks))
    return with_findings(profile(*processes, seconds=seconds, max_overhead=0.02))


def history(shares, start_s=0, slice_ms=500):
    """A rank that spent these percentages of its slices in MPI. None stands for a slice in which it was not active."""
    active = tuple(0 if share is None else 100 for share in shares)
    return History(int((START + start_s) * 1000), slice_ms, active, tuple(share or 0 for share in shares))


def taking_turns(ranks=4, late=(0, 1, 2, 3)):
    """A job of 30 s in which these ranks are late in turn. It has a row and a column communicator, and a ring."""

    def one(rank):
        shares = [5 if late[step * len(late) // 60] == rank else 70 for step in range(60)]
        in_mpi_ns = sum(shares) * SECOND // 200
        pair = Communicator(3, runs_of({rank, rank ^ 1}), 2, "row")
        column = Communicator(4, runs_of(range(rank % 2, ranks, 2)), ranks // 2)
        return process(
            row("MPI_Allreduce", [in_mpi_ns * 3 // 400], 100, category="collective", min_ns=10**6),
            row("MPI_Recv", [in_mpi_ns // 400], 100, category="point-to-point", min_ns=10**6),
            pid=4711 + rank,
            seconds=30,
            rank=rank,
            world_size=ranks,
            active_ns=30 * SECOND,
            communicating_ns=in_mpi_ns,
            history=history(shares),
            communicators=(
                CommunicatorTime(pair, 100, in_mpi_ns * 3 // 4, 100, in_mpi_ns * 3 // 4),
                CommunicatorTime(column, 100, in_mpi_ns // 4),
            ),
            peer_waits=(PeerWait("mpi", (rank + 2) % ranks, 100, in_mpi_ns // 4),),
        )

    return profile(*map(one, range(ranks)), seconds=30)


def nasty_stacks(text):
    """A job with a late rank, in which this text is every name that sampling finds."""

    def renamed(rank):
        stacks = replace(rank.stacks, names=tuple(name if name == "sum_all" else text for name in rank.stacks.names))
        return replace(rank, stacks=stacks, neighbours=(Neighbour(1, text, 0, SECOND),))

    job = sampled()
    return replace(job, processes=tuple(map(renamed, job.processes)))


if __name__ == "__main__":
    from ebpf_trace.views import live

    began = time.monotonic()
    live.run(lambda: solver(int(sys.argv[1]), 10 + int(time.monotonic() - began)), threading.Event())
    print("the view has ended", file=sys.stderr)
