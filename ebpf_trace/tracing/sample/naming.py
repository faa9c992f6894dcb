"""Turns the samples' addresses into functions and lines, a batch at a time."""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import TypeVar

from ebpf_trace.binaries.dwarf.lines import name_frames
from ebpf_trace.binaries.dwarf.unwind import Unwinder
from ebpf_trace.kernel.sampling import RawLook
from ebpf_trace.lru import Lru
from ebpf_trace.process.files import MappedFile
from ebpf_trace.process.stacks.own_code import is_borrowed
from ebpf_trace.process.symbolize import root_of
from ebpf_trace.profile.names import short_name
from ebpf_trace.profile.stacks import Frame
from ebpf_trace.tracing.notes import Notes
from ebpf_trace.tracing.parse.parsers import User
from ebpf_trace.tracing.sample import python_times
from ebpf_trace.tracing.sample.code import Module, Place
from ebpf_trace.tracing.sample.sampled_process import PendingLook, SampledProcess, SampledThread
from ebpf_trace.tracing.sample.sights import Sight

K = TypeVar("K", bound=Hashable)

_KEPT_PLACES = 16_384
_MOST_LINES = 600
_MOST_LOOKS = 300
_LOOK_BYTES = 2000
"""About what a look takes apart from its stack."""
_CLONE = re.compile(r"(\.(cold|(constprop|isra|part|lto_priv|llvm)\.\d+))+$")


class Namer:
    def __init__(self, notes: Notes) -> None:
        self._notes = notes
        self._unwinder = Unwinder()
        self._frames: Lru[Place, tuple[Frame, ...]] = Lru(_KEPT_PLACES)

    def add_look(self, process: SampledProcess, look: RawLook, sight: Sight | None = None) -> None:
        """Unwinds it at once if the rules are known."""
        pending = PendingLook(look, process.image, sight)
        if stack := self._unwinder.from_known_rules(pending.start, process.traced.user.uid):
            self._note(process, process.add_stack(pending, stack))
        else:
            process.pending.append(pending)
            process.pending_bytes += sum(
                len(each.stack) + _LOOK_BYTES for each in (look, *(sight.moved if sight else ()))
            )

    def unwind(self, processes: Sequence[SampledProcess]) -> None:
        for user, theirs in _by_user([process for process in processes if process.pending]):
            looks = [(process, pending) for process in theirs for pending in process.pending]
            for process in theirs:
                process.pending, process.pending_bytes = [], 0
            stacks = self._unwinder.unwind([each.start for _, each in looks], *user, root_of(theirs[0].traced.handle))
            for (process, pending), stack in zip(looks, stacks, strict=True):
                if stack:
                    self._note(process, process.add_stack(pending, stack))
            if not any(stacks):
                note = "Stacks could not be unwound: elfutils' libdw is not installed, or did not answer in time."
                self._notes.add(note, theirs[0].traced.identity)

    def _note(self, process: SampledProcess, without_table: Module | None) -> None:
        if without_table:
            note = f"Code in {without_table.name} has no unwind tables, so its callers are not known."
            self._notes.add(note, process.traced.identity)

    def name(self, processes: Sequence[SampledProcess]) -> None:
        """Names all that these processes have gathered, and lets go of their files."""
        self.unwind(processes)
        for user, theirs in _by_user(processes):
            named = self._look_up(user, theirs)
            for process in theirs:
                _apply(process, named)

    def _look_up(self, user: User, processes: Sequence[SampledProcess]) -> dict[Place, tuple[Frame, ...]]:
        named: dict[Place, tuple[Frame, ...]] = {}
        wanted: dict[tuple[Module, MappedFile], list[int]] = defaultdict(list)
        for process in processes:
            for place in set(process.unnamed_places()).difference(named):
                module, api = place.module, place.module.api_at(place.offset)
                known = (Frame(api.name, module.name),) if api else self._frames.get(place)
                named[place] = known or ((Frame(module.name, module.name),) if module.name else ())
                if not known and (file := process.files.get(module)):
                    wanted[module, file].append(place.offset)
        if wanted:
            # The program's own files come first, in case the time runs out.
            order = sorted(wanted, key=lambda each: not each[0].is_users)
            files = [(file.fd, file.path, wanted[module, file], module.is_users) for module, file in order]
            answers = iter(name_frames(files, *user, root_of(processes[0].traced.handle)))
            for module, file in order:
                is_unchanged = file.is_unchanged()
                for offset, answer in zip(wanted[module, file], answers, strict=False):
                    if answer and is_unchanged:
                        place = Place(module, offset)
                        named[place] = tuple(_frames(module, answer))
                        self._frames.put(place, named[place])
        return named


def _by_user(processes: Sequence[SampledProcess]) -> Iterator[tuple[User, list[SampledProcess]]]:
    for user in {process.traced.user for process in processes}:
        yield user, [process for process in processes if process.traced.user == user]


def _frames(module: Module, answer: Sequence[tuple[str, str, int]]) -> Iterator[Frame]:
    for depth, (function, path, line) in enumerate(answer):
        name = _CLONE.sub("", short_name(function)) or module.name
        own = module.is_users and not is_borrowed(name, path)
        yield Frame(name, module.name, path.rpartition("/")[2], line, own, inlined=depth > 0)


def _apply(process: SampledProcess, named: dict[Place, tuple[Frame, ...]]) -> None:
    for (state, place), time_ns in process.unnamed_ns.items():
        process.lines_ns[(state, place.module), named[place]] += time_ns
    for (seen, places), time_ns in process.unnamed_looks_ns.items():
        frames = tuple(frame for place in places for frame in named[place])
        if frames and seen.cell[1].is_users and not seen.waiting:  # The ticks have this line, and many more of them.
            frames = (*frames[:-1], frames[-1]._replace(file="", line=0))
        process.looks_ns[seen, frames] += time_ns
    for thread in process.all_threads:
        _apply_python(thread, named)
    process.unnamed_ns.clear()
    process.unnamed_looks_ns.clear()
    process.files.clear()
    process.unloaded_ns = None
    _bound(process.lines_ns, _MOST_LINES)
    _bound(process.looks_ns, _MOST_LOOKS)


def _apply_python(thread: SampledThread, named: dict[Place, tuple[Frame, ...]]) -> None:
    for unnamed, weights in thread.unnamed_python:
        look = python_times.named(unnamed, tuple(frame for place in unnamed.places for frame in named[place]))
        thread.call_looks[look] += bool(look.calls)
        for pool, weight_ns in weights.items():
            thread.python_ns[pool][look] += weight_ns
    thread.unnamed_python.clear()
    for looks in thread.python_ns.values():
        python_times.bound(looks)
    kept = {look for looks in thread.python_ns.values() for look in looks}
    thread.call_looks = Counter({look: count for look, count in thread.call_looks.items() if count and look in kept})


def _bound(times_ns: Counter[tuple[K, tuple[Frame, ...]]], most: int) -> None:
    """The least times lose their lines, and if that is not enough, their frames."""
    for kept, keeps_functions in ((most, True), (2 * most, False)):
        shorter: Counter[tuple[K, tuple[Frame, ...]]] = Counter()
        for (key, frames), _ in times_ns.most_common()[kept:]:
            functions = tuple(frame._replace(file="", line=0) for frame in frames if keeps_functions)
            shorter[key, functions] += times_ns.pop((key, frames))
        times_ns.update(shorter)
