"""The part of `unwind` that runs in the confined child.

libdw is asked for one frame at a time, in the addresses of the file that the frame is in. So each file's unwind
tables are read once, however many ranks map it and wherever they do.
"""

import bisect
import ctypes
import functools
import os
from collections.abc import Iterator, Mapping, Sequence
from ctypes import CFUNCTYPE, POINTER, c_bool, c_int, c_uint, c_uint64, c_void_p
from typing import Any

from ebpf_trace.binaries.dwarf import libdw
from ebpf_trace.binaries.dwarf.unwind import PRESERVED, REGISTERS, Code, Frame, Stack

_MAX_FRAMES = 512
_THREAD = 1
_GO_ON, _STOP = 0, 1
_NUMBERS = {name: number for number, name in enumerate(REGISTERS)}

_NextThread = CFUNCTYPE(c_int, c_void_p, c_void_p, c_void_p)
_Read = CFUNCTYPE(c_bool, c_void_p, c_uint64, POINTER(c_uint64), c_void_p)
_SetRegisters = CFUNCTYPE(c_bool, c_void_p, c_void_p)
_OnFrame = CFUNCTYPE(c_int, c_void_p, c_void_p)


class _ThreadCallbacks(ctypes.Structure):
    """Dwfl_Thread_Callbacks."""

    _fields_ = (
        ("next_thread", _NextThread),
        ("get_thread", c_void_p),
        ("memory_read", _Read),
        ("set_initial_registers", _SetRegisters),
        ("detach", c_void_p),
        ("thread_detach", c_void_p),
    )


_attach = libdw.function("dwfl_attach_state", c_bool, c_void_p, c_void_p, c_int, POINTER(_ThreadCallbacks), c_void_p)
_walk = libdw.function("dwfl_getthread_frames", c_int, c_void_p, c_int, _OnFrame, c_void_p)
_set = libdw.function("dwfl_thread_state_registers", c_bool, c_void_p, c_int, c_uint, POINTER(c_uint64))
_get = libdw.function("dwfl_frame_reg", c_int, c_void_p, c_uint, POINTER(c_uint64))
_get_pc = libdw.function("dwfl_frame_pc", c_bool, c_void_p, POINTER(c_uint64), c_void_p)


class _Stepper:
    """Finds the caller of a frame whose code is in one file."""

    def __init__(self, fd: int, path: str) -> None:
        self._callbacks = _ThreadCallbacks(
            next_thread=_NextThread(lambda *_: _THREAD),
            memory_read=_Read(self._read),
            set_initial_registers=_SetRegisters(self._set_registers),
        )
        self._visitor = _OnFrame(self._visit)
        self._session = libdw.begin()
        libdw.report(self._session, fd, path, 0)
        libdw.report_end(self._session, None, None)
        _attach(self._session, None, _THREAD, self._callbacks, None)

    def step(self, registers: dict[str, int], base: int, memory: bytes) -> tuple[dict[str, int], bool]:
        """Returns the caller's registers, empty if there is no caller, and whether libdw met no error.

        `memory` is the copy of the stack, which starts at the address `base`.
        """
        self._registers, self._base, self._memory = registers, base, memory
        self._frames_seen, self._missed = 0, False
        self._caller: dict[str, int] = {}
        status = _walk(self._session, _THREAD, self._visitor, None)
        return self._caller, status >= 0 and not self._missed

    def _set_registers(self, thread: int, _: object) -> bool:
        return all(_set(thread, _NUMBERS[name], 1, c_uint64(value)) for name, value in self._registers.items())

    def _read(self, _session: int, address: int, result: Any, _: object) -> bool:
        at = address - self._base
        if not 0 <= at <= len(self._memory) - 8:
            self._missed = True
            return False
        result[0] = int.from_bytes(self._memory[at : at + 8], "little")
        return True

    def _visit(self, frame: int, _: object) -> int:
        self._frames_seen += 1
        if self._frames_seen == 1:
            return _GO_ON
        value = c_uint64()
        for name in (*PRESERVED, "rsp", "rdx"):
            if _get(frame, _NUMBERS[name], value) == 0:
                self._caller[name] = value.value
        _get_pc(frame, value, None)
        self._caller["rip"] = value.value
        return _STOP


_stepper = functools.cache(_Stepper)


def _unwind(space: Sequence[Code], frame: Frame, memory: bytes) -> Stack:
    frames, base = [frame], frame.sp
    while len(frames) < _MAX_FRAMES:
        index = bisect.bisect(space, frame.inside, key=lambda code: code.start) - 1
        if index < 0 or frame.inside >= space[index].end:
            break
        code = space[index]
        stepper = _stepper(code.fd, code.path)
        registers = frame.registers | {"rip": frame.inside - code.bias}
        caller, sound = stepper.step(registers, base, memory)
        if not caller:
            # libdw also finds no caller for a frame that needs an unknown rbp. So try again with rbp = 0: such a frame
            # then fails on a read, and the thread's true first frame does not.
            return Stack(tuple(frames), sound and stepper.step({"rbp": 0} | registers, base, memory)[1])
        if caller.get("rsp", 0) < frame.sp:
            break
        # Only a signal frame restores rdx. The next frame was then interrupted, so its rip is no return address.
        interrupted = caller.pop("rdx", None) is not None
        # libdw forgets rbx across a function that leaves it alone, and any register that an epilogue has popped.
        caller = {name: registers[name] for name in PRESERVED if name in registers} | caller
        frame = Frame(caller, interrupted)
        frames.append(frame)
    return Stack(tuple(frames))


def answer(request: Mapping[str, Any]) -> Iterator[Stack]:
    spaces = {key: [Code(*code) for code in space] for key, space in request["spaces"].items()}
    for key, frame, offset, size in request["threads"]:
        yield _unwind(spaces[key], Frame(*frame), os.pread(request["memory"], size, offset))
