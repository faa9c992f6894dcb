"""What the sampler has gathered of one process. It is used only under the sampler's lock."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from ebpf_trace.binaries.dwarf import unwind
from ebpf_trace.kernel.constants import State
from ebpf_trace.kernel.sampling import RawLook
from ebpf_trace.linux.registers import PC
from ebpf_trace.process.address_space import AddressSpace, Code
from ebpf_trace.process.files import MappedFile
from ebpf_trace.process.python.interpreter import is_interpreter
from ebpf_trace.profile.model import Neighbour, PythonCaller
from ebpf_trace.profile.stacks import Frame, Stacks
from ebpf_trace.tracing.follow.inspection import Inspection
from ebpf_trace.tracing.jobs import budget_key
from ebpf_trace.tracing.sample import python_times
from ebpf_trace.tracing.sample.code import NOWHERE, Module, Modules, Place, interpret
from ebpf_trace.tracing.sample.python_times import Named, Pool, Unnamed
from ebpf_trace.tracing.sample.sights import BLOCKED, Sight
from ebpf_trace.tracing.traced_process import TracedProcess

Cell = tuple[int, Module]
"""A state, and the module that the thread was in."""

_ON_CPU = (State.USER, State.KERNEL)
_THREADS_APART = 8
_MOST_BLOCKING_PLACES = 256
_STAND_IN_NS = 1
"""The weight of a look that is to count only if there is no better one."""


@dataclass(eq=False, slots=True)
class SampledThread:
    tid: int | None = None
    watch: int | None = None
    """The index of its record in the kernel, while it has one."""
    makes_calls: bool = False
    is_service: bool | None = None
    """Whether a library runs it for itself. None until it has had the time to name itself."""
    checked_ns: Counter[Cell] = field(default_factory=Counter)
    """These add up to its window."""
    ticked_ns: Counter[Cell] = field(default_factory=Counter)
    """Its time on the CPU outside waits, again, but with places."""
    samples: int = 0
    first_faults: int = 0
    faults: int = 0
    unnamed_python: list[tuple[Unnamed, dict[Pool, float]]] = field(default_factory=list)
    python_ns: defaultdict[Pool, defaultdict[Named, float]] = field(
        default_factory=lambda: defaultdict(lambda: defaultdict(float))
    )
    """The weights of its Python looks."""
    call_looks: Counter[Named] = field(default_factory=Counter)
    """How many of them were in a traced call."""
    last_python: tuple[int, tuple[Frame, ...]] = (0, ())
    """When its latest Python look began, and the frames."""

    def add(self, other: "SampledThread") -> None:
        self.checked_ns.update(other.checked_ns)
        self.ticked_ns.update(other.ticked_ns)
        self.samples += other.samples
        self.faults += other.faults
        self.unnamed_python += other.unnamed_python
        self.call_looks.update(other.call_looks)
        for pool, looks in other.python_ns.items():
            for look, weight_ns in looks.items():
                self.python_ns[pool][look] += weight_ns


class Image:
    """A process's code at one time. It keeps the files open."""

    def __init__(self, inspection: Inspection, vdso: Code | None) -> None:
        self.inspection = inspection
        self.space: AddressSpace = inspection.space.with_code(vdso) if vdso else inspection.space
        self.modules: dict[MappedFile, Module] = {}

    @cached_property
    def to_unwind(self) -> tuple[unwind.Code, ...]:
        return self.space.to_unwind()

    @cached_property
    def interpreters(self) -> list[MappedFile]:
        return [file for file in self.inspection.facts if is_interpreter(file.name)]

    @cached_property
    def python_path(self) -> str | None:
        """That of its executable, if that is Python."""
        return next((file.path for file in self.interpreters if not file.name.startswith("lib")), None)


class PendingLook(NamedTuple):
    """A look that the unwinder lacks a rule for."""

    look: RawLook
    image: Image
    sight: Sight | None = None
    """The Python look that it is the first part of."""

    @property
    def start(self) -> unwind.Start:
        return unwind.Start(self.image.to_unwind, unwind.Frame(self.look.registers), self.look.stack, self.look.taken)


class Seen(NamedTuple):
    """What a look saw, but for its frames."""

    cell: Cell
    waiting: bool


class SampledProcess:
    def __init__(self, traced: TracedProcess, vdso: Code | None, modules: Modules, now_ns: int) -> None:
        self.traced = traced
        self.job = budget_key(traced.identity)
        self._vdso = vdso
        self._modules = modules
        self.image = Image(traced.inspection, vdso)
        self._earlier: list[AddressSpace] = []
        """What it has mapped since the kernel's sums were last taken, if that has changed."""
        self.began_ns = self.focused_ns = self.looked_ns = self.look_due_ns = now_ns
        self.in_focus = self.was_in_focus = False
        self.tick_cost_ns = 0.0
        self._was_in_python = False

        self.threads: dict[int, SampledThread] = {}
        """The live ones, by the address of the kernel's task."""
        self.ended_threads: list[SampledThread] = []
        self.unwatched = SampledThread()
        """Sums the ticks of threads that have no record in the kernel, mostly because they are new."""
        self.neighbours: Counter[Neighbour] = Counter()
        """The time is the count, and is 0 in the key."""
        self.recent = (0.0, 0.0)
        """Its lead thread's recent waiting and window."""
        self.judged = (0, 0)
        """The same two over the whole run, when `recent` was last brought up to date."""
        self.recent_off_cpu_ns = self.new_off_cpu_ns = 0.0
        """The time that only a look from outside can explain: as of `recent`, and since then."""

        # Addresses become names in batches, as that takes a child process. Until then their files stay open.
        self.pending: list[PendingLook] = []
        self.pending_bytes = 0
        self.unnamed_ns: Counter[tuple[int, Place]] = Counter()
        self.unnamed_looks_ns: Counter[tuple[Seen, tuple[Place, ...]]] = Counter()
        self.files: dict[Module, MappedFile] = {}
        self.unloaded_ns: int | None = None
        """When it first unmapped code after the last batch."""

        self.lines_ns: Counter[tuple[Cell, tuple[Frame, ...]]] = Counter()
        """Every sample in the program's own files, with the function there and those that were inlined in it."""
        self.looks_ns: Counter[tuple[Seen, tuple[Frame, ...]]] = Counter()
        self.seen_ns: Counter[Seen] = Counter()
        """All the looks, named or not."""
        self.communicating_ns: Counter[Cell] = Counter()
        """Of the looks inside a wait, those in MPI or SHMEM."""
        self.library_looks = 0
        self._blocks_at: dict[Place, int] = {}
        """The system calls in libraries that checks have found it blocked in, each with the state."""
        self.stacks: Stacks | None = None
        self.python_callers: tuple[PythonCaller, ...] = ()
        """These two are as of the last batch."""

    def follow(self, traced: TracedProcess, now_ns: int) -> None:
        if traced.identity is not self.traced.identity and traced.identity.rank is not None:
            self.job = budget_key(traced.identity)
        before, self.traced = self.image, traced
        if traced.inspection.space is not before.inspection.space:
            self.image = Image(traced.inspection, self._vdso)
            if not before.inspection.facts.keys() <= traced.inspection.facts.keys():
                self._earlier.append(before.space)
                self.unloaded_ns = self.unloaded_ns or now_ns

    def collected(self) -> None:
        """The kernel's sums have been taken, so all later samples are of the code that it maps now."""
        self._earlier.clear()

    def place_of(self, address: int, image: Image) -> Place:
        code = image.space.at(address)
        earlier = filter(None, (space.at(address) for space in self._earlier))
        if not (code and code.file and all(map(code.agrees_with, earlier))):
            return Place(NOWHERE, 0)
        if not (module := image.modules.get(code.file)):
            module = self._modules.of(code.file, image.inspection, self.traced.user.uid, image.python_path)
            image.modules[code.file] = module
            self._was_in_python |= code.file in image.interpreters
        self.files[module] = code.file
        return Place(module, code.offset_of(address))

    @property
    def runs_python(self) -> bool:
        """A program that only links libpython, as LAMMPS does, counts once it has been seen in there."""
        return bool(self.image.python_path or (self._was_in_python and self.image.interpreters))

    @property
    def lead(self) -> SampledThread | None:
        """The main thread, unless only other threads make traced calls."""
        threads, pid = self.all_threads, self.traced.handle.pid
        return min(threads, key=lambda each: (not each.makes_calls, each.tid != pid, each.tid or 1 << 32), default=None)

    def matters_asleep(self, thread: SampledThread) -> bool:
        """A library's service threads sleep all the time, which says nothing about the program."""
        return (thread.makes_calls and not thread.is_service) or thread.tid == self.traced.handle.pid

    def add_sample(self, task: int, address: int, state: int, time_ns: int, count: int, is_blocked: bool) -> None:
        thread = self.threads.get(task, self.unwatched)
        is_placed = address and (state != State.SLEEP or self.matters_asleep(thread))
        place = self.place_of(address, self.image) if is_placed else Place(NOWHERE, 0)
        if state in _ON_CPU:
            thread.ticked_ns[state, place.module] += time_ns
        else:
            thread.checked_ns[state, place.module] += time_ns
            thread.samples += count
        if is_blocked and self.matters_asleep(thread):
            self.new_off_cpu_ns += time_ns
        if place.module.is_users:
            self.unnamed_ns[state, place] += time_ns
        elif state in BLOCKED and is_placed and len(self._blocks_at) < _MOST_BLOCKING_PLACES:
            self._blocks_at[place] = state

    def add_stack(self, pending: PendingLook, stack: unwind.Stack) -> Module | None:
        """Returns a module that has just turned out to have no unwind tables."""
        places = [self.place_of(frame.inside, pending.image) for frame in reversed(stack.frames)]
        if pending.sight:
            self._add_sight(pending.sight, pending.image, stack, places)
            return None
        waiting, kept = interpret(places)
        if any(place.module.is_borrowed for place in kept[:-1]):
            kept = (*(place for place in kept[:-1] if not place.module.is_borrowed), kept[-1])
        state, leaf, last = pending.look.state, places[-1].module, places[0].module
        if state != State.WAITING and leaf is not NOWHERE:
            leaf.looks_inside += waiting
            leaf.looks_outside += not waiting
        seen = Seen((state, NOWHERE), True) if state == State.WAITING else Seen((state, leaf), waiting)
        self.seen_ns[seen] += pending.look.weight_ns
        if waiting and any(place.communicates for place in places):
            self.communicating_ns[seen.cell] += pending.look.weight_ns
        self.unnamed_looks_ns[seen, kept] += pending.look.weight_ns
        if state != State.WAITING and pending.look.in_system_call and (blocked := self._blocks_at.get(places[-1])):
            # Our own thread gets the CPU that a short wait leaves idle, so it may only ever find that wait just over.
            self.unnamed_looks_ns[Seen((blocked, leaf), waiting), kept] += _STAND_IN_NS
        self.library_looks += not (leaf.is_own or seen.waiting)
        last.looks_without_table += stack.no_table
        return last if stack.no_table and last.looks_without_table % 5 == 0 else None

    def _add_sight(self, sight: Sight, image: Image, stack: unwind.Stack, places: list[Place]) -> None:
        if thread := self._thread_of(sight):
            others = [self.place_of(look.registers[PC], image).module for look in sight.moved]
            waiting, look = python_times.judge(sight, places, sight.steady_frames(stack.frames[::-1]), others)
            thread.unnamed_python.append((look, python_times.weights(sight, waiting, places[-1].module)))

    def note_sight(self, sight: Sight) -> None:
        if (thread := self._thread_of(sight)) and sight.python and sight.python.is_whole:
            thread.last_python = sight.began_ns, sight.python.frames

    def _thread_of(self, sight: Sight) -> SampledThread | None:
        return next((thread for thread in self.all_threads if thread.tid == sight.tid), None)

    @property
    def all_threads(self) -> list[SampledThread]:
        return [*self.threads.values(), *self.ended_threads]

    def end_thread(self, task: int) -> None:
        """Past a limit, the threads that have ended are summed, those that made calls apart from the others."""
        thread = self.threads.pop(task)
        thread.watch = None
        if len(self.ended_threads) < _THREADS_APART or thread.tid == self.traced.handle.pid:
            self.ended_threads.append(thread)
            return
        sums = (each for each in self.ended_threads if each.tid is None and each.makes_calls == thread.makes_calls)
        if not (total := next(sums, None)):
            self.ended_threads.append(total := SampledThread(makes_calls=thread.makes_calls))
        total.add(thread)

    @property
    def samples(self) -> int:
        """Of its most sampled thread."""
        return max((thread.samples for thread in self.all_threads), default=0)

    def holds_unloaded(self, only_in_the_way: bool) -> bool:
        """Whether its unnamed addresses keep a file open that it no longer maps.

        A file is in nobody's way if the process keeps its mount busy anyway.
        """
        held = {*self.files.values(), *(file for each in self.pending for file in each.image.space.files())}
        mapped = set(self.image.space.files())
        mounts = {file.mount for file in mapped}
        return any(not (only_in_the_way and file.mount in mounts) for file in held - mapped)

    def unnamed_places(self) -> Iterator[Place]:
        yield from (place for _, place in self.unnamed_ns)
        yield from (place for _, places in self.unnamed_looks_ns for place in places)
        yield from (place for thread in self.all_threads for look, _ in thread.unnamed_python for place in look.places)

    @property
    def unnamed(self) -> int:
        """How many entries wait for names."""
        python_looks = sum(len(thread.unnamed_python) for thread in self.all_threads) if self.image.interpreters else 0
        return len(self.unnamed_ns) + len(self.unnamed_looks_ns) + python_looks
