"""The compiled programs, loaded into the kernel as each kind of link needs them."""

import json
import os
import re
import struct
import threading
from collections import ChainMap
from collections.abc import Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from ebpf_trace.cache import Shelf
from ebpf_trace.errors import TraceError
from ebpf_trace.kernel import bpf, bytecode
from ebpf_trace.kernel.bpf import AttachType, MapType, ProgramType
from ebpf_trace.kernel.compiled import key_of
from ebpf_trace.kernel.compiler import compile_readers
from ebpf_trace.kernel.constants import MapId
from ebpf_trace.kernel.maps import Maps

_SHELF = Shelf("needs", 256 << 10)
_NEVER_FORESEEN = ("read_launch", "read_marker", "read_labels")
"""Loading one makes its cache of names, so a wrong guess would take up to 12 MB of the kernel's memory."""


class Programs:
    """A program is loaded for one attach type, and can tail-call only its like. So each type gets its own copies."""

    def __init__(self, code: Mapping[str, bytes], maps: Maps) -> None:
        self._code = dict(code)
        self._maps = maps
        self._readers = [name for name in code if name.startswith("read_")]
        self._wanted_readers: set[str] = set()
        self._loaded: dict[tuple[str, AttachType], int] = {}
        self._reading: set[AttachType] = set()
        self._foreseen: dict[tuple[str, AttachType], Future[int]] = {}
        self._purpose = b""
        self._last_needed: list[Any] = []
        self._open = threading.Lock()
        self._reader_tables: dict[AttachType, int] = {}
        self.stack_bytes: dict[str, int] = {}
        """Each loaded program's stack frame, as the verifier measured it."""
        thread_ends = self.get("thread_ends", AttachType.NONE, ProgramType.RAW_TRACEPOINT)
        self._tracepoints = [bpf.attach_tracepoint(thread_ends, f"sched_process_{end}") for end in ("exit", "exec")]
        self._find_caller = self.get("find_caller", AttachType.NONE, ProgramType.RAW_TRACEPOINT)

    def find_caller(self, thread_index: int, level: int) -> None:
        """Fills in `found_caller` in a frame of a thread that is alive."""
        with self._open:
            if self._loaded:
                bpf.run_program(self._find_caller, thread_index, level)

    def foresee(self, purpose: str) -> None:
        """Has the verifier start on the programs that the last run with this purpose needed. Each takes up to 30 ms."""
        self._purpose = key_of([ascii(purpose)])
        self._last_needed = json.loads(_SHELF.find(self._purpose) or b"[]")
        verifier = ThreadPoolExecutor(1, "verify")
        for name, number in reversed(self._last_needed):  # `get` starts at the other end.
            if name in self._code and (name, attach := AttachType(number)) not in self._loaded:
                self._foreseen[name, attach] = verifier.submit(self._load, name, attach, self._table(attach))
        verifier.shutdown(wait=False)

    def save_needs(self) -> None:
        """For the next run's `foresee`."""
        needed = [list(key) for key in self._loaded if key[0] not in _NEVER_FORESEEN]
        if self._purpose and needed != self._last_needed:
            _SHELF.store(self._purpose, json.dumps(needed).encode())

    def get(self, name: str, attach: AttachType, kind: ProgramType = ProgramType.PROBE) -> int:
        if (name, attach) not in self._loaded:
            foreseen = self._foreseen.pop((name, attach), None)
            if foreseen and not foreseen.cancel():
                program = foreseen.result()
            else:
                program = self._load(name, attach, self._table(attach), kind)
            self._loaded[name, attach] = program
            if name == "probe":
                # Readers are numbered from 1. Number 0 is the probe itself: see RUN_AGAIN in probes/leave.h.
                bpf.update(self._table(attach), bytes(4), struct.pack("=I", program))
        return self._loaded[name, attach]

    def _table(self, attach: AttachType) -> int:
        if attach not in self._reader_tables:
            self._reader_tables[attach] = bpf.create_map("readers", MapType.PROG_ARRAY, 4, 4, 256)
        return self._reader_tables[attach]

    def _load(self, name: str, attach: AttachType, readers: int, kind: ProgramType = ProgramType.PROBE) -> int:
        """Any thread may call it."""
        code = bytecode.link(self._code[name], ChainMap({MapId.READERS: readers}, self._maps.fds))
        try:
            program, statistics = bpf.load_program(name, code, kind, attach)
        except OSError as error:
            reason = " ".join(str(error.strerror).splitlines()[-4:])
            raise TraceError(f"the kernel refused the program {name}: {reason}", "Run `ebpf-trace doctor`.") from error
        if depth := re.search(r"stack depth (?:max )?(\d+)", statistics):
            self.stack_bytes[name] = int(depth[1])
        return program

    def reader(self, name: str) -> int:
        """A reader's number. Verifying takes time, so a reader is loaded only once it is asked for."""
        program = f"read_{name}"
        if program not in self._code:
            self._code |= compile_readers([name], timeline=self._maps.timeline is not None)
            self._readers.append(program)
        if program not in self._wanted_readers:
            self._wanted_readers.add(program)
            for attach in self._reading:
                self._install(program, attach)
        return self._readers.index(program) + 1

    def install_readers(self, attach: AttachType, points: Iterable[int]) -> None:
        """Call it before these probe points get a link of this type. A type whose points read nothing gets none."""
        if attach not in self._reading and any(self._maps.points[point].reader for point in points):
            for reader in self._wanted_readers:
                self._install(reader, attach)
            self._reading.add(attach)

    def _install(self, reader: str, attach: AttachType) -> None:
        number = struct.pack("=I", self._readers.index(reader) + 1)
        bpf.update(self._table(attach), number, struct.pack("=I", self.get(reader, attach)))

    def close(self) -> None:
        with self._open:
            loaded, self._loaded = self._loaded, {}
        unused = [each.result() for each in self._foreseen.values() if not (each.cancel() or each.exception())]
        for fd in (*self._tracepoints, *loaded.values(), *unused, *self._reader_tables.values()):
            os.close(fd)
