"""The layout of an MPI library's handles: the fields of struct mpi_abi in probes/readers/abi.h."""

from dataclasses import dataclass, field

from ebpf_trace.abi.accessor import FILE, HANDLE, Equals, Load, Value, Walker
from ebpf_trace.binaries.elf.file import ElfFile
from ebpf_trace.kernel.constants import MpiFamily

_MAX_OBJECT_BYTES = 1 << 15
_OPEN_MPI_SIZES = {"ompi_mpi_char": 1, "ompi_mpi_short": 2, "ompi_mpi_int": 4, "ompi_mpi_double": 8}
_OPEN_MPI_PREDEFINED = 0x200
_BUILTIN, _DIRECT, _INDIRECT = (pool << 30 for pool in (1, 2, 3))
_COMM, _DATATYPE = 1 << 26, 3 << 26


@dataclass(frozen=True, slots=True)
class MpiLayout:
    """By field name, with a dot for a field of a pool. What is left out stays 0, which means unknown."""

    family: int
    values: dict[str, int]
    addresses: dict[str, int] = field(default_factory=dict)
    """In the file, wherever a process loads it."""


def discover(elf: ElfFile) -> MpiLayout | None:
    """None unless the file implements MPI's C functions, with handles of a family that the reader knows."""
    if not any(name in elf.c_functions for name in ("PMPI_Init", "PMPI_Finalize", "PMPI_Comm_rank")):
        return None
    # The standard ABI of MPI 5 has handles and constants of its own, in a library that is otherwise the same.
    if "mpi_abi" in (elf.soname or ""):
        return None
    if "ompi_mpi_comm_world" in elf.objects:
        return _open_mpi(elf)
    if any(name in elf.c_functions for name in ("MPIR_Err_create_code", "MPIR_Dup_fn")):
        return _mpich(elf)
    return None


def _open_mpi(elf: ElfFile) -> MpiLayout:
    layout = MpiLayout(MpiFamily.OPEN_MPI, {"proc_null": -2, "root": -4, "in_place": 1})
    # A program may hold its own copy of the world (a copy relocation). This pointer follows it there.
    if world := elf.objects.get("ompi_mpi_comm_world_addr"):
        layout.addresses["world_at"] = world.address
    type_size_at = _open_mpi_type_size_at(elf)
    layout.values["type_size_at"] = type_size_at

    walker = Walker(elf)
    match [walker.answer(f"PMPI_Comm_{name}", HANDLE) for name in ("rank", "size", "remote_size")]:
        case [
            Load(Value(HANDLE.symbol, rank_at)),
            Load(Value(Load(Value(HANDLE.symbol, size_at)), group_size_at)),
            remote,
        ] if all(0 < at < _MAX_OBJECT_BYTES for at in (rank_at, size_at, group_size_at)):
            # The remote group follows the local one. A static link may have left its getter out.
            remote_at = size_at + 8
            if remote in (None, Load(Value(Load(Value(HANDLE.symbol, remote_at)), group_size_at))):
                layout.values.update(rank_at=rank_at, size_at=size_at, remote_at=remote_at, group_size_at=group_size_at)
                # Every object starts with a header, which only a debugging build makes longer than 16 bytes.
                if group_size_at == type_size_at - 8 == 16:
                    layout.values.update(group_members_at=32, member_name_at=40)
    return layout


def _open_mpi_type_size_at(elf: ElfFile) -> int:
    """The predefined types are initialised in the file. Their size follows a word of flags."""
    if not all(name in elf.objects for name in _OPEN_MPI_SIZES):
        return 0
    types = {size: elf.read(elf.objects[name].address, 128) for name, size in _OPEN_MPI_SIZES.items()}

    def word(data: bytes, at: int) -> int:
        return int.from_bytes(data[at : at + 8], "little")

    for at in range(8, 128, 8):
        if all(word(data, at) == size and word(data, at - 8) & _OPEN_MPI_PREDEFINED for size, data in types.items()):
            return at
    return 0


def _mpich(elf: ElfFile) -> MpiLayout:
    layout = MpiLayout(MpiFamily.MPICH, {"proc_null": -1, "root": -3, "in_place": 2**64 - 1})
    walker = Walker(elf)
    type_size_at = _mpich_pool(walker, "PMPI_Type_size", _DATATYPE, "types", layout)
    if type_size_at in (8, 16):
        layout.values["type_size_at"] = type_size_at

    rank_at = _mpich_pool(walker, "PMPI_Comm_rank", _COMM, "comms", layout)
    first = Value(None, _INDIRECT | _COMM)
    size, remote, inter = (walker.answer(f"PMPI_Comm_{name}", first) for name in ("size", "remote_size", "test_inter"))
    if isinstance(inter, Equals):
        fields = {"rank_at": rank_at, "size_at": _at(size), "remote_at": _at(remote), "kind_at": _at(inter.load)}
        if all(fields.values()):
            layout.values.update(fields, inter_kind=inter.constant)
    return layout


def _at(answer: Load | Equals | None) -> int:
    """A field's offset, from how a getter reads it in the first object of a pool's first block."""
    match answer:
        case Load(Value(Load(Value(Load(Value(symbol, _)), 0)), at)) if symbol == FILE and 0 < at < _MAX_OBJECT_BYTES:
            return at
    return 0


def _mpich_pool(walker: Walker, getter: str, kind: int, pool: str, layout: MpiLayout) -> int:
    """Adds the pool that a getter looks in to the layout. Returns the offset of the field that it gets, or 0."""
    in_block, first, second = (
        walker.answer(getter, Value(None, handle | kind)) for handle in (_INDIRECT, _DIRECT, _DIRECT + 1)
    )
    at = _at(in_block)
    if not at or not isinstance(first, Load) or not isinstance(second, Load):
        return 0
    stride = second.address.offset - first.address.offset
    if first.address.symbol != second.address.symbol or not at < stride < _MAX_OBJECT_BYTES:
        return 0
    layout.values[f"{pool}.stride"] = stride
    match in_block:
        case Load(Value(Load(Value(Load(Value(_, blocks)))))):
            layout.addresses[f"{pool}.blocks"] = blocks

    # A built-in datatype has its size in its handle.
    builtin = walker.answer(getter, Value(None, _BUILTIN | kind)) if kind == _COMM else None
    for array, answer in (("direct", first), ("builtin", builtin)):
        match answer:
            case Load(Value(symbol, address)) if symbol == FILE:
                layout.addresses[f"{pool}.{array}"] = address - at
            case Load(Value(Load(Value(symbol, address)), offset)) if symbol == FILE and offset == at:
                layout.addresses[f"{pool}.{array}"] = address
                layout.values[f"{pool}.{array}_in_got"] = 1
    return at
