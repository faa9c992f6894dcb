"""The profile: what was seen of a job, as one immutable value. An unknown value is None, never 0.

Each field is one column. Its annotation says how it adds up (a rule of sums.py) and how a file stores it (columns.py).
A class whose rows are never added together has no rules.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated

from ebpf_trace.profile import sums
from ebpf_trace.profile.columns import (
    Count,
    EpochSeconds,
    FromKey,
    IfAbsent,
    LatencyBuckets,
    NotInCsv,
    Real,
    SizeBuckets,
)
from ebpf_trace.profile.communicators import Communicator
from ebpf_trace.profile.gpus import Gpu
from ebpf_trace.profile.histogram import LATENCY
from ebpf_trace.profile.history import History
from ebpf_trace.profile.names import binding_in, short_name
from ebpf_trace.profile.stacks import Stacks


@dataclass(frozen=True, slots=True)
class FunctionRow:
    """One function's finished calls in one process. All but `estimated_*`, `least_*` and `most_ns` was counted."""

    lib: Annotated[str, sums.KEY]
    name: Annotated[str, sums.KEY]
    category: Annotated[str, sums.FIRST] = "other"
    calls: Annotated[Count, sums.SUM] = 0
    exact: Annotated[bool, sums.ALL] = True
    """False when calls were sampled or may have been missed."""
    errors: Annotated[Count | None, sums.SUM_OF_KNOWN] = None
    """None for a function that has no way to report one."""
    error_codes: Annotated[Mapping[str, Count], sums.SUM_BY_KEY] = field(default_factory=dict)
    total_ns: Annotated[Count | None, sums.SUM_OF_KNOWN] = None
    self_ns: Annotated[Count | None, sums.SUM_OF_KNOWN] = None
    min_ns: Annotated[Count | None, sums.MIN] = None
    max_ns: Annotated[Count | None, sums.MAX] = None
    latency: Annotated[LatencyBuckets, sums.LATENCIES] = ()
    untimed_calls: Annotated[Count, sums.calls_without("total_ns"), NotInCsv()] = 0
    """Calls whose return was not seen. They are in `calls`, and in no time or histogram."""
    spin_ns: Annotated[Count, sums.SUM] = 0
    """Time between back-to-back polls, which is waiting although no call is running."""
    sized_bytes: Annotated[Count | None, sums.SUM_OF_KNOWN, FromKey("bytes", source="sized_bytes"), NotInCsv()] = None
    """The payload of the calls whose size was known. None for a function that carries none."""
    unsized_calls: Annotated[Count, sums.calls_without("sized_bytes"), NotInCsv()] = 0
    sizes: Annotated[SizeBuckets, sums.HISTOGRAM] = ()
    bytes_by_direction: Annotated[Mapping[str, Count], sums.SUM_BY_KEY] = field(default_factory=dict)
    """For GPU copies, by direction: HtoD, DtoH, DtoD, HtoH or unified."""
    values: Annotated[SizeBuckets, sums.HISTOGRAM] = ()
    """The value that a user's probe file asks to log, in the size scheme."""
    observed_ns: Annotated[Count, sums.SUM] = 0
    """How long the function was probed."""
    sampled: Annotated[bool, sums.ANY] = False
    """The budget took this function's probes off for part of the run."""
    estimated_calls: Annotated[Count | None, sums.ESTIMATED_CALLS] = None
    """For a sampled row, the calls over the whole run, or None if the samples cannot give them to within 20%.

    `estimated_ns` is the same for total_ns + spin_ns.
    """
    estimated_ns: Annotated[Count | None, sums.ESTIMATED_TIME] = None
    stated_p50_ns: Annotated[Count | None, sums.DROPPED, FromKey("p50_ns", source="latency"), NotInCsv()] = None
    """This field and the next hold the percentiles of a file that has no histogram."""
    stated_p99_ns: Annotated[Count | None, sums.DROPPED, FromKey("p99_ns", source="latency"), NotInCsv()] = None
    windows: Annotated[Count | None, sums.MAX, NotInCsv()] = None
    """For a sampled row, how many sampling windows the estimates rest on."""
    group: Annotated[str | None, sums.FIRST] = None
    """The name under which a user's probe file sums this function with others."""
    least_calls: Annotated[Count | None, sums.LEAST_CALLS, NotInCsv()] = None
    """For a sampled row, this field and the next two are the bounds that the samples put on the whole run."""
    least_ns: Annotated[Count | None, sums.LEAST_TIME, NotInCsv()] = None
    most_ns: Annotated[Count | None, sums.MOST_TIME, NotInCsv()] = None
    fastest: Annotated[SizeBuckets, sums.LEAST_BY_BUCKET] = ()
    """For each bucket of `sizes`, the nanoseconds of its fastest call."""
    probe_ns: Annotated[Count | None, sums.MAX, NotInCsv()] = None
    """What the probes add to one call, by calibration. Up to this much of a call's time is the tracer's own."""
    step_ns: Annotated[Count | None, sums.MAX, NotInCsv()] = None
    """What was taken out of each call's time for a single step at its entry. Shorter times are rough."""

    @property
    def bytes(self) -> int | None:
        return None if self.unsized_calls else self.sized_bytes

    @property
    def p50_ns(self) -> int | None:
        return LATENCY.percentile(self.latency, 50, self.min_ns, self.max_ns) if self.latency else self.stated_p50_ns

    @property
    def p99_ns(self) -> int | None:
        return LATENCY.percentile(self.latency, 99, self.min_ns, self.max_ns) if self.latency else self.stated_p99_ns


@dataclass(frozen=True, slots=True)
class Location:
    """A place in the program, as precisely as its files tell."""

    module: str | None = None
    """The mapped file's path."""
    offset: int | None = None
    """From the start of `function` where that is known, else from the start of the module."""
    function: str | None = None
    file: str | None = None
    line: Count | None = None
    sampled: bool = False
    """It is where such calls were seen to come from, and is not known of each call."""

    @property
    def binding(self) -> str | None:
        """The package, if this is in the machine code between Python and a library. That tells the user nothing."""
        return binding_in(self.module or "")

    def __str__(self) -> str:
        if self.file and self.line:
            return f"{'~' * self.sampled}{self.file.rpartition('/')[2]}:{self.line}"
        base = short_name(self.function) if self.function else (self.module or "?").rpartition("/")[2]
        return base if self.offset is None else f"{base}+{self.offset:#x}"


SOME_COLLECTIVE = "a collective"
"""The name of a request for a nonblocking collective, if it is not known which."""


@dataclass(frozen=True, slots=True)
class Request:
    """A nonblocking operation that a call waits or polls for, and that is not known to be complete."""

    name: str
    """The call that started it, such as MPI_Irecv or MPI_Ibarrier."""
    peer: Count | None = None
    tag: int | None = None
    wildcard: bool = False
    communicator: Communicator | None = None
    pending: bool | None = None
    """True if the library still holds it as incomplete. None if that cannot be read, so it may be complete."""


@dataclass(frozen=True, slots=True)
class InFlight:
    """A call that has not returned. If the process has ended, the call never returned."""

    lib: Annotated[str, IfAbsent("")]
    name: str
    age_ns: Count | None
    category: str = "other"
    thread: Count | None = None
    depth: Count = 0
    """How many traced calls of the same thread enclose this one."""
    peer: Count | None = None
    """A world rank. None for a wildcard, or where it cannot be mapped."""
    tag: int | None = None
    site: Location | None = None
    polling: bool = False
    """The entry stands for an unbroken run of polls, not for one call."""
    sampled: bool = False
    runs_user_code: bool = False
    """The call is a parallel region or a task, so a long one means work and not waiting."""
    communicator: Communicator | None = None
    wildcard: bool = False
    """It receives from any member of its communicator."""
    root: Count | None = None
    """The world rank of a collective's root."""
    requests: tuple[Request, ...] = ()
    unknown_requests: Count = 0
    """How many more requests it may be waiting for, of which nothing is known."""
    looked: bool = False
    """It was found on the thread's stack and not by a probe, so its age is a lower bound."""


REGIONS_LIB = "regions"
"""The `lib` of a Call that is a pass through a region."""


@dataclass(frozen=True, slots=True)
class Call:
    """One finished call, for the timeline. Profiles do not store single calls."""

    pid: int
    thread: int
    lib: str
    name: str
    start_ns: int
    duration_ns: int
    site: Location | None = None
    arguments: Mapping[str, int | str] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class CallSite:
    """The calls of one function from one place in the program."""

    lib: Annotated[str, sums.KEY]
    name: Annotated[str, sums.KEY]
    site: Annotated[Location, sums.KEY]
    calls: Annotated[Count, sums.SUM]
    total_ns: Annotated[Count, sums.SUM]
    bytes: Annotated[Count | None, sums.SUM_IF_ALL_KNOWN] = None


@dataclass(frozen=True, slots=True)
class PythonCaller:
    """A line of the user's Python that looks found a traced function to be called from."""

    lib: Annotated[str, sums.KEY]
    name: Annotated[str, sums.KEY]
    site: Annotated[Location, sums.KEY]
    looks: Annotated[Count, sums.SUM]
    time_ns: Annotated[Count, sums.SUM]
    """An estimate of the time in those calls."""


@dataclass(frozen=True, slots=True)
class Peer:
    """Traffic that this process started: sends, puts, accumulates and atomics, or (`inbound`) gets."""

    lib: Annotated[str, sums.KEY]
    rank: Annotated[Count | None, sums.KEY]
    """The other side's world rank. None where it cannot be mapped."""
    calls: Annotated[Count, sums.SUM]
    bytes: Annotated[Count | None, sums.SUM_IF_ALL_KNOWN]
    inbound: Annotated[bool, sums.KEY] = False


@dataclass(frozen=True, slots=True)
class PeerWait:
    """Time in point-to-point calls, and in waits for their requests, by the rank on the other side."""

    lib: Annotated[str, sums.KEY]
    rank: Annotated[Count | None, sums.KEY]
    """A world rank. None for a wildcard, or where it cannot be mapped."""
    calls: Annotated[Count, sums.SUM]
    total_ns: Annotated[Count, sums.SUM]
    """A wait for several requests is divided among their peers."""
    wildcard: Annotated[bool, sums.KEY] = False
    sampled: Annotated[bool, sums.ANY] = False
    """Part of its numbers is estimated from samples."""


@dataclass(frozen=True, slots=True)
class CommunicatorTime:
    """The finished calls on one communicator, with the waits and polls for their requests."""

    communicator: Annotated[Communicator, sums.KEY]
    calls: Annotated[Count, sums.SUM]
    total_ns: Annotated[Count, sums.SUM]
    collectives: Annotated[Count, sums.SUM] = 0
    """This field and the next are the part of `calls` and `total_ns` that is collective."""
    collective_ns: Annotated[Count, sums.SUM] = 0
    begun: Annotated[Count | None, sums.DROPPED] = None
    """The collectives that the process has begun on it, and on any earlier one of the same identity.

    None unless every one was seen.
    """
    sampled: Annotated[bool, sums.ANY] = False
    lib: Annotated[str | None, sums.KEY] = None
    """This field and the next two are for a communicator of GPU collectives, and None for one of MPI."""
    rank: Annotated[Count | None, sums.KEY] = None
    """The process's rank in the communicator."""
    launched: Annotated[Count | None, sums.DROPPED] = None
    """The library's own count of the collectives on it, which is from its start even after a late attach."""


@dataclass(frozen=True, slots=True)
class Stints:
    """Spans of work between two calls of MPI or SHMEM: those of their usual length, or the long ones."""

    long: Annotated[bool, sums.KEY]
    count: Annotated[Count, sums.SUM]
    total_ns: Annotated[Count, sums.SUM]
    excess_ns: Annotated[Count, sums.SUM] = 0
    """How much longer they took than is usual between the same two calls."""
    sampled_ns: Annotated[Mapping[str, Count], sums.SUM_BY_KEY] = field(default_factory=dict)
    """By state."""


@dataclass(frozen=True, slots=True)
class Kernel:
    """Launches of one GPU kernel. The time is the enqueue's, not the GPU's."""

    name: Annotated[str, sums.KEY]
    calls: Annotated[Count, sums.SUM]
    total_ns: Annotated[Count, sums.SUM]
    lib: Annotated[str, sums.KEY] = "cuda"
    """Format 1 defines this default, for a file that names no library."""


@dataclass(frozen=True, slots=True)
class ParallelRegion:
    """An OpenMP region's body, timed on each thread that ran it."""

    site: Annotated[Location, sums.KEY]
    calls: Annotated[Count, sums.SUM]
    total_ns: Annotated[Count, sums.SUM]
    """Wall time, on the threads that opened the region."""
    thread_ns: Annotated[tuple[Count, ...], sums.SUM_BY_POSITION] = ()
    """For each thread, its time in the body less its time in traced calls that wait there."""
    exact: Annotated[bool, sums.ALL] = True
    timed_calls: Annotated[Count, sums.SUM] = 0
    """The runs that are in `thread_ns` for every thread."""


@dataclass(frozen=True, slots=True)
class RegionCall:
    lib: Annotated[str, sums.KEY]
    name: Annotated[str, sums.KEY]
    calls: Annotated[Count, sums.SUM]
    total_ns: Annotated[Count, sums.SUM]
    exact: Annotated[bool, sums.ALL] = True
    """False when the function's calls were sampled or may have been missed."""


@dataclass(frozen=True, slots=True)
class Region:
    """A stretch of the program that its own markers name."""

    name: Annotated[str, sums.KEY]
    calls: Annotated[Count, sums.SUM]
    total_ns: Annotated[Count, sums.SUM]
    """Includes the passes that are under way, which `calls` does not count."""
    parents: Annotated[tuple[str, ...], sums.KEY] = ()
    """The regions around it, outermost first."""
    phase: Annotated[bool, sums.FIRST] = False
    exact: Annotated[bool, sums.ALL] = True
    functions: Annotated[tuple[RegionCall, ...], sums.TABLE] = ()
    """The calls made while this was the innermost region."""


@dataclass(frozen=True, slots=True)
class ThreadTime:
    """How a thread's time was split, by sampling. The seven times are named after `stacks.STATES`."""

    role: Annotated[str, sums.KEY]
    """`lead` is the thread that stands for the process. A `worker` makes traced calls too, and an `other` does not."""
    thread: Annotated[Count | None, sums.COMMON] = None
    """None for a row that sums several threads."""
    samples: Annotated[Count, sums.SUM] = 0
    waiting_ns: Annotated[Count, sums.SUM] = 0
    """Inside MPI, SHMEM, an OpenMP runtime or a GPU library. The other six times are outside them."""
    user_ns: Annotated[Count, sums.SUM] = 0
    kernel_ns: Annotated[Count, sums.SUM] = 0
    preempted_ns: Annotated[Count, sums.SUM] = 0
    throttled_ns: Annotated[Count, sums.SUM] = 0
    io_ns: Annotated[Count, sums.SUM] = 0
    sleep_ns: Annotated[Count, sums.SUM] = 0
    page_faults: Annotated[Count, sums.SUM] = 0
    """Counted, and not sampled. It includes the faults inside waits."""


@dataclass(frozen=True, slots=True)
class ThreadStack:
    """Where a look found one thread."""

    role: str
    """`main`, another `thread` of the process, or a thread of a `child` process that works for it."""
    frames: tuple[Location, ...] = ()
    """Those of the program's own code, outermost first."""
    inside: tuple[str, ...] = ()
    """The first and the last function that the innermost frame is in, of a library or a framework."""
    waits_for: str | None = None


@dataclass(frozen=True, slots=True)
class Neighbour:
    """A process that had a CPU while one of this process's threads was ready to run on it."""

    pid: Annotated[Count | None, sums.KEY]
    """This field and the next are None for a process that the job's owner may not see."""
    comm: Annotated[str | None, sums.KEY]
    cpu: Annotated[Count, sums.KEY]
    time_ns: Annotated[Count, sums.SUM]
    same_job: Annotated[bool, sums.KEY] = False


@dataclass(frozen=True, slots=True)
class JudgedWaiting:
    """A rank's time in MPI and SHMEM, as it was judged among all the ranks of its job."""

    window_ns: Count
    waiting_ns: Count
    transfer_ns: Count | None = None
    last_arrivals: Real | None = None


@dataclass(frozen=True, slots=True)
class Library:
    lib: str
    path: str
    version: str | None = None


@dataclass(frozen=True, slots=True)
class Process:
    """One traced process, from one exec to the next."""

    pid: Annotated[Count | None, sums.DROPPED]
    """None for the entry that sums `folded` processes that have ended."""
    comm: Annotated[str, sums.COMMON, IfAbsent("?")]
    rank: Annotated[Count | None, sums.DROPPED] = None
    world_size: Annotated[Count | None, sums.DROPPED] = None
    host: Annotated[str | None, sums.COMMON] = None
    job: Annotated[str | None, sums.COMMON] = None
    """The Slurm job ID."""
    uid: Annotated[Count | None, sums.COMMON] = None
    labels: Annotated[Mapping[str, str], sums.COMMON] = field(default_factory=dict)
    """The job and owner as metric labels: slurm_job or launch with user, or pod with namespace."""
    start_time: Annotated[EpochSeconds | None, sums.DROPPED] = None
    """Seconds since the epoch."""
    affinity: Annotated[tuple[Count, ...], sums.DROPPED] = ()
    """The CPUs that any of its threads may run on."""
    threads: Annotated[Count | None, sums.DROPPED] = None
    observed_ns: Annotated[Count, sums.SUM] = 0
    """How long it was traced."""
    ended: Annotated[bool, sums.BY_CALLER] = False
    folded: Annotated[Count, sums.BY_CALLER] = 0
    state: Annotated[str | None, sums.DROPPED] = None
    """From `stuck`: hung, slow, dead, stopped, uninterruptible, outside or unreadable."""
    site: Annotated[Location | None, sums.DROPPED] = None
    """From a look: the line of its own code that the process is at, if it is in no call."""
    timing: Annotated[str, sums.COMMON] = "return"
    """How calls are timed: by `return` probes, or at the functions' `exits`."""
    overhead: Annotated[Real | None, sums.DROPPED] = None
    """The estimated slowdown of its most affected thread, as a fraction."""
    tracer_overhead: Annotated[Real | None, sums.DROPPED] = None
    """The part of `overhead` that is the tracer's own CPU time, while the jobs left it no core."""
    libraries: Annotated[tuple[Library, ...], sums.UNION] = ()
    functions: Annotated[tuple[FunctionRow, ...], sums.TABLE] = ()
    in_flight: Annotated[tuple[InFlight, ...], sums.DROPPED] = ()
    call_sites: Annotated[tuple[CallSite, ...], sums.TABLE] = ()
    peers: Annotated[tuple[Peer, ...], sums.TABLE] = ()
    kernels: Annotated[tuple[Kernel, ...], sums.TABLE] = ()
    parallel_regions: Annotated[tuple[ParallelRegion, ...], sums.TABLE] = ()
    regions: Annotated[tuple[Region, ...], sums.TABLE] = ()
    launch: Annotated[str | None, sums.DROPPED] = None
    """The launcher's name for this mpirun or srun, such as a PMIx namespace or a Slurm step. All its ranks share it."""
    stated_waiting_ns: Annotated[Count | None, sums.SUM_IF_ALL_KNOWN] = None
    """The rank's total time in MPI and SHMEM. It replaces `functions` for a rank that is read from Prometheus."""
    stated_waiting_sampled: Annotated[bool, sums.ANY] = False
    stated_waiting_is_bound: Annotated[bool, sums.ANY] = False
    paused_ns: Annotated[Count, sums.SUM] = 0
    """How long the program paused recording. That time is not in `observed_ns`."""
    unpaired_markers: Annotated[Count, sums.SUM] = 0
    """Regions that were begun and never ended, and ends with no beginning."""
    unread_markers: Annotated[Mapping[str, Count], sums.SUM_BY_KEY] = field(default_factory=dict)
    """By function, the markers that were called and could not be read."""
    launcher_rank: Annotated[Count | None, sums.DROPPED] = None
    """This field and the next are what the launcher's variables say, only where the MPI library says otherwise."""
    launcher_world_size: Annotated[Count | None, sums.DROPPED] = None
    thread_times: Annotated[tuple[ThreadTime, ...], sums.TABLE] = ()
    neighbours: Annotated[tuple[Neighbour, ...], sums.LARGEST] = ()
    stacks: Annotated[Stacks | None, sums.STACKS] = None
    python_callers: Annotated[tuple[PythonCaller, ...], sums.TABLE] = ()
    communicators: Annotated[tuple[CommunicatorTime, ...], sums.TABLE] = ()
    peer_waits: Annotated[tuple[PeerWait, ...], sums.TABLE] = ()
    quiet_ns: Annotated[Count | None, sums.DROPPED] = None
    """For how long none of its threads has been seen to make progress. None if that is not known."""
    quiet_state: Annotated[str | None, sums.DROPPED] = None
    """What the tracer found a quiet process to be: stopped, uninterruptible, or outside any call and at `site`."""
    waits_for: Annotated[str | None, sums.DROPPED] = None
    """From a look: what a quiet process that is in no known call waits for. docs/stuck.md lists the words."""
    thread_stacks: Annotated[tuple[ThreadStack, ...], sums.DROPPED] = ()
    """From a look: where its main thread is, and then its other threads and child processes that run its own code."""
    lost_ranks: Annotated[Count, sums.DROPPED] = 0
    """From the tracer's look: how many of the ranks that its launcher started on its node no longer exist."""
    free_threads: Annotated[Count, sums.DROPPED] = 0
    """From a look: how many threads outside MPI and SHMEM may call them while another thread waits there."""
    active_ns: Annotated[Count | None, sums.SUM_IF_ALL_KNOWN] = None
    """The part of `observed_ns` from the return of Init to the return of Finalize."""
    communicating_ns: Annotated[Count | None, sums.SUM_IF_ALL_KNOWN] = None
    """How much of `active_ns` the threads that stand for the rank spent in MPI and SHMEM."""
    stints: Annotated[tuple[Stints, ...], sums.TABLE] = ()
    history: Annotated[History | None, sums.DROPPED] = None
    recent: Annotated[History | None, sums.DROPPED] = None
    """The last half minute in finer slices, once those of `history` are too long to show it."""
    judged: Annotated[JudgedWaiting | None, sums.DROPPED] = None
    """Set by `report --rank`, because these figures take ranks that the profile no longer holds."""
    gpus: Annotated[tuple[Gpu, ...], sums.TABLE] = ()
    recent_gpus: Annotated[tuple[Gpu, ...], sums.DROPPED] = ()
    """The same over the last seconds, for a process that still runs."""
    helper_of: Annotated[Count | None, sums.DROPPED] = None
    """For a process that a rank started, such as a data loader's worker, the PID of that rank."""


@dataclass(frozen=True, slots=True)
class Finding:
    """A sentence about the job, with the facts that it states."""

    kind: str
    text: str
    ranks: tuple[Count, ...] = ()
    sampled: bool = False
    evidence: Mapping[str, Real] = field(default_factory=dict)
    cause: str | None = None
    """Why a straggler is late: compute, kernel, io, sleep, preempted, throttled or gpu. None if that is not known."""


@dataclass(frozen=True, slots=True)
class Efficiency:
    """The POP metrics of one job, as fractions."""

    job: str | None
    """The job's name for people. None if the profile holds only one job."""
    ranks: Count
    """How many ranks the metrics rest on."""
    world_size: Count | None
    load_balance: Real
    communication_efficiency: Real
    parallel_efficiency: Real
    sampled: bool = False
    upper_bound: bool = False
    """Some waits are only lower bounds. The two efficiencies are then upper bounds, and load balance is unreliable."""
    serialisation_efficiency: Real | None = None
    """This field and the next are estimates, and their product is the communication efficiency."""
    transfer_efficiency: Real | None = None
    balance_within_nodes: Real | None = None
    """This field and the next are given for a job on several nodes, and their product is the load balance."""
    balance_between_nodes: Real | None = None


@dataclass(frozen=True, slots=True)
class Profile:
    """What one run measured, or several that have been merged."""

    run_id: Annotated[str, sums.BY_CALLER, IfAbsent("")]
    host: Annotated[str | None, sums.COMMON]
    """None once profiles of several hosts are merged; each process keeps its own."""
    target: Annotated[str, sums.BY_CALLER, IfAbsent("")]
    """What was asked for, in words: "PID 4711", "job 12" or a command line."""
    start_time: Annotated[EpochSeconds, sums.EARLIEST, IfAbsent(0.0)]
    """Seconds since the epoch."""
    end_time: Annotated[EpochSeconds, sums.MAX, IfAbsent(0.0)]
    job: Annotated[str | None, sums.COMMON] = None
    world_size: Annotated[Count | None, sums.COMMON_IF_KNOWN] = None
    max_overhead: Annotated[Real | None, sums.MAX] = None
    """The slowdown budget as a fraction. None for `--exact`."""
    processes: Annotated[tuple[Process, ...], sums.BY_CALLER] = ()
    findings: Annotated[tuple[Finding, ...], sums.DROPPED] = ()
    lost: Annotated[Mapping[str, Count], sums.SUM_BY_KEY] = field(default_factory=dict)
    """What went unrecorded, by reason."""
    notes: Annotated[tuple[str, ...], sums.UNION] = ()
    efficiency: Annotated[tuple[Efficiency, ...], sums.DROPPED] = ()
    """One for each job with two ranks or more. Computed with the findings."""
    parts: Annotated[tuple[str, ...], sums.BY_CALLER] = ()
    """For a merged profile, the runs in it, so that a later merge cannot count one twice."""
    only_ranks: Annotated[str | None, sums.DROPPED] = None
    """The ranks that `report --rank` kept, such as "0, 2-5". The findings and efficiency are still the whole job's."""
    launched: Annotated[bool, sums.ALL] = False
    """ebpf-trace started the command, so its processes were traced from their start."""
