"""Where PyTorch keeps a tensor's size and a process group's identity, found from the code of its own getters."""

from collections.abc import Callable
from contextlib import suppress

from ebpf_trace.abi.accessor import Walker, getters
from ebpf_trace.abi.values import (
    HANDLE,
    Load,
    Value,
)
from ebpf_trace.binaries.elf.file import BadElf, ElfFile

_GROUP = "_ZNK4c10d12ProcessGroup"
_MOST_OFFSET = 4096
_GETTER_BYTES = 96


def discover(elf: ElfFile) -> dict[str, int] | None:
    """Fields of `tensor_abi`. Those that the code leaves in doubt are left out. None if the file has no such getter."""
    if "aoti_torch_get_numel" not in elf.c_functions:
        return None
    fields: dict[str, int] = {}
    with suppress(BadElf):
        fields |= _of_tensor(elf)
        fields |= _of_group(elf)
    return fields if all(0 <= offset < _MOST_OFFSET for offset in fields.values()) else None


def _of_tensor(elf: ElfFile) -> dict[str, int]:
    """These getters belong to the C interface that PyTorch keeps stable for compiled models."""
    walker, tensor = Walker(elf), Load(HANDLE)
    match [walker.answer(f"aoti_torch_get_{what}", HANDLE) for what in ("numel", "dtype", "storage_size")]:
        case [Load(Value(a, elements_at)), Load(Value(b, type_at)), Load(Value(Load(Value(c, storage_at))))]:
            if a == b == c == tensor:
                return {"elements_at": elements_at, "type_at": type_at, "storage_at": storage_at}
    return {}


def _of_group(elf: ElfFile) -> dict[str, int]:
    functions = elf.cxx_functions_with([_GROUP])
    straight_steps: Callable[[bytes, int], list[tuple[str, int]]] = getters(elf.machine).straight_steps

    def steps(name: str) -> list[tuple[str, int]]:
        symbol = functions.get(_GROUP + name)
        return straight_steps(elf.read(symbol.address, _GETTER_BYTES), symbol.address) if symbol else []

    fields: dict[str, int] = {}
    match steps("7getRankEv"), steps("7getSizeEv"):
        case [("load", rank_at)], [("load", size_at)]:
            fields |= {"rank_at": rank_at, "size_at": size_at}
    match steps("12getGroupNameB5cxx11Ev") or steps("12getGroupNameEv"):
        case [("load", backends_at), ("load", backend_at), ("add", name_at)]:
            fields |= {"backends_at": backends_at, "backend_at": backend_at, "name_at": name_at}
    match steps("12getGroupDescB5cxx11Ev") or steps("12getGroupDescEv"):
        case [("add", description_at)]:
            fields["description_at"] = description_at
    return fields
