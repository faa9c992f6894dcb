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
FIELDS = (
    ("task_struct", "group_leader"),
    ("task_struct", "utask"),
    ("uprobe_task", "return_instances"),
    ("return_instance", "stack"),
    ("return_instance", "orig_ret_vaddr"),
    ("return_instance", "next"),
)
"""All that the probes know of the kernel's structures. Each becomes a macro, such as UTASK_OFFSET."""


def kernel_btf() -> tuple[ctypes.CDLL, ctypes.c_void_p]:
    name = ctypes.util.find_library("bpf")
    if not name:
        sys.exit(NO_LIBBPF)
    libbpf = ctypes.CDLL(name)
    libbpf.btf__parse_raw.restype = libbpf.btf__type_by_id.restype = ctypes.c_void_p
    libbpf.btf__name_by_offset.restype = ctypes.c_char_p
    btf = ctypes.c_void_p(libbpf.btf__parse_raw(b"/sys/kernel/btf/vmlinux"))
    if not btf:
        sys.exit("libbpf cannot read this kernel's BTF")
    return libbpf, btf


def offset_of(libbpf: ctypes.CDLL, btf: ctypes.c_void_p, structure: str, field: str) -> int:
    kind_struct = 4
    # The members sit in a nameless inner structure where the kernel's layouts are randomised.
    pending = [(libbpf.btf__find_by_name_kind(btf, structure.encode(), kind_struct), 0)]
    for type_id, base_bits in pending:
        if not (address := libbpf.btf__type_by_id(btf, type_id)):
            break
        _, info, _ = struct.unpack("3I", ctypes.string_at(address, 12))
        if info >> 24 & 0x1F != kind_struct:
            continue
        for member, member_type, bits in struct.iter_unpack("3I", ctypes.string_at(address + 12, (info & 0xFFFF) * 12)):
            if not member:
                pending.append((member_type, base_bits + (bits & 0xFFFFFF)))
            elif libbpf.btf__name_by_offset(btf, member) == field.encode():
                return int(base_bits + (bits & 0xFFFFFF)) // 8
    sys.exit(f"this kernel's BTF does not describe {structure}")


def main() -> None:
    try:
        from bcc import BPF
    except ImportError:
        sys.exit(NO_BCC)
    request = json.load(sys.stdin)
    libbpf, btf = kernel_btf()
    offsets = [f"-D{field.upper()}_OFFSET={offset_of(libbpf, btf, owner, field)}" for owner, field in FIELDS]
    flags = [*request["flags"], *offsets]
    module = BPF(text=request["source"].encode(), cflags=flags)
    programs = {name: module.dump_func(name).hex() for name in request["programs"]}
    json.dump({"bcc": sys.modules["bcc"].__file__, "programs": programs}, sys.stdout)
    sys.stdout.flush()
    os._exit(0)  # Tearing LLVM down takes time and achieves nothing.


if __name__ == "__main__":
    main()
