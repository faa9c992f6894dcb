"""The layout of an MPI library's handles: the fields of struct mpi_abi in probes/readers/abi.h."""

from collections.abc import Callable, Iterator
from functools import partial

from ebpf_trace.abi.accessor import Walker
from ebpf_trace.abi.layout import MpiLayout
from ebpf_trace.abi.values import (
    FILE,
    HANDLE,
    Calls,
    Compares,
    Equals,
    Load,
    Reads,
    Value,
)
from ebpf_trace.binaries.elf.file import ElfFile
from ebpf_trace.kernel.constants import MpiFamily

_MAX_OBJECT_BYTES = 1 << 15
_OPEN_MPI_SIZES = {"ompi_mpi_char": 1, "ompi_mpi_short": 2, "ompi_mpi_int": 4, "ompi_mpi_double": 8}
_OPEN_MPI_PREDEFINED = 0x200
_BUILTIN, _DIRECT, _INDIRECT = (pool << 30 for pool in (1, 2, 3))
_COMM, _DATATYPE, _WINDOW, _REQUEST = 1 << 26, 3 << 26, 8 << 26, 11 << 26
_OPEN_MPI_COMPLETE_AT, _MPICH_COMPLETE_AT = 88, 16
_STANDARD_DATATYPE_NULL, _STANDARD_INT, _STANDARD_LONG = 0x200, 0x209, 0x20A
_FIRST_READS = 12


def implements_mpi(elf: ElfFile) -> bool:
    return any(name in elf.c_functions for name in ("PMPI_Init", "PMPI_Finalize", "PMPI_Comm_rank"))


def discover(elf: ElfFile) -> MpiLayout | None:
    """None unless the file implements MPI's C functions, with handles of a family that the reader knows."""
    if not implements_mpi(elf):
        return None
    is_mpich = any(name in elf.c_functions for name in ("MPIR_Err_create_code", "MPIR_Dup_fn"))
    if "mpi_abi" in (elf.soname or ""):
        return _mpich_with_standard_abi(elf) if is_mpich else None
    if "ompi_mpi_comm_world" in elf.objects:
        return _open_mpi(elf)
    return _mpich(Walker(elf), {"proc_null": -1, "root": -3, "in_place": 2**64 - 1}) if is_mpich else None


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
                    _open_mpi_label(elf, walker, layout)
    # MPI_Request_get_status looks at the flag, and at the state that follows it.
    if {_OPEN_MPI_COMPLETE_AT, _OPEN_MPI_COMPLETE_AT + 8} <= _fields_read(walker, "PMPI_Request_get_status"):
        layout.values["complete_at"] = _OPEN_MPI_COMPLETE_AT
    match walker.answer("ompi_win_group", HANDLE):
        case Load(Value(HANDLE.symbol, at)) if 0 < at < _MAX_OBJECT_BYTES:
            layout.values["window_ranks_at"] = at
    # The reader knows the topologies' records only with a header of 16 bytes, which the number of dimensions follows.
    match walker.answer("mca_topo_base_cartdim_get", HANDLE):
        case Load(Value(Load(Value(Load(Value(HANDLE.symbol, module_at)), record_at)), 16)) if all(
            0 < at < _MAX_OBJECT_BYTES for at in (module_at, record_at)
        ):
            layout.values.update(topology_at=module_at, topology_record_at=record_at)
    return layout


def _reads(walker: Walker, function: str, handle: Value) -> list[Value]:
    return [step.address for step in walker.steps(function, handle) if isinstance(step, Reads)]


def _fields_read(walker: Walker, function: str) -> set[int]:
    return {address.offset for address in _reads(walker, function, HANDLE) if address.symbol == HANDLE.symbol}


def _open_mpi_label(elf: ElfFile, walker: Walker, layout: MpiLayout) -> None:
    """A communicator's name and context ID come before its rank. Version 5, which has sessions, changed both."""
    rank_at = layout.values["rank_at"]
    if rank_at - 60 in _fields_read(walker, "PMPI_Comm_get_name"):
        layout.values.update(name_at=rank_at - 60, context_at=rank_at - 52, extended_contexts=1)
    elif not any(name in elf.objects for name in ("ompi_mpi_instance_null", "ompi_mpi_instance_default")):
        layout.values.update(name_at=rank_at - 68, context_at=rank_at - 4)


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


def _mpich_with_standard_abi(elf: ElfFile) -> MpiLayout | None:
    """MPI 5's ABI has constants of its own. A handle that is not predefined points to one of MPICH's usual handles."""
    layout = _mpich(Walker(elf, by_pointer=True), {"proc_null": -3, "root": -4, "in_place": 1, "standard_abi": 1})
    if "rank_at" not in layout.values:
        return None
    # A table of ints translates the predefined datatypes, so two consecutive ones are read 4 bytes apart.
    walker = Walker(elf)

    def reads(datatype: int) -> set[int]:
        addresses = _reads(walker, "PMPI_Type_size", Value(None, datatype))[:_FIRST_READS]
        return set(filter(None, (_in_file(elf, address) for address in addresses)))

    first, second = reads(_STANDARD_INT), reads(_STANDARD_LONG)
    match list(first - second), list(second - first):
        case [entry], [following] if following == entry + 4:
            layout.addresses["predefined_types"] = entry - 4 * (_STANDARD_INT - _STANDARD_DATATYPE_NULL)
    return layout


def _in_file(elf: ElfFile, address: Value) -> int | None:
    """An address within one of the library's private variables, which the code may reach through the GOT."""
    match address:
        case Value(Load(Value(symbol, slot)), at) if symbol == FILE and (start := elf.pointer_at(slot)):
            return start + at
    return address.offset if address.symbol == FILE else None


def _mpich(walker: Walker, constants: dict[str, int]) -> MpiLayout:
    layout = MpiLayout(MpiFamily.MPICH, constants)
    type_size_at = _mpich_pool(partial(walker.answer, "PMPI_Type_size"), _DATATYPE, "types", layout)
    if type_size_at in (8, 16):
        layout.values["type_size_at"] = type_size_at

    rank_at = _mpich_pool(partial(walker.answer, "PMPI_Comm_rank"), _COMM, "comms", layout)
    first = Value(None, _INDIRECT | _COMM)
    size, remote, inter = (walker.answer(f"PMPI_Comm_{name}", first) for name in ("size", "remote_size", "test_inter"))
    if isinstance(inter, Equals):
        fields = {"rank_at": rank_at, "size_at": _at(size), "remote_at": _at(remote), "kind_at": _at(inter.load)}
        if all(fields.values()):
            layout.values.update(fields, inter_kind=inter.constant)
            layout.values["window_ranks_at"] = _mpich_pool(partial(_window_comm, walker), _WINDOW, "windows", layout)
            _mpich_topology(walker, layout)
            # No getter shows these two. They are checked against MPI_COMM_SELF when they are read.
            remote_at = fields["remote_at"]
            name_at = fields["kind_at"] + 4 if remote_at < rank_at else (remote_at + 27) & ~7
            layout.values.update(context_at=min(remote_at, rank_at), name_at=name_at)
    _mpich_requests(walker, layout)
    return layout


def _mpich_requests(walker: Walker, layout: MpiLayout) -> None:
    """Adds the pool of requests, from the first field that MPI_Request_get_status reads in each of three requests."""
    reads = [
        _reads(walker, "PMPI_Request_get_status", Value(None, handle | _REQUEST))
        for handle in (_DIRECT, _DIRECT + 1, _INDIRECT)
    ]
    first, second = ([each for each in reads[one] if each not in reads[1 - one]] for one in (0, 1))
    in_block = next(filter(None, map(_in_first_block, reads[2])), None)
    if not (first and second and in_block):
        return
    blocks, blocks_at, at = in_block
    stride = second[0].offset - first[0].offset
    if first[0].symbol != second[0].symbol or not 0 <= at < stride < _MAX_OBJECT_BYTES:
        return
    match first[0]:
        case Value(symbol, address) if symbol == FILE:
            layout.addresses["requests.direct"] = address - at
        case Value(Load(Value(symbol, address)), offset) if symbol == FILE and offset == at:
            layout.addresses["requests.direct"], layout.values["requests.direct_in_got"] = address, 1
    layout.addresses["requests.blocks"] = blocks
    layout.values.update(
        {"requests.stride": stride, "requests.blocks_at": blocks_at, "complete_at": _MPICH_COMPLETE_AT}
    )


def _in_first_block(address: Value) -> tuple[int, int, int] | None:
    """If the address is in the first object of a pool's first block: `blocks`, `blocks_at` and the field's offset."""
    match address:
        case Value(Load(Value(Load(Value(symbol, blocks)), 0)), at) if symbol == FILE:
            return blocks, 0, at
        case Value(Load(Value(Load(Value(Load(Value(symbol, blocks)), blocks_at)), 0)), at) if symbol == FILE:
            return (blocks, blocks_at, at) if 0 < blocks_at < _MAX_OBJECT_BYTES else None
    return None


def _window_comm(walker: Walker, window: Value) -> Load | None:
    """MPI_Win_get_group hands the window's communicator to the function that makes the group."""

    def handed(handle: Value) -> Iterator[Load]:
        for step in walker.steps("PMPI_Win_get_group", handle):
            match step:
                case Calls(Value(Load() as found, 0)):
                    yield found

    # What is the same for another window, such as a lock's address from the GOT, is no part of this one.
    shared = set(handed(Value(None, window.offset + 1)))
    return next((each for each in handed(window) if each not in shared), None)


def _mpich_topology(walker: Walker, layout: MpiLayout) -> None:
    """A topology is an attribute of its communicator. MPI_Topo_test compares each attribute's key with a variable."""
    for step in walker.steps("PMPI_Topo_test", Value(None, _DIRECT | _COMM)):
        match step:
            case Compares(
                Value(Load(Value(Load(Value(Load(Value(Load(), at)), 8)), 0)), 0), Value(Load(Value(symbol, key)), 0)
            ) if symbol == FILE and 0 < at < _MAX_OBJECT_BYTES:
                layout.values["topology_at"], layout.addresses["topology_key"] = at, key
                return


def _at(answer: Load | Equals | None) -> int:
    """A field's offset, from how a getter reads it in the first object of a pool's first block."""
    found = _in_first_block(answer.address) if isinstance(answer, Load) else None
    return found[2] if found and 0 < found[2] < _MAX_OBJECT_BYTES else 0


def _mpich_pool(getter: Callable[[Value], Load | Equals | None], kind: int, pool: str, layout: MpiLayout) -> int:
    """Adds the pool that a getter looks in to the layout. Returns the offset of the field that it gets, or 0."""
    in_block, first, second = (getter(Value(None, handle | kind)) for handle in (_INDIRECT, _DIRECT, _DIRECT + 1))
    at = _at(in_block)
    match first:  # The further blocks may be out of reach. The first few objects can still be read.
        case Load(Value(Load(Value(symbol, _)), offset)) if not in_block and symbol == FILE and offset > 0:
            at = offset
    if not at or not isinstance(first, Load) or not isinstance(second, Load):
        return 0
    stride = second.address.offset - first.address.offset
    if first.address.symbol != second.address.symbol or not at < stride < _MAX_OBJECT_BYTES:
        return 0
    layout.values[f"{pool}.stride"] = stride
    if isinstance(in_block, Load) and (found := _in_first_block(in_block.address)):
        layout.addresses[f"{pool}.blocks"] = found[0]
        if found[1]:
            layout.values[f"{pool}.blocks_at"] = found[1]

    # A built-in datatype has its size in its handle.
    builtin = getter(Value(None, _BUILTIN | kind)) if kind == _COMM else None
    for array, answer in (("direct", first), ("builtin", builtin)):
        match answer:
            case Load(Value(symbol, address)) if symbol == FILE:
                layout.addresses[f"{pool}.{array}"] = address - at
            case Load(Value(Load(Value(symbol, address)), offset)) if symbol == FILE and offset == at:
                layout.addresses[f"{pool}.{array}"] = address
                layout.values[f"{pool}.{array}_in_got"] = 1
    return at
