"""How an aarch64 instruction, other than a call, moves the copies of a function's arguments."""

from ebpf_trace.binaries.aarch64.instructions import Instruction
from ebpf_trace.binaries.aarch64.operations import Compare, Compute, Load, Move, Operand, Store
from ebpf_trace.stuck.holdings import Copy, Holdings, overwrite


def step(instruction: Instruction, before: Holdings) -> Holdings:
    held = dict(before)

    def read(place: Operand | None) -> Copy | int | None:
        return held.get(place) if isinstance(place, str) else None

    def address(base: str, offset: int) -> int | None:
        start = held.get(base)
        return start + offset if isinstance(start, int) else None

    for operation in instruction.operations:
        match operation:
            case Compare():
                pass
            case Store(source, base, offset, size):
                overwrite(held, address(base, offset), size, read(source))
            case Load(to, base, offset, size):
                place = address(base, offset)
                overwrite(held, to, size, None if place is None else held.get(place))
            case Move(to, source, size):
                overwrite(held, to, size, read(source))
            case Compute(to, "sxt" | "uxt", source, int(size)):
                overwrite(held, to, size, read(source))
            case Compute(to, "add" | "sub" as operator, str(base), int(offset), size):
                overwrite(held, to, size, address(base, offset if operator == "add" else -offset))
            case _:
                overwrite(held, operation.to, 8, None)
    return held
