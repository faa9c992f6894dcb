"""The bpf and perf_event_open system calls. Each returns a descriptor or raises OSError."""

import ctypes
import errno
import os
import platform
import struct
from array import array
from collections.abc import Iterator, Sequence
from enum import IntEnum
from pathlib import Path
from typing import Any

_libc = ctypes.CDLL(None, use_errno=True)
_libc.syscall.restype = ctypes.c_long
_libc.syscall.argtypes = [ctypes.c_long] * 6
_SYS_BPF, _SYS_PERF_EVENT_OPEN = (280, 241) if platform.machine() == "aarch64" else (321, 298)

NO_PREALLOC = 1
MMAPABLE = 1 << 10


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
    LINK_CREATE = 28


class MapType(IntEnum):
    HASH = 1
    ARRAY = 2
    PROG_ARRAY = 3
    LRU_HASH = 9
    QUEUE = 22
    RINGBUF = 27
    TASK_STORAGE = 29


class ProgramType(IntEnum):
    PROBE = 2
    RAW_TRACEPOINT = 17


class AttachType(IntEnum):
    NONE = 0
    PERF_EVENT = 41
    UPROBE_MULTI = 48
    UPROBE_SESSION = 57


def _syscall(number: int, *arguments: int) -> int:
    result: int = _libc.syscall(number, *arguments, *[0] * (5 - len(arguments)))
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    return result


def _buffer(content: bytes | int) -> "ctypes.Array[ctypes.c_char]":
    return ctypes.create_string_buffer(content)


def _attributes(layout: str, *fields: Any) -> "ctypes.Array[ctypes.c_char]":
    """Packs a bpf_attr. A ctypes value goes in as its address, so the caller keeps it alive."""
    values = [field if isinstance(field, int | bytes) else ctypes.addressof(field) for field in fields]
    return _buffer(struct.pack("=" + layout, *values))


def _bpf(command: _Command, layout: str, *fields: Any) -> int:
    attributes = _attributes(layout, *fields)
    return _syscall(_SYS_BPF, command, ctypes.addressof(attributes), len(attributes) - 1)


def create_map(name: str, kind: MapType, key_size: int, value_size: int, entries: int, flags: int = 0) -> int:
    return _bpf(_Command.MAP_CREATE, "IIIII8x16s", kind, key_size, value_size, entries, flags, name.encode()[:15])


def create_task_storage(name: str, value_size: int) -> int:
    """The kernel wants BTF for this map, so its key is described as an int and its value as an array of them."""
    types = struct.pack("=4I", 1, 1 << 24, 4, 1 << 24 | 32) + struct.pack("=6I", 0, 3 << 24, 0, 1, 1, value_size // 4)
    names = b"\0int\0"
    blob = struct.pack("=HBB5I", 0xEB9F, 1, 0, 24, 0, len(types), len(types), len(names)) + types + names
    btf = _bpf(_Command.BTF_LOAD, "QQI", _buffer(blob), 0, len(blob))
    try:
        shape = (MapType.TASK_STORAGE, 4, value_size, 0, NO_PREALLOC)
        return _bpf(_Command.MAP_CREATE, "IIIII8x16s4xIII", *shape, name.encode()[:15], btf, 1, 2)
    finally:
        os.close(btf)


def lookup(fd: int, key: bytes, size: int) -> bytes | None:
    value = _buffer(size)
    try:
        _bpf(_Command.MAP_LOOKUP, "I4xQQ", fd, _buffer(key), value)
    except FileNotFoundError:
        return None
    return value.raw


def update(fd: int, key: bytes | None, value: bytes) -> None:
    """Without a key, pushes to a queue."""
    _bpf(_Command.MAP_UPDATE, "I4xQQ", fd, 0 if key is None else _buffer(key), _buffer(value))


def delete(fd: int, key: bytes) -> None:
    _bpf(_Command.MAP_DELETE, "I4xQ", fd, _buffer(key))


def items(fd: int, key_size: int, value_size: int) -> Iterator[tuple[bytes, bytes]]:
    """A hash map's content in batches, each as its keys end to end and its values end to end."""
    batch = 2048
    keys, values, cursor = _buffer(batch * key_size), _buffer(batch * value_size), ctypes.c_uint64()
    start: Any = 0
    more = True
    while more:
        attributes = _attributes("QQQQII", start, cursor, keys, values, batch, fd)
        try:
            _syscall(_SYS_BPF, _Command.MAP_LOOKUP_BATCH, ctypes.addressof(attributes), len(attributes) - 1)
        except FileNotFoundError:
            more = False
        (count,) = struct.unpack_from("=I", attributes, 32)
        yield ctypes.string_at(keys, count * key_size), ctypes.string_at(values, count * value_size)
        start = cursor


def load_program(name: str, code: bytes, kind: ProgramType, attach: AttachType = AttachType.NONE) -> tuple[int, str]:
    """Also returns the verifier's statistics. On a refusal, the error's text is the end of the verifier's log."""
    instructions, licence = _buffer(code), _buffer(b"GPL")

    def attempt(level: int, log: Any) -> int:
        fields = (kind, len(code) // 8, instructions, licence, level, len(log), log, name.encode()[:15], attach)
        while True:
            try:
                return _bpf(_Command.PROG_LOAD, "IIQQIIQ8x16s4xI", *fields)
            except BlockingIOError:  # The verifier gives up when a signal arrives.
                continue

    log = _buffer(4096)
    try:
        return attempt(4, log), log.value.decode()
    except OSError as error:
        if error.errno == errno.EPERM:
            raise
        log = _buffer(1 << 24)
        try:
            return attempt(1, log), ""
        except OSError:
            raise OSError(error.errno, log.value[-2000:].decode(errors="replace") or error.strerror) from None


def attach_tracepoint(program: int, name: str) -> int:
    return _bpf(_Command.RAW_TRACEPOINT_OPEN, "QI", _buffer(name.encode()), program)


def run_program(program: int, *arguments: int) -> None:
    """Runs a raw tracepoint's program once, here and now."""
    _bpf(_Command.PROG_RUN, "I36xI4xQ", program, 8 * len(arguments), _buffer(array("Q", arguments).tobytes()))


def _path_of(file: int) -> Any:
    return _buffer(f"/proc/self/fd/{file}".encode())


def attach_uprobes(
    program: int, attach: AttachType, file: int, places: Sequence[tuple[int, int]], pid: int, at_return: bool = False
) -> int:
    """One link on many (offset, cookie) places of a file. PID 0 is every process."""
    offsets, cookies = (_buffer(array("Q", column).tobytes()) for column in zip(*places, strict=True))
    fields = (program, attach, _path_of(file), offsets, 0, cookies, len(places), at_return, pid)
    return _bpf(_Command.LINK_CREATE, "I4xI4xQQQQIIi", *fields)


def attach_uprobe_event(program: int, file: int, offset: int, cookie: int, pid: int, at_return: bool = False) -> int:
    """One link on one place, through a perf event, which the link keeps alive. PID 0 is every process."""
    source = int(Path("/sys/bus/event_source/devices/uprobe/type").read_text())
    path = _path_of(file)
    attributes = _attributes("IIQ40xQQ56x", source, 128, at_return, path, offset)
    close_on_exec = 8
    # An event for every process needs a CPU, yet its program runs on all of them.
    scope = (pid, -1) if pid else (-1, 0)
    event = _syscall(_SYS_PERF_EVENT_OPEN, ctypes.addressof(attributes), *scope, -1, close_on_exec)
    try:
        return _bpf(_Command.LINK_CREATE, "IIIIQ", program, event, AttachType.PERF_EVENT, 0, cookie)
    finally:
        os.close(event)
