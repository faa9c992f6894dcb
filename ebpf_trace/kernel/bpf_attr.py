"""The members of `union bpf_attr` that we use, with the field names of linux/bpf.h.

Each structure ends at the last field that we set, and the kernel takes the rest as zero.
"""

import ctypes
from typing import Annotated

from ebpf_trace.linux.syscall import I32, U32, U64, Data, structure

NAME_BYTES = 16
Name = Annotated[bytes, ctypes.c_char * NAME_BYTES]


@structure
class MapCreate(ctypes.Structure):
    map_type: U32
    key_size: U32
    value_size: U32
    max_entries: U32 = 0
    map_flags: U32
    inner_map_fd: U32 = 0
    numa_node: U32 = 0
    map_name: Name
    map_ifindex: U32 = 0
    btf_fd: U32 = 0
    btf_key_type_id: U32 = 0
    btf_value_type_id: U32 = 0


@structure
class MapLookup(ctypes.Structure):
    map_fd: U32
    key: Data
    value: U64
    """The address that the kernel writes the value to."""


@structure
class MapChange(ctypes.Structure):
    """For updating and deleting."""

    map_fd: U32
    key: Data
    value: Data = None


@structure
class MapBatch(ctypes.Structure):
    in_batch: U64 = 0
    """The address of the cursor to go on from, or 0 to start."""
    out_batch: U64
    keys: U64
    values: U64
    count: U32 = 0
    """The room in `keys` and `values`. The kernel replaces it with the number of entries that it wrote."""
    map_fd: U32


@structure
class ProgramLoad(ctypes.Structure):
    prog_type: U32
    insn_cnt: U32
    insns: Data
    license: Data
    log_level: U32
    log_size: U32
    log_buf: U64
    kern_version: U32 = 0
    prog_flags: U32 = 0
    prog_name: Name
    prog_ifindex: U32 = 0
    expected_attach_type: U32
    prog_btf_fd: U32 = 0
    func_info_rec_size: U32 = 0
    func_info: U64 = 0
    func_info_cnt: U32 = 0
    line_info_rec_size: U32 = 0
    line_info: U64 = 0
    line_info_cnt: U32 = 0
    attach_btf_id: U32


@structure
class ProgramRun(ctypes.Structure):
    prog_fd: U32
    retval: U32 = 0
    data_size_in: U32 = 0
    data_size_out: U32 = 0
    data_in: U64 = 0
    data_out: U64 = 0
    repeat: U32 = 0
    duration: U32 = 0
    ctx_size_in: U32
    ctx_size_out: U32 = 0
    ctx_in: Data
    ctx_out: U64 = 0
    flags: U32 = 0
    cpu: U32 = 0


@structure
class RawTracepoint(ctypes.Structure):
    name: Data
    prog_fd: U32


@structure
class IterCreate(ctypes.Structure):
    link_fd: U32


@structure
class BtfLoad(ctypes.Structure):
    btf: Data
    btf_log_buf: U64 = 0
    btf_size: U32


@structure
class PerfEventLink(ctypes.Structure):
    prog_fd: U32
    target_fd: U32
    attach_type: U32
    flags: U32 = 0
    bpf_cookie: U64


@structure
class UprobeMultiLink(ctypes.Structure):
    prog_fd: U32
    target_fd: U32 = 0
    attach_type: U32
    flags: U32 = 0
    path: Data
    offsets: Data
    ref_ctr_offsets: Data = None
    cookies: Data
    cnt: U32
    uprobe_flags: U32
    """The header's `uprobe_multi.flags`. 1 asks for return probes."""
    pid: I32
