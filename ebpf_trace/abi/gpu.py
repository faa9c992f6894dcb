"""Where NVIDIA's driver keeps a kernel's name, and NCCL a communicator's rank and size, from their own getters."""

from ebpf_trace.abi.accessor import Walker, getters
from ebpf_trace.abi.layout import CollectivesLayout, NameLayout
from ebpf_trace.abi.values import (
    HANDLE,
    Answer,
    Equals,
    Load,
    Value,
)
from ebpf_trace.binaries.elf.file import ElfFile

_NAME_GETTERS = ("cuFuncGetName", "cuKernelGetName")
_COUNTS_COLLECTIVES = "_Z27ncclProfilerStartTaskEventsP14ncclKernelPlan"
"""From NCCL 2.26 on, this function counts each collective that is launched, with or without a profiler."""
_LARGEST_HANDLE = 1 << 16
_LARGEST_COMMUNICATOR = 1 << 28
_LONGEST_FUNCTION = 1 << 14


def kernel_names(elf: ElfFile) -> tuple[NameLayout, ...]:
    """One layout for each kind of handle that a launch takes, if its getter's code leaves no doubt."""
    present = [name for name in _NAME_GETTERS if name in elf.c_functions]
    found = (_name_layout(Walker(elf).checked_answers(name, out_first=True)) for name in present)
    # A layout that tests the handle's kind must be tried before one that takes any handle.
    return tuple(sorted(dict.fromkeys(filter(None, found)), key=lambda layout: not layout.kind))


def _name_layout(answers: set[Answer]) -> NameLayout | None:
    """A getter may take several kinds of handle, and so reach its one answer under different conditions."""
    inner: int | None
    match list({answer.value for answer in answers}):
        case [Load(Value(Load(holder), inner_at))]:
            name_at, inner = _field(Load(holder), _LARGEST_HANDLE), inner_at
        case [value]:
            name_at, inner = _field(value, _LARGEST_HANDLE), None
        case _:
            return None
    if name_at is None or not 0 <= (inner or 0) < _LARGEST_HANDLE:
        return None
    for kind_at, kind in sorted(set.intersection(*map(_kinds, answers))):
        return NameLayout(name_at, inner, kind_at, kind)
    return NameLayout(name_at, inner)


def _kinds(answer: Answer) -> set[tuple[int, int]]:
    """The fields that a path has found to hold a constant, each with the low 32 bits of that."""
    fields = ((_field(load, _LARGEST_HANDLE), constant & 0xFFFFFFFF) for load, constant in answer.conditions)
    return {(offset, kind) for offset, kind in fields if offset is not None and kind}


def _field(value: Load | Equals, limit: int) -> int | None:
    """The offset, if the value is a field of the handle's own object."""
    if isinstance(value, Load) and value.address.symbol == HANDLE.symbol and 0 <= value.address.offset < limit:
        return value.address.offset
    return None


def collectives(elf: ElfFile) -> CollectivesLayout | None:
    if "ncclCommUserRank" not in elf.c_functions:
        return None
    rank_at, size_at = (_only_field(elf, getter) for getter in ("ncclCommUserRank", "ncclCommCount"))
    if rank_at is None or size_at is None or rank_at == size_at:
        return None
    # No getter gives the hash that all members share. NCCL declares it just before the rank and the size, and the
    # analysis trusts it only where the members agree on it.
    has_hash = rank_at >= 8 and rank_at % 8 == 0 and size_at == rank_at + 4
    counts_at = _counts_at(elf)
    table, length = (elf.objects.get(name) if counts_at else None for name in ("ncclComms", "nNcclComms"))
    listed = (table.address, length.address) if table and length and (table.size, length.size) == (8, 4) else None
    return CollectivesLayout(rank_at, size_at, has_hash, counts_at, listed)


def _only_field(elf: ElfFile, getter: str) -> int | None:
    values = {answer.value for answer in Walker(elf).checked_answers(getter)}
    return _field(values.pop(), _LARGEST_COMMUNICATOR) if len(values) == 1 else None


def _counts_at(elf: ElfFile) -> int | None:
    """The offset of the array to whose elements the counting function atomically adds 1, if there is just one.

    On aarch64 the addition is a call to a helper, which is not recognised.
    """
    symbol = elf.functions.get(_COUNTS_COLLECTIVES)
    if not symbol or elf.machine != "x86_64" or not elf.is_code(symbol.address):
        return None
    offsets = getters(elf.machine).counted_arrays(
        elf.read(symbol.address, min(symbol.size, _LONGEST_FUNCTION)), symbol.address
    )
    return offset if len(offsets) == 1 and 0 < (offset := offsets.pop()) < _LARGEST_COMMUNICATOR else None
