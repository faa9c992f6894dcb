"""The file in which a job's ranks keep their own clock. programs/plant.h has its other side."""

import ctypes
import mmap
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

MAX_STEPS = 16384
MAX_RANKS = 16


def _numbers(*names: str) -> list[tuple[str, type]]:
    return [(name, ctypes.c_int64) for name in names]


class Step(ctypes.Structure):
    _fields_ = _numbers("work_ns", "planted_ns", "ended_ns")


class Rank(ctypes.Structure):
    """`hung` is 1 once the rank is at the planted hang, and -1 if it got past it."""

    _fields_ = (*_numbers("pid", "hung", "tail_ns", "steps"), ("step", Step * MAX_STEPS))


class Board(ctypes.Structure):
    _fields_ = (*_numbers("cue", "origin"), ("rank", Rank * MAX_RANKS))


@contextmanager
def new_board() -> Iterator[tuple[Board, Path]]:
    """Yields a board and its path, in a new folder. That is in memory, so that a rank never waits for a disk there."""
    with (
        tempfile.TemporaryDirectory(dir="/dev/shm", prefix="ebpf-trace-verdicts-") as folder,
        open(Path(folder) / "board", "w+b") as file,
    ):
        file.truncate(ctypes.sizeof(Board))
        board = Board.from_buffer(mmap.mmap(file.fileno(), 0))
        board.origin = -1
        yield board, Path(file.name)
