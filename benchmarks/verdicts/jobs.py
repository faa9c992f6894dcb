"""Turns a seed into a job. Nothing here depends on the machine, or on how ebpf-trace judges."""

import math
from dataclasses import dataclass, replace
from random import Random

MPIS = ("openmpi", "mpich")
OPENMPS = ("libgomp", "libomp")
INNER_CAUSES = ("compute", "kernel", "io", "sleep")
OUTER_CAUSES = ("preempted", "throttled")

TRAPS = ("plain", "noise", "master", "coupled", "spare", "listener", "before-init", "after-finalize", "openmp", "tasks")
_SHARES = {
    **{f"healthy/{trap}": 2 for trap in TRAPS},
    "healthy/before-init": 1,
    "healthy/after-finalize": 1,
    "healthy/plain": 3,
    "healthy/tasks": 1,
    "straggler/always": 6,
    "straggler/onset": 4,
    "straggler/periodic": 3,
    "straggler/finalize": 2,
    "imbalance/turns": 4,
    "openmp/threads": 2,
    "hang/receives": 1,
    "hang/crossed": 1,
    "hang/requests": 1,
    "hang/wildcards": 1,
    "hang/polled": 1,
    "hang/hot": 1,
    "hang/mismatch": 1,
    "hang/skipped": 1,
    "hang/asleep": 1,
    "hang/flag": 1,
    "hang/locked": 1,
}
KINDS = tuple(_SHARES)
DECK = tuple(Random(0).sample(KINDS, sum(_SHARES.values()), counts=_SHARES.values()))
"""Seeds go through these kinds in turn, so that any run of seeds has the same mix."""

_MPI_CALLS = {
    "collectives": ("allreduce", "barrier", "alltoall", "reduce-bcast"),
    "halo": ("waitall", "wait", "waitany", "sendrecv"),
    "pipeline": ("ssend",),
    "grid": ("allreduce",),
    "farm": ("wildcard",),
    "rounds": ("wildcard", "in-order"),
    "coupled": ("world", "leaders"),
    "polling": ("ibarrier", "iallreduce", "testall"),
}
_SHMEM_CALLS = {"collectives": ("barrier", "reduce"), "halo": ("wait",), "pipeline": ("wait",), "polling": ("test",)}
_OPENMP_CALLS = dict.fromkeys(("regions", "barriers", "dynamic", "tasks"), ("",))
_TORCH_CALLS = dict.fromkeys(("ddp", "fsdp"), ("no-workers", "loader", "slow-loader"))
_CALLS = {"shmem": _SHMEM_CALLS, "torch": _TORCH_CALLS}
_CALLS |= dict.fromkeys(MPIS, _MPI_CALLS) | dict.fromkeys(OPENMPS, _OPENMP_CALLS)
_TORCH_KINDS = ("plain", "noise", "always", "onset", "periodic", "turns", "receives", "mismatch", "asleep")
_TORCH_SHARE = 0.16
"""Of the jobs of those kinds. It is small because each rank takes seconds to import PyTorch."""
_TORCH_STEPS = 3
"""A step of PyTorch is so many times as long, as the framework's own work must be a small part of it."""
_WEIGHTS = {"collectives": 2, "halo": 2, "coupled": 2, "grid": 8}
"""Most draws of a grid are thrown away, as its columns must divide the ranks."""
_SIZES = (2, 2, 3, 3, 4, 4, 4, 5, 6, 6, 8, 8, 9, 12, 16)
_LONG_WAIT_S = 4.5
"""How long a harmless wait is watched, which is about as long as a hang is."""


@dataclass(frozen=True, slots=True)
class Job:
    seed: int
    kind: str
    library: str
    pattern: str
    calls: str
    ranks: int
    """For OpenMP, threads."""
    mode: str = "started"
    """Or `attached` until the job ends, `visited` for a while as it goes on, or `afterwards`, once it hangs."""
    trap: str = "none"
    fault: str = "none"
    cause: str = "none"
    late: tuple[int, ...] = ()
    """The ranks in which the fault is planted."""
    steps: int = 0
    step_us: int = 0
    cpu_us: int = 0
    """The part of an ordinary step that is CPU time. The rest is sleep."""
    extra_us: int = 0
    """What the fault adds to a step."""
    onset: int = 0
    every: int = 0
    """From step `onset` on, the fault is in one step of so many. 0 if it is in none."""
    stretch: int = 0
    """The planted ranks take turns of so many steps. 0 if they are late together."""
    noise: int = 0
    """A step's sleep varies by up to this percentage."""
    bytes: int = 8
    nap_us: int = 0
    """Between polls."""
    columns: int = 0
    heavy: int = 0
    """How many ranks the busier of two coupled models has."""
    light: int = 100
    """The other model's load, as a percentage."""
    coupling: int = 1
    """The models meet once in so many steps."""

    @property
    def family(self) -> str:
        return self.kind.partition("/")[0]

    @property
    def team(self) -> range:
        """The ranks that take steps."""
        return range(self.ranks - (self.trap == "spare"))

    @property
    def workers(self) -> range:
        """The ranks that have the full load."""
        return self.team[self.pattern in ("farm", "rounds") : self.heavy or None]

    @property
    def spins(self) -> bool:
        """Whether a waiting rank keeps a core busy."""
        if self.pattern == "polling":
            return not self.nap_us
        return self.library not in (*OPENMPS, "torch") and not self.yield_us

    @property
    def yield_us(self) -> int:
        """The library naps this long in its waits, if there are more ranks than two cores can hold."""
        if self.library in (*OPENMPS, "torch") or self.pattern == "polling":
            return 0
        if self.trap == "listener":  # MPICH's listener would nap with the lock that the main thread needs.
            return 0 if self.library == "mpich" else 50 * self.ranks
        return 50 * self.ranks if self.ranks > 2 else 0

    @property
    def pinned(self) -> bool:
        """Whether the planted rank gets a CPU to itself, so that its neighbours delay no other rank."""
        return self.cause in OUTER_CAUSES

    def __str__(self) -> str:
        noun = "thread" if self.library in OPENMPS else "rank"
        pattern = f"{self.pattern} ({self.calls}{', napping' * bool(self.nap_us)})" if self.calls else self.pattern
        parts = [self.kind, self.library, pattern, f"{self.ranks} {noun}s", self.mode]
        parts += [f"with {self.trap}"] * (self.trap != "none" and self.family != "healthy")
        parts += [self.fault] * (self.family == "openmp") + [self.cause] * (self.cause != "none")
        parts += [f"planted in {' '.join(map(str, self.late))}"] * bool(self.late)
        return ", ".join(parts)


def kind_of(seed: int) -> str:
    return DECK[seed % len(DECK)]


def job_of(seed: int) -> Job:
    """Draws jobs of the seed's kind until one fits."""
    random, kind = Random(seed), kind_of(seed)
    family, _, variety = kind.partition("/")
    plant = {"healthy": _healthy, "hang": _hang, "openmp": _slow_threads}.get(family, _slow_ranks)
    # Drawn first, or causes that fit fewer jobs would be rare.
    cause = random.choice(INNER_CAUSES + OUTER_CAUSES * (variety in ("always", "onset")))
    is_torch = variety in _TORCH_KINDS and Random(f"library {seed}").random() < _TORCH_SHARE
    while True:
        job = _shape(random, seed, kind, is_torch)
        if _fits(job) and (job := plant(random, job, variety, cause)) and _fits(job):
            return job


def _shape(random: Random, seed: int, kind: str, is_torch: bool) -> Job:
    library = "torch" if is_torch else random.choice(("openmpi",) * 3 + ("mpich",) * 4 + ("shmem", *OPENMPS))
    [pattern] = random.choices(list(_CALLS[library]), [_WEIGHTS.get(pattern, 1) for pattern in _CALLS[library]])
    ranks = random.choice(_SIZES)
    step_us = random.randrange(10_000, 25_000) + 500 * ranks
    job = Job(
        seed,
        kind,
        library,
        pattern,
        random.choice(_CALLS[library][pattern]),
        ranks,
        mode=random.choice(("started", "started", "attached", "visited")),
        steps=round(random.uniform(1.8e6, 2.6e6) / step_us),
        step_us=step_us,
        cpu_us=step_us // (10 * ranks),
        noise=random.choice((0, 0, 2)),
        bytes=random.choice((8, 8, 1024, 32768)),
    )
    if is_torch:
        return replace(job, step_us=_TORCH_STEPS * step_us, steps=2 * job.steps // _TORCH_STEPS)
    if pattern == "polling":
        return replace(job, nap_us=random.choice((0, 500, 1000)))
    if pattern == "grid":
        return replace(job, columns=random.choice((2, 3, 4)))
    if pattern == "coupled":
        heavy = random.randint(2, max(2, ranks - 2))
        return replace(job, heavy=heavy, light=random.randint(30, 80), coupling=random.choice((1, 2, 5)))
    return job


def _fits(job: Job) -> bool:
    """Whether the job makes sense, and two cores can run it without adding a fault of their own."""
    team = len(job.team)
    most = 16 if job.library in MPIS and job.pattern != "pipeline" else 8
    if job.spins:
        most = 2
    elif job.library == "torch":
        most = 3
    elif job.library == "mpich" or job.cause in OUTER_CAUSES:
        most = 6
    return (
        job.ranks <= most
        and len(job.workers) >= 2
        # The batches that a loader has ready hide a delay that is not in every step.
        and (job.calls != "slow-loader" or job.kind in ("straggler/always", "straggler/onset"))
        and (not job.columns or (team % job.columns == 0 and team > job.columns))
        and (not job.heavy or team - job.heavy >= 2)
        # Where ranks poll, the library does not nap, so a spare rank or a listener would spin.
        and (job.trap not in ("spare", "listener") or job.pattern != "polling")
        and (job.trap != "listener" or job.family == "healthy" or not job.spins)
        and (job.trap not in ("spare", "listener") or job.library in MPIS)
        and (job.trap not in ("before-init", "after-finalize") or job.mode == "started")
    )


def _healthy(random: Random, job: Job, trap: str, _: str) -> Job | None:
    if (job.library in OPENMPS) != (trap in ("openmp", "tasks")):
        return None
    special = {"farm": "master", "rounds": "master", "coupled": "coupled", "tasks": "tasks"}
    if special.get(job.pattern) != (trap if trap in special.values() else None):
        return None
    if trap in ("spare", "listener", "tasks") and job.mode == "visited":
        job = replace(job, steps=round(_LONG_WAIT_S * 1e6 / job.step_us))
    return replace(job, trap=trap, noise=5 if trap == "noise" else job.noise)


def _costing(job: Job, cost: float) -> tuple[int, int]:
    """The steps, and the microseconds of fault in all, for a run of the same length in which the fault has `cost`."""
    return round(job.steps * (1 - cost)), round(job.steps * job.step_us * cost)


def _cost(random: Random) -> float:
    return math.exp(random.uniform(math.log(0.08), math.log(0.7)))


def _turns(random: Random, job: Job) -> Job:
    """Most or all of the workers take turns: one long turn each, or many short ones."""
    count = random.choice((len(job.workers), len(job.workers) // 2 + 1))
    longest = max(1, job.steps // count)
    stretch = random.choice((longest, min(longest, random.randint(1, 3))))
    return replace(job, late=tuple(sorted(random.sample(job.workers, count))), stretch=stretch)


def _slow_ranks(random: Random, job: Job, timing: str, cause: str) -> Job | None:
    # In a farm a slow worker only takes fewer tasks, and nobody waits for it.
    if job.library in OPENMPS or (job.pattern == "farm" and timing != "finalize"):
        return None
    cause = "sleep" if job.calls == "slow-loader" else cause
    if cause in OUTER_CAUSES:  # These delay only CPU time, and only in stretches of several time slices.
        step_us = 12_000 * (job.ranks + 1)
        job = replace(job, steps=job.steps * job.step_us // step_us, step_us=step_us, cpu_us=12_000)
    steps, total_us = _costing(job, _cost(random))
    count = 2 if len(job.workers) >= 6 and cause in ("sleep", "io") and random.random() < 0.4 else 1
    job = replace(
        job,
        fault=timing,
        cause=cause,
        steps=steps,
        late=tuple(sorted(random.sample(job.workers, count))),
        trap=random.choice(("none",) * 10 + ("spare", "listener")),
    )
    if not set(job.late) <= set(job.workers):
        return None
    if timing == "finalize":
        return None if job.mode == "visited" else replace(job, extra_us=total_us)
    if timing == "turns":
        job = _turns(random, job)
    onset = round(steps * random.uniform(0.3, 0.7)) if timing == "onset" else 0
    every = random.randint(3, max(3, min(10, steps // 5))) if timing == "periodic" else 1
    return replace(job, onset=onset, every=every, extra_us=total_us * every // (steps - onset))


def _slow_threads(random: Random, job: Job, *_: str) -> Job | None:
    fault = random.choice(("uneven", "turns", "locks", "serial"))
    if job.pattern not in ("regions", "barriers") or (fault == "serial" and job.pattern != "regions"):
        return None
    # Every program has a serial part. It is a fault when it is most of the run.
    steps, total_us = _costing(job, random.uniform(0.55, 0.8) if fault == "serial" else _cost(random))
    job = replace(job, fault=fault, cause=random.choice(("sleep", "compute")), steps=steps, extra_us=total_us // steps)
    if fault == "locks":
        return replace(job, cause="sleep", steps=steps * (job.ranks - 1) // job.ranks)
    if fault == "turns":
        return replace(_turns(random, job), every=1)
    return replace(job, late=(random.choice(job.workers),), every=1) if fault == "uneven" else job


def _hang(random: Random, job: Job, fault: str, _: str) -> Job | None:
    libraries = {"asleep": tuple(_CALLS), "flag": ("shmem",), "locked": OPENMPS}.get(fault, (*MPIS, "torch"))
    if job.library not in libraries or (fault == "crossed" and job.pattern != "grid"):
        return None
    if fault in ("receives", "hot", "polled", "wildcards", "locked"):
        count = 2 if fault == "hot" else random.choice((2, min(3, job.ranks), job.ranks))
    else:
        count = 0 if fault == "crossed" else 1
    return replace(
        job,
        fault=fault,
        late=tuple(sorted(random.sample(range(job.ranks), count))),
        steps=20,
        mode=random.choice(("started", "visited") + ("afterwards",) * (fault != "hot")),
        nap_us=random.choice((0, 1000)) if fault == "polled" and job.pattern != "polling" else job.nap_us,
    )
