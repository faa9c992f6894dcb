"""Where PyTorch keeps a tensor's size and a process group's identity, found from the code of its own getters."""

import re
from contextlib import suppress

from ebpf_trace.abi.accessor import HANDLE, Load, Value, Walker
from ebpf_trace.binaries.elf.file import BadElf, ElfFile
from ebpf_trace.binaries.x86 import instructions as x86

_GROUP = "_ZNK4c10d12ProcessGroup"
_MOST_OFFSET = 4096
_GETTER_BYTES = 96
_OPERANDS = re.compile(r"[er]ax, (?:[dq]word ptr )?\[(rdi|rax)(?: \+ (0x[0-9a-f]+|\d))?\]")


def discover(elf: ElfFile) -> dict[str, int] | None:
    """Fields of `tensor_abi`. Those that the code leaves in doubt are left out. None if the file has no such getter."""
    if elf.machine != "x86_64" or "aoti_torch_get_numel" not in elf.c_functions:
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
    getters = elf.cxx_functions_with([_GROUP])

    def steps(name: str) -> list[tuple[str, int]]:
        symbol = getters.get(_GROUP + name)
        return _steps(elf, symbol.address) if symbol else []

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


def _steps(elf: ElfFile, address: int) -> list[tuple[str, int]]:
    """The loads and additions that lead from `this` to a getter's result. Empty unless it does nothing else.

    A branch is taken to lead to an error.
    """
    steps: list[tuple[str, int]] = []
    for each in x86.disassemble(elf.read(address, _GETTER_BYTES), address):
        found = _OPERANDS.fullmatch(each.operands)
        if each.mnemonic == "ret":
            return steps
        if each.mnemonic in ("mov", "lea") and found and (found[1] == "rax") == bool(steps):
            steps.append(("load" if each.mnemonic == "mov" else "add", int(found[2] or "0", 0)))
        elif each.mnemonic == "add" and steps and re.fullmatch(r"rax, (0x[0-9a-f]+|\d)", each.operands):
            steps.append(("add", int(each.operands[5:], 0)))
        elif each.mnemonic not in ("endbr64", "cmp", "test", "je"):
            break
    return []
