"""Compiles C with BCC, in a process of its own: BCC serves only the system's Python, and holds 115 MB of LLVM.

Reads {"source", "flags", "programs"} as JSON on stdin, and writes where BCC is and each program's instructions as
hex. It imports nothing of ours, and runs on Python 3.9.
"""

from __future__ import annotations

import ctypes
import ctypes.util
import json
import os
import struct
import sys

NO_BCC = 3
NO_LIBBPF = 4


def group_leader_offset() -> int:
    """Where struct task_struct keeps group_leader, by the running kernel's BTF."""
    name = ctypes.util.find_library("bpf")
    if not name:
        sys.exit(NO_LIBBPF)
    libbpf = ctypes.CDLL(name)
    libbpf.btf__parse_raw.restype = libbpf.btf__type_by_id.restype = ctypes.c_void_p
    libbpf.btf__name_by_offset.restype = ctypes.c_char_p
    btf = ctypes.c_void_p(libbpf.btf__parse_raw(b"/sys/kernel/btf/vmlinux"))
    if not btf:
        sys.exit("libbpf cannot read this kernel's BTF")
    kind_struct = 4
    # The members sit in a nameless inner structure where the kernel's layouts are randomised.
    pending = [(libbpf.btf__find_by_name_kind(btf, b"task_struct", kind_struct), 0)]
    for type_id, base_bits in pending:
        address = libbpf.btf__type_by_id(btf, type_id)
        _, info, _ = struct.unpack("3I", ctypes.string_at(address, 12))
        if info >> 24 & 0x1F != kind_struct:
            continue
        for member, member_type, bits in struct.iter_unpack("3I", ctypes.string_at(address + 12, (info & 0xFFFF) * 12)):
            if not member:
                pending.append((member_type, base_bits + (bits & 0xFFFFFF)))
            elif libbpf.btf__name_by_offset(btf, member) == b"group_leader":
                return int(base_bits + (bits & 0xFFFFFF)) // 8
    sys.exit("this kernel's BTF does not describe task_struct")


def main() -> None:
    try:
        from bcc import BPF
    except ImportError:
        sys.exit(NO_BCC)
    request = json.load(sys.stdin)
    flags = [*request["flags"], f"-DGROUP_LEADER_OFFSET={group_leader_offset()}"]
    module = BPF(text=request["source"].encode(), cflags=flags)
    programs = {name: module.dump_func(name).hex() for name in request["programs"]}
    json.dump({"bcc": sys.modules["bcc"].__file__, "programs": programs}, sys.stdout)
    sys.stdout.flush()
    os._exit(0)  # Tearing LLVM down takes time and achieves nothing.


if __name__ == "__main__":
    main()
