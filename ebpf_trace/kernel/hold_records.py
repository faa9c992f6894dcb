"""The records and constants of probes/holds.h, which explains them."""

from ctypes import Structure
from enum import IntEnum
from typing import Annotated

from ebpf_trace.kernel.c_types import U8, U64, defines, enum, struct

DULL_SLOTS = 16384
MAX_WATCHED = 64
STOP_AT_UNLOAD = 1

defines(globals())


@enum("SITE")
class LoaderSite(IntEnum):
    HOOK = 0
    MAP = 1
    UNMAP = 2


@struct("hold")
class HoldRecord(Structure):
    held: U64
    signalled: U64
    code_pages: U64
    unloads: U64
    sees_maps: U8
    vacated: U8
    is_due: U8


@struct("hold_filter")
class HoldFilter(Structure):
    on: U64
    watched: Annotated[list[U64], MAX_WATCHED]


@struct("dull_files")
class DullTable(Structure):
    slots: Annotated[list[U64], DULL_SLOTS]
