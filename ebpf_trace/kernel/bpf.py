"""The bpf system call. A function that makes a map, a program or a link returns its descriptor. All raise OSError."""

import ctypes
import errno
import os
import struct
from array import array
from collections.abc import Iterator, Sequence
from enum import IntEnum

from ebpf_trace.kernel import bpf_attr
from ebpf_trace.linux import perf
from ebpf_trace.linux.syscall import BPF, syscall

NO_PREALLOC = 1
MMAPABLE = 1 << 10

_LOG_ERRORS, _LOG_STATISTICS = 1, 4
_BATCH_BYTES = 1 << 17
_LONGEST_BUCKET = 16
"""A batch must hold a whole bucket of a hash map."""


class _Command(IntEnum):
    MAP_CREATE = 0
    MAP_LOOKUP = 1
    MAP_UPDATE = 2
    MAP_DELETE = 3
    PROG_LOAD = 5
    PROG_RUN = 10
    RAW_TRACEPOINT_OPEN = 17
    BTF_LOAD = 18
    MAP_LOOKUP_BATCH = 24
    MAP_TAKE_BATCH = 25
    LINK_CREATE = 28
    ITER_CREATE = 33


class MapType(IntEnum):
    HASH = 1
    ARRAY = 2
    PROG_ARRAY = 3
    PERCPU_ARRAY = 6
    LRU_HASH = 9
    ARRAY_OF_MAPS = 12
    QUEUE = 22
    RINGBUF = 27
    TASK_STORAGE = 29


class ProgramType(IntEnum):
    PROBE = 2
    PERF_EVENT = 7
    RAW_TRACEPOINT = 17
    TRACING = 26


class AttachType(IntEnum):
    NONE = 0
    ITERATOR = 28
    PERF_EVENT = 41
    UPROBE_MULTI = 48
    UPROBE_SESSION = 57


def _bpf(command: _Command, attributes: ctypes.Structure) -> int:
    return syscall(BPF, command, ctypes.addressof(attributes), ctypes.sizeof(attributes))


def _object_name(name: str) -> bytes:
    return name.encode()[: bpf_attr.NAME_BYTES - 1]


def _words(values: Sequence[int]) -> bytes:
    return array("Q", values).tobytes()


def _path_of(file: int) -> bytes:
    return f"/proc/self/fd/{file}".encode()


def create_map(
    name: str, kind: MapType, key_size: int, value_size: int, entries: int, flags: int = 0, inner: int = 0
) -> int:
    """`inner` is a map like those that a map of maps is to hold."""
    attributes = bpf_attr.MapCreate(
        map_type=kind,
        key_size=key_size,
        value_size=value_size,
        max_entries=entries,
        map_flags=flags,
        inner_map_fd=inner,
        map_name=_object_name(name),
    )
    return _bpf(_Command.MAP_CREATE, attributes)


def create_task_storage(name: str, value_size: int) -> int:
    """The kernel requires BTF for this kind of map. We describe the key as an int, and the value as an int array."""
    int_id, array_id = 1, 2
    int_type = struct.pack("=4I", 1, 1 << 24, 4, 1 << 24 | 32)  # name, kind, size, and 32 signed bits
    array_type = struct.pack("=6I", 0, 3 << 24, 0, int_id, int_id, value_size // 4)  # then element, index and length
    types, names = int_type + array_type, b"\0int\0"
    blob = struct.pack("=HBB5I", 0xEB9F, 1, 0, 24, 0, len(types), len(types), len(names)) + types + names
    btf = _bpf(_Command.BTF_LOAD, bpf_attr.BtfLoad(btf=blob, btf_size=len(blob)))
    try:
        attributes = bpf_attr.MapCreate(
            map_type=MapType.TASK_STORAGE,
            key_size=4,
            value_size=value_size,
            map_flags=NO_PREALLOC,
            map_name=_object_name(name),
            btf_fd=btf,
            btf_key_type_id=int_id,
            btf_value_type_id=array_id,
        )
        return _bpf(_Command.MAP_CREATE, attributes)
    finally:
        os.close(btf)


def lookup(fd: int, key: bytes, size: int) -> bytes | None:
    """Returns the key's value, which has `size` bytes, or None if the map does not have the key."""
    value = ctypes.create_string_buffer(size)
    try:
        _bpf(_Command.MAP_LOOKUP, bpf_attr.MapLookup(map_fd=fd, key=key, value=ctypes.addressof(value)))
    except FileNotFoundError:
        return None
    return value.raw


def update(fd: int, key: bytes | None, value: bytes) -> None:
    """Sets a key's value. Without a key, it pushes the value onto a queue."""
    _bpf(_Command.MAP_UPDATE, bpf_attr.MapChange(map_fd=fd, key=key, value=value))


def delete(fd: int, key: bytes) -> None:
    _bpf(_Command.MAP_DELETE, bpf_attr.MapChange(map_fd=fd, key=key))


def items(fd: int, key_size: int, value_size: int, take: bool = False) -> Iterator[tuple[bytes, bytes]]:
    """Yields a hash map's content in batches. A batch is a pair: its keys end to end, and its values end to end.

    With `take`, the entries are deleted too.
    """
    batch = max(min(2048, _BATCH_BYTES // value_size), _LONGEST_BUCKET)
    keys, values = ctypes.create_string_buffer(batch * key_size), ctypes.create_string_buffer(batch * value_size)
    cursor = ctypes.c_uint64()
    attributes = bpf_attr.MapBatch(
        out_batch=ctypes.addressof(cursor), keys=ctypes.addressof(keys), values=ctypes.addressof(values), map_fd=fd
    )
    more = True
    while more:
        attributes.count = batch
        try:
            _bpf(_Command.MAP_TAKE_BATCH if take else _Command.MAP_LOOKUP_BATCH, attributes)
        except FileNotFoundError:  # This batch is the last.
            more = False
        count = attributes.count
        yield ctypes.string_at(keys, count * key_size), ctypes.string_at(values, count * value_size)
        attributes.in_batch = attributes.out_batch


def load_program(
    name: str, code: bytes, kind: ProgramType, attach: AttachType = AttachType.NONE, target: int = 0
) -> tuple[int, str]:
    """Returns the program's descriptor and the verifier's statistics.

    `target` is the BTF ID of an iterator. If the verifier refuses the program, the error's text is the end of its log.
    """

    def attempt(log_level: int, log: "ctypes.Array[ctypes.c_char]") -> int:
        attributes = bpf_attr.ProgramLoad(
            prog_type=kind,
            insn_cnt=len(code) // 8,
            insns=code,
            license=b"GPL",
            log_level=log_level,
            log_size=len(log),
            log_buf=ctypes.addressof(log),
            prog_name=_object_name(name),
            expected_attach_type=attach,
            attach_btf_id=target,
        )
        while True:
            try:
                return _bpf(_Command.PROG_LOAD, attributes)
            except BlockingIOError:  # The verifier gives up when a signal arrives.
                continue

    log = ctypes.create_string_buffer(4096)
    try:
        return attempt(_LOG_STATISTICS, log), log.value.decode()
    except OSError as error:
        if error.errno == errno.EPERM:
            raise
        log = ctypes.create_string_buffer(1 << 24)
        try:
            return attempt(_LOG_ERRORS, log), ""
        except OSError:
            raise OSError(error.errno, log.value[-2000:].decode(errors="replace") or error.strerror) from None


def attach_tracepoint(program: int, name: str) -> int:
    return _bpf(_Command.RAW_TRACEPOINT_OPEN, bpf_attr.RawTracepoint(name=name.encode(), prog_fd=program))


def attach_iterator(program: int) -> int:
    attributes = bpf_attr.PerfEventLink(prog_fd=program, target_fd=0, attach_type=AttachType.ITERATOR, bpf_cookie=0)
    return _bpf(_Command.LINK_CREATE, attributes)


def iterate(link: int) -> bytes:
    """Runs an iterator's program over all its objects, and returns what the program wrote."""
    with open(_bpf(_Command.ITER_CREATE, bpf_attr.IterCreate(link_fd=link)), "rb", buffering=0) as output:
        return output.readall()


def run_program(program: int, *arguments: int, cpu: int | None = None) -> None:
    """Runs a raw tracepoint's program once: on the calling thread, or in an interrupt on `cpu`."""
    context = _words(arguments)
    run = bpf_attr.ProgramRun(prog_fd=program, ctx_size_in=len(context), ctx_in=context)
    run.flags, run.cpu = cpu is not None, cpu or 0
    _bpf(_Command.PROG_RUN, run)


def attach_uprobes(
    program: int, attach: AttachType, file: int, places: Sequence[tuple[int, int]], pid: int, at_return: bool = False
) -> int:
    """Makes one link on many probe points of a file. Each is an offset and a cookie. PID 0 is every process."""
    offsets, cookies = zip(*places, strict=True)
    attributes = bpf_attr.UprobeMultiLink(
        prog_fd=program,
        attach_type=attach,
        path=_path_of(file),
        offsets=_words(offsets),
        cookies=_words(cookies),
        cnt=len(places),
        uprobe_flags=at_return,
        pid=pid,
    )
    return _bpf(_Command.LINK_CREATE, attributes)


def attach_uprobe_event(program: int, file: int, offset: int, cookie: int, pid: int, at_return: bool = False) -> int:
    """Makes one link on one probe point, through a perf event that the link keeps alive. PID 0 is every process."""
    return attach_event(program, perf.open_uprobe(_path_of(file), offset, at_return, pid), cookie)


def attach_event(program: int, event: int, cookie: int) -> int:
    """Makes a link on a perf event, and closes the event's descriptor. The link keeps the event alive."""
    try:
        attributes = bpf_attr.PerfEventLink(
            prog_fd=program, target_fd=event, attach_type=AttachType.PERF_EVENT, bpf_cookie=cookie
        )
        return _bpf(_Command.LINK_CREATE, attributes)
    finally:
        os.close(event)
