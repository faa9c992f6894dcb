"""The smallest ELF file that holds some code, for machines and faults that no installed toolchain produces."""

import struct

CODE_ADDRESS = 0x1000


def tiny_elf(code: bytes, machine: int = 62, symbols: bytes = b"", names: bytes = b"\0") -> bytes:
    code_offset = 64 + 56
    symbols_offset = code_offset + len(code)
    names_offset = symbols_offset + len(symbols)
    sections_offset = names_offset + len(names)
    return b"".join(
        (
            struct.pack(
                "<16sHHIQQQI6H", b"\x7fELF\2\1\1", 3, machine, 1, 0, 64, sections_offset, 0, 64, 56, 1, 64, 3, 0
            ),
            struct.pack("<II6Q", 1, 5, code_offset, CODE_ADDRESS, CODE_ADDRESS, len(code), len(code), 1),
            code,
            symbols,
            names,
            bytes(64),
            struct.pack("<II4QIIQQ", 0, 2, 0, 0, symbols_offset, len(symbols), 2, 0, 8, 24),
            struct.pack("<II4QIIQQ", 0, 3, 0, 0, names_offset, len(names), 0, 0, 1, 0),
        )
    )


def function_symbol(name_offset: int, address: int = CODE_ADDRESS) -> bytes:
    return struct.pack("<IBBHQQ", name_offset, 0x12, 0, 1, address, 1)


def defining(names, code=b"\x55\x5d\xc3"):
    """A library in which each name is a function with that code. It can be mapped, but not loaded."""
    strings, symbols = bytearray(1), bytearray()
    for place, name in enumerate(names):
        symbols += function_symbol(len(strings), CODE_ADDRESS + place * len(code))
        strings += name.encode() + b"\0"
    return tiny_elf(code * len(names), symbols=bytes(symbols), names=bytes(strings))
