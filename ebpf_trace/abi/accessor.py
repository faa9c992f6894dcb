"""Where a getter such as MPI_Comm_rank(handle, &out) finds its answer, by walking its code.

Nothing is run. Registers hold a constant, or a symbol plus a constant, or None for what is not understood. Both
sides of a branch are followed unless constants decide it, and the answer is the one value from memory that reaches
*out. So a library's layout comes from the library itself, whatever its version and build options.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from ebpf_trace.abi.paths import DeadEnd, Path, Walk
from ebpf_trace.abi.values import HANDLE, HANDLE_POINTER, OUT, Answer, Equals, Load, Step, Value, depth
from ebpf_trace.binaries.code.processors import module_for
from ebpf_trace.binaries.elf.file import ElfFile
from ebpf_trace.linux.registers import CONVENTIONS
from ebpf_trace.linux.syscall import MACHINE

_MAX_STEPS = 4_000
_MAX_VISITS = 6  # of one instruction, by different paths
_MAX_CALL_DEPTH = 2
_MAX_OBJECT_CALL_DEPTH = 4


def getters(machine: str) -> Any:
    """The module that reads one processor's code."""
    return module_for(machine, "ebpf_trace.abi.{}.getters")


if MACHINE in CONVENTIONS:
    getters(MACHINE)  # while a parser still has the right to


class Walker:
    def __init__(self, elf: ElfFile, by_pointer: bool = False) -> None:
        """`by_pointer` says that the functions take a pointer to a handle, and not the handle itself."""
        self._elf = elf
        self._by_pointer = by_pointer
        self._decoded: dict[int, Any] = {}

    def answer(self, function: str, handle: Value) -> Load | Equals | None:
        """What `function(handle, &out)` stores in out. None where its paths leave that in doubt."""
        answers = set()
        for event in self._walk(function, handle, _gets_place):
            if event is None:
                return None
            if isinstance(event, Answer):
                answers.add(event.value)
        return _nearest(answers)

    def checked_answers(self, function: str, out_first: bool = False) -> set[Answer]:
        """Every answer of `function(HANDLE, &out)`, or of `function(&out, HANDLE)`. Empty if the walk gave up.

        This is for a getter that calls other functions to check its arguments, or is called through a table.
        """
        events = list(self._walk(function, HANDLE, _gets_both, passes_calls=True, out_first=out_first))
        return set() if None in events else {event for event in events if isinstance(event, Answer)}

    def only_answer(self, function: str) -> Load | Equals | None:
        """What `function(&out)` stores in out."""
        return self.answer(function, OUT)

    def steps(self, function: str, handle: Value) -> Iterator[Step]:
        """What `function(handle, &out)` does on any of its paths, earliest first.

        This is for a getter whose answer is no plain field. Calls that are given an object are followed too.
        """
        return (event for event in self._walk(function, handle, _gets_object) if isinstance(event, Step))

    def _walk(
        self,
        function: str,
        handle: Value,
        follows: Callable[[Value | None, Value | None, int], bool],
        passes_calls: bool = False,
        out_first: bool = False,
    ) -> Iterator[Answer | Step | None]:
        """Yields the answers and steps of all paths, and finally None if it had to give up. See `Walk`."""
        if function not in self._elf.c_functions:
            return
        walk: Walk = getters(self._elf.machine).GetterWalk(self._elf, handle, follows, passes_calls, self._decoded)
        convention = CONVENTIONS[self._elf.machine]
        first = HANDLE_POINTER if self._by_pointer else handle
        registers: dict[str, Value | None] = {convention.sp: Value("stack")}
        registers.update(zip(convention.arguments, (OUT, first) if out_first else (first, OUT), strict=False))
        walk.paths.append(Path(self._elf.c_functions[function].address, registers))
        visits: Counter[int] = Counter()
        for _ in range(_MAX_STEPS * (4 if passes_calls else 1)):
            if not walk.paths:
                return
            path = walk.paths.popleft()
            visits[path.address] += 1
            try:
                if visits[path.address] <= _MAX_VISITS:
                    walk.step(path)
                    walk.paths.append(path)
            except DeadEnd:
                pass
            yield from walk.events
            walk.events.clear()
        yield None


def _gets_place(_: Value | None, place: Value | None, calls: int) -> bool:
    """Only a function that is given a place for the answer can have it. The others lock, log or report errors."""
    return place is not None and place.symbol in (OUT.symbol, "stack") and calls < _MAX_CALL_DEPTH


def _gets_both(first: Value | None, second: Value | None, calls: int) -> bool:
    return {first, second} == {HANDLE, OUT} and calls < _MAX_CALL_DEPTH


def _gets_object(first: Value | None, _: Value | None, calls: int) -> bool:
    return first is not None and isinstance(first.symbol, Load) and calls < _MAX_OBJECT_CALL_DEPTH


def _nearest(answers: set[Load | Equals]) -> Load | Equals | None:
    """Special kinds of object, such as MPICH's thread communicators, keep their answer behind a further pointer."""
    depths = {answer: depth(Value(answer)) for answer in answers}
    nearest = [answer for answer in answers if depths[answer] == min(depths.values())]
    return nearest[0] if len(nearest) == 1 else None
