"""Choosing probe points: the instructions at which a function's entry and exits are probed.

The kernel emulates a few kinds of instruction and single-steps the rest, which costs several times as much. So an entry
probe goes on an emulated instruction a little way into the prologue, provided that it runs once in each call and the
arguments are still in their registers there.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property

from ebpf_trace.binaries.code.flow import Flow, WaysOut
from ebpf_trace.binaries.code.processors import Instruction, decode
from ebpf_trace.binaries.code.tail_calls import Callee, TailCalls, called_name
from ebpf_trace.binaries.effect import Effect
from ebpf_trace.binaries.effort import Effort
from ebpf_trace.binaries.elf.file import ElfFile
from ebpf_trace.binaries.x86 import instructions as x86
from ebpf_trace.binaries.x86.epilogues import EarlyExit, early_exit

_PROLOGUE_BYTES = 96
_MOST_LEAF_BYTES = 2_000
_CLOCKS = ("clock_gettime", "gettimeofday")


@dataclass(frozen=True, slots=True)
class ProbePoint:
    """An instruction that runs once in each call, while the arguments are still in place."""

    address: int
    sp_delta: int  # bytes that the stack pointer has gone down since the entry
    emulated: bool


@dataclass(frozen=True, slots=True)
class EntryPoints:
    """The probe points that can stand for one function's entry."""

    fast: ProbePoint
    """The cheapest at which the return address is where the call left it, as a return probe needs."""
    spare: ProbePoint | None
    """Another, for processes that must keep their return addresses.

    A return probe on an instruction replaces the return address in every process that traps there.
    """
    countable: bool
    """False if the function jumps back to its own entry, so that one call may hit the probe several times."""


class Chooser:
    """Chooses the probe points of one file's functions. Any method may raise BadElf.

    It builds an index of the file's jumps, so use the same chooser for all of them.
    """

    def __init__(self, elf: ElfFile) -> None:
        self._elf = elf
        self._effort = Effort()
        self._fast_points: dict[int, int | None] = {}

    def choose(self, address: int, size: int, arguments: frozenset[int], late: bool = False) -> EntryPoints | None:
        """The entry's probe points for the function at `address`, or None if it cannot be probed.

        `arguments` are the indexes, from 0, of those that must still be in their registers at a probe point. A
        `late` point may also follow stores and a reading of the clock, for a function of which nothing is read.
        """
        if not self._elf.is_code(address):
            return None
        self._effort.begin_function()
        instructions = decode(self._elf, address, min(size or _PROLOGUE_BYTES, _PROLOGUE_BYTES))
        prologue, points = _walk(instructions, arguments, self._is_brief if late and not arguments else None)
        if not points:
            return None
        join = self._flow.first_join(address, size, prologue)
        if join is not None:
            points = [point for point in points if point.address < join or point.address == address]
        fast = self._for_return_probe(address, points)
        if fast is None:
            return None
        return EntryPoints(fast, _cheapest(point for point in points if point != fast), countable=join != address)

    def _is_brief(self, instruction: x86.Instruction) -> bool:
        if instruction.mnemonic == "call":
            return called_name(self._elf, instruction) in _CLOCKS
        return instruction.only_stores

    @property
    def steps_returns(self) -> bool:
        """Whether the kernel single-steps a probed `ret`. On aarch64 it emulates it."""
        return self._elf.machine == "x86_64"

    def early_exit(self, address: int, size: int, ways: WaysOut) -> EarlyExit | None:
        """An emulated instruction that can stand for the function's `ret`, if it has only one of its own."""
        own = [at for at in ways.returns if 0 <= at - address < size and self.steps_returns]
        return early_exit(self._elf, self._flow, self._effort, address, size, own[0]) if len(own) == 1 else None

    def exits(self, address: int, size: int) -> tuple[int, ...] | None:
        """The addresses of the function's `ret` instructions. None if a call may also leave it some other way."""
        ways = self._own_ways_out(address, size)
        return ways.returns if ways and not ways.tail_calls and self._can_probe(ways, address) else None

    def ways_out(
        self, address: int, size: int, kind_of: Callable[[str], Callee] = lambda _: Callee.UNKNOWN
    ) -> WaysOut | None:
        """Where the function's calls return, and the tail calls that cannot be followed to such a place.

        None unless all are known and can be probed. `kind_of` is asked about each function that is tail-called by name.
        """
        ways = self._own_ways_out(address, size)
        if ways is None:
            return None
        if ways.tail_calls:
            ways = self._tail_calls.follow(address, ways, kind_of)
        return ways if self._can_probe(ways, address) else None

    def _own_ways_out(self, address: int, size: int) -> WaysOut | None:
        if not self._elf.is_code(address):
            return None
        self._effort.begin_function()
        return self._flow.ways_out(address, size)

    def _can_probe(self, ways: WaysOut, *starts: int) -> bool:
        """False if one of the exits is the probe point of a nearby function, or of one at `starts`.

        A very short function's probe point may be its own `ret`. A return probe there would replace the return address
        of a process that is timed at its exits.
        """
        places = {*ways.returns, *ways.tail_calls}
        nearby = (start for at in places for start in self._flow.starts_between(at - _PROLOGUE_BYTES, at + 1))
        return places.isdisjoint(map(self._fast_point, filter(self._elf.is_code, {*starts, *nearby})))

    def _fast_point(self, start: int) -> int | None:
        if start not in self._fast_points:
            self._effort.spend(_PROLOGUE_BYTES)
            _, points = _walk(decode(self._elf, start, _PROLOGUE_BYTES), frozenset())
            fast = self._for_return_probe(start, points)
            self._fast_points[start] = fast.address if fast else None
        return self._fast_points[start]

    def is_leaf(self, address: int, size: int) -> bool:
        """Whether a function is sure to run no code but its own. A system call counts, as it could be cancelled."""
        if not 0 < size <= _MOST_LEAF_BYTES:
            return False
        self._effort.spend(size // 2)
        end = address
        for instruction in decode(self._elf, address, size):
            leaves = instruction.is_jump and not 0 <= (instruction.target or -1) - address < size
            if leaves or instruction.is_call or instruction.is_system_call:
                return False
            end = instruction.end
        return end == address + size

    def _for_return_probe(self, start: int, points: Iterable[ProbePoint]) -> ProbePoint | None:
        """On aarch64 that is only the entry, as the first instruction may sign the return address."""
        if self._elf.machine == "aarch64":
            return next((point for point in points if point.address == start), None)
        return _cheapest(point for point in points if point.sp_delta == 0)

    @cached_property
    def _flow(self) -> Flow:
        return Flow(self._elf, self._effort)

    @cached_property
    def _tail_calls(self) -> TailCalls:
        return TailCalls(self._elf, self._flow, self._can_probe)


def _walk(
    instructions: Iterable[Instruction],
    arguments: frozenset[int],
    may_pass: Callable[[x86.Instruction], bool] | None = None,
) -> tuple[set[int], list[ProbePoint]]:
    """The addresses of a prologue's instructions, and the probe points among them.

    The walk ends at an instruction whose effect is unknown or that overwrites one of `arguments`. It also ends once it
    has two emulated probe points, as no better ones can follow.

    After an instruction that only `may_pass` allows, only a conditional jump is a probe point. Unlike a `ret` or a tail
    call, that is no other process's exit, where a return probe would do harm.
    """
    addresses = set()
    points = []
    sp_delta = 0
    is_late = False
    for instruction in instructions:
        addresses.add(instruction.address)
        if instruction.can_be_probed and (not is_late or _is_emulated_branch(instruction)):
            points.append(ProbePoint(instruction.address, sp_delta, instruction.emulated and not instruction.is_return))
        effect = instruction.effect
        if effect is None and may_pass and isinstance(instruction, x86.Instruction) and may_pass(instruction):
            effect, is_late = Effect(), True
        if effect is None or effect.overwritten_argument in arguments or sum(point.emulated for point in points) == 2:
            break
        sp_delta += effect.pushed_bytes
    return addresses, points


def _is_emulated_branch(instruction: Instruction) -> bool:
    return instruction.is_jump and not instruction.always_jumps and instruction.emulated


def _cheapest(points: Iterable[ProbePoint]) -> ProbePoint | None:
    """The first emulated probe point, or else the first of all. A `ret` ends a prologue, so it is a last resort."""
    return min(points, key=lambda point: not point.emulated, default=None)
