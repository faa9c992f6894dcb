"""Symbols as the programmer wrote them. The C++ demangler is native code, so only a confined child runs it."""

import ctypes
import re

_FORTRAN_MODULE = re.compile(r"__(\w+?)_MOD_(\w+)")

try:
    _cxa_demangle = ctypes.CFUNCTYPE(ctypes.c_char_p, ctypes.c_char_p, *[ctypes.c_void_p] * 3)(
        ("__cxa_demangle", ctypes.CDLL("libstdc++.so.6"))
    )
except OSError:
    _cxa_demangle = None  # type: ignore[assignment]


def demangle(symbol: str) -> str:
    if procedure := _FORTRAN_MODULE.fullmatch(symbol):
        return "::".join(procedure.groups())
    if symbol.startswith("_Z") and _cxa_demangle and (name := _cxa_demangle(symbol.encode(), None, None, None)):
        return str(name.decode(errors="backslashreplace"))
    return symbol
