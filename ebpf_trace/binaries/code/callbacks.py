"""Whether a function that a program hands to other code, such as a signal handler, can call certain imports.

Such a function has its address taken, in the code or in the data. So the search starts at the calls to those imports,
goes back through the direct callers, and asks whether the address of any function on the way is taken.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterator

from ebpf_trace.binaries.code.processors import decode, processor, slot_of_stub
from ebpf_trace.binaries.elf.file import ElfFile
from ebpf_trace.binaries.elf.outlined import is_region_body

MAX_CODE_BYTES = 256 << 10
"""A larger program is not disassembled, as that would delay the tracer."""


def callback_may_call(elf: ElfFile, is_wanted: Callable[[str], object]) -> bool:
    """False only if it is certain that no callback calls an import whose name is wanted, even through other functions.

    `main` and the bodies of OpenMP regions have their addresses taken too, but do not count as callbacks.
    """
    if not (elf.is_executable and elf.has_symtab) or _is_too_large(elf):
        return True
    slots = {slot for slot, name in elf.import_slots().items() if is_wanted(name)}
    functions = {symbol: name for name in elf.functions for symbol in elf.versions(name) if elf.is_code(symbol.address)}
    ends = {function.address: function.address + function.size for function in sorted(functions)}
    starts = list(ends)
    callers: dict[int, set[int]] = defaultdict(set)
    taken: set[int] = set()
    for function in functions:
        end, others = function.address, []
        for instruction in decode(elf, function.address, function.size):
            end = instruction.end
            if instruction.target is None:
                slot = instruction.memory_address
                if slot in slots and (instruction.is_call or instruction.always_jumps):  # compiled with -fno-plt
                    callers[slot].add(function.address)
                else:
                    others.append(instruction)
            elif not 0 <= instruction.target - function.address < function.size:
                callers[instruction.target].add(function.address)
        if end != function.address + function.size:
            return True
        taken |= processor(elf.machine).named(others)

    for target in list(callers):
        # A jump may go to the middle of a cold part, whose calls are recorded under its start.
        index = bisect_right(starts, target) - 1
        if index >= 0 and target < ends[starts[index]]:
            callers[starts[index]] |= callers[target]
    stubs = {target for target in {*callers, *taken} if target and slot_of_stub(elf, target) in slots}
    pending = [*slots, *stubs]
    reaching = set(pending)
    while pending:
        new = callers[pending.pop()] - reaching
        reaching |= new
        pending += new
    reaching -= {function.address for function, name in functions.items() if name == "main" or is_region_body(name)}
    if not reaching.isdisjoint(taken):
        return True
    # This finds pointers in the data, the addends of relocations, and the values of exported symbols.
    return not (reaching - slots).isdisjoint(_aligned_words(elf))


def _is_too_large(elf: ElfFile) -> bool:
    code_bytes = sum(segment.size for segment in elf.code_segments)
    if code_bytes > MAX_CODE_BYTES or sum(segment.size for segment in elf.loaded_segments) > 16 * MAX_CODE_BYTES:
        return True
    # Symbols can overlap, so the size of the code is no limit on the sum of theirs.
    return sum(symbol.size for name in elf.functions for symbol in elf.versions(name)) > 2 * MAX_CODE_BYTES


def _aligned_words(elf: ElfFile) -> Iterator[int]:
    for segment in elf.loaded_segments:
        data = elf.read(segment.address, segment.size)[-segment.address % 8 :] if segment.size else b""
        yield from memoryview(data)[: len(data) & ~7].cast("Q")
