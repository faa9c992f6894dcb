"""Finds where a function keeps its arguments while it calls another, by following its instructions.

The registers that the arguments came in were overwritten long ago. But a function that needs an argument after a call
has copied it to a preserved register or to its frame, and unwinding recovers both. A copy counts only if every path
from the function's entry makes it, and nothing overwrites it.
"""

from contextlib import suppress
from typing import NamedTuple
from weakref import WeakKeyDictionary

from ebpf_trace.binaries.code.processors import Instruction, module_for
from ebpf_trace.binaries.elf.file import BadElf
from ebpf_trace.linux.registers import CONVENTIONS, NATIVE, Convention
from ebpf_trace.process.stacks.modules import Listing, Module
from ebpf_trace.stuck.holdings import Copy, Holdings, Place

_MOST_ARGUMENTS = 12


_NEVER_RETURN = frozenset({"__stack_chk_fail", "__assert_fail", "abort", "exit", "_exit", "_Unwind_Resume"})
_MOST_STEPS = 200_000
_MOST_TAIL_CALLS = 8


class Onward(NamedTuple):
    """What is held wherever a function, or one of the same file that it jumps to, passes control on."""

    calls: dict[int, Holdings]
    """Just before each call, by its return address."""
    jumps: dict[int, Holdings]
    """At each tail call into another file, by the slot of the GOT that it goes through."""


_known: WeakKeyDictionary[Module, dict[int, Onward]] = WeakKeyDictionary()


def argument_places(first_on_stack: int, convention: Convention = NATIVE) -> tuple[Place, ...]:
    """Where each integer argument is passed."""
    on_stack = _MOST_ARGUMENTS - len(convention.arguments)
    return (*convention.arguments, *range(first_on_stack, first_on_stack + 8 * on_stack, 8))


def holdings(module: Module, entry: int) -> Onward:
    """Follows the function at `entry`. Addresses are the file's own."""
    known = _known.setdefault(module, {})
    if entry not in known:
        known[entry] = _follow(module, entry)
    return known[entry]


def _follow(module: Module, entry: int) -> Onward:
    listings: list[Listing] = []
    convention = CONVENTIONS[module.elf.machine]
    step = module_for(module.elf.machine, "ebpf_trace.stuck.{}.copies").step
    places = argument_places(convention.pushed_bytes, convention)
    given: dict[Place, Copy | int] = {place: Copy(number, 8) for number, place in enumerate(places)}
    before: dict[int, Holdings] = {entry: given | {convention.sp: 0}}
    found = Onward({}, {})
    pending = [entry]
    for _ in range(_MOST_STEPS):
        if not pending:
            return found
        at = pending.pop()
        listing = next((each for each in listings if at in each.instructions), None)
        if listing is None:
            if len(listings) > _MOST_TAIL_CALLS:
                return Onward({}, {})
            if not (listing := module.listing(at)) or at not in listing.instructions:
                with suppress(BadElf):
                    if slot := module.slot_of_stub(at):  # The PLT may have no unwind table, and so no listing.
                        found.jumps[slot] = _common(found.jumps.get(slot, before[at]), before[at])
                continue
            listings.append(listing)
        instruction = listing.instructions[at]
        if instruction.is_call:
            found.calls[instruction.end] = before[at]
            if _never_returns(module, instruction):
                continue
        elif instruction.always_jumps and (slot := instruction.memory_address):
            found.jumps[slot] = _common(found.jumps.get(slot, before[at]), before[at])
        after = _after_call(before[at], convention) if instruction.is_call else step(instruction, before[at])
        for following in _successors(instruction, listing):
            known = before.get(following)
            met = after if known is None else _common(known, after)
            if met != known:
                before[following] = met
                pending.append(following)
    return Onward({}, {})


def _never_returns(module: Module, call: Instruction) -> bool:
    """The instruction after such a call belongs to another path, which may keep the arguments elsewhere."""
    with suppress(BadElf):
        slot = call.memory_address if call.target is None else module.slot_of_stub(call.target)
        return bool(slot and module.elf.symbol_in_slot(slot) in _NEVER_RETURN)
    return False


def _successors(instruction: Instruction, listing: Listing) -> list[int]:
    if instruction.is_return or instruction.is_trap:
        return []
    if not instruction.is_jump:
        # After a call that never returns, the next function may begin.
        return [instruction.end] if instruction.end in listing.instructions else []
    if instruction.target is None:
        return list(listing.from_tables)
    return [instruction.target] if instruction.always_jumps else [instruction.target, instruction.end]


def _common(ours: Holdings, theirs: Holdings) -> Holdings:
    common = {}
    for place, held in ours.items():
        other = theirs.get(place)
        if isinstance(held, Copy) and isinstance(other, Copy) and held.argument == other.argument:
            common[place] = min(held, other)
        elif held == other:
            common[place] = held  # type: ignore[assignment]
    return common


def _after_call(before: Holdings, convention: Convention) -> Holdings:
    """A called function may change the registers that are not preserved, and a variable whose address it is given."""
    kept, given = (*convention.preserved, convention.sp), [before.get(name) for name in convention.arguments]
    return {
        place: each
        for place, each in before.items()
        if (place in kept if isinstance(place, str) else place not in given)
    }
