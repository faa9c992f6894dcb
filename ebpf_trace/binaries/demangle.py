"""Turning C++ and Fortran symbols into the names that the programmer wrote. Importing this loads libstdc++."""

import ctypes
import re
from collections.abc import Iterable

MAX_SYMBOL_CHARS = 1024  # the demangler's own limit, past which it declines
MAX_EXPANDED_CHARS = 16 << 20

_FORTRAN_MODULE = re.compile(r"__(\w+?)_MOD_(\w+)")
_REFERENCE = re.compile(r"(?=(S[0-9A-Z]*_|T\d*_))")
_PACK_EXPANSION = re.compile(r"Dp|sp")
_NAME_START = re.compile(r"_ZZ?(?P<nested>N[rVK]*)?(?P<std>St)?")
_WHOLE_COPY = re.compile(r"(\.(isra|constprop|lto_priv|llvm)\.[0-9]+)+$")
_VARIANT = re.compile(r"(C2|D0|D2)(?=[BEI])")
_LENGTH = re.compile(r"L?([1-9][0-9]{0,3})")
_NUMBER = re.compile(r"[0-9]*([ul]*|x)")
_DEMANGLERS_WORDS = (
    "void wchar_t bool unsigned short long __int128 double __float128 char8_t char16_t char32_t decltype nullptr auto "
    "decimal128 decimal32 decimal64 half _Float bfloat16_t _Complex _Imaginary __vector _Accum _Fract _Sat volatile "
    "restrict noexcept transaction_safe throw std allocator basic_string char_traits basic_istream basic_ostream "
    "basic_iostream operator new delete sizeof alignof co_await typeid static_cast dynamic_cast const_cast "
    "reinterpret_cast anonymous namespace lambda unnamed type parm this true false default arg string literal abi "
    "base deleting clone non-virtual covariant return thunk to TLS init wrapper function for transaction hidden alias "
    "global constructors destructors keyed initializer module friend requires typename template class"
)

_libstdcxx = ctypes.CDLL("libstdc++.so.6")
_cxa_demangle = _libstdcxx["__cxa_demangle"]
_cxa_demangle.argtypes = [ctypes.c_char_p, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p]
_cxa_demangle.restype = ctypes.c_void_p
_free = ctypes.CDLL(None).free
_free.argtypes = [ctypes.c_void_p]
_free.restype = None


def demangle(symbol: str) -> str:
    """The name of a C++ or gfortran symbol. Any other symbol is returned unchanged.

    A symbol that is too large to demangle gives only its namespaces and name, as in `ns::f<...>`.
    """
    if len(symbol) <= MAX_SYMBOL_CHARS and (procedure := _FORTRAN_MODULE.fullmatch(symbol)):
        return "::".join(procedure.groups())
    if not (symbol.startswith("_Z") and symbol.isascii() and symbol.isprintable()):
        return symbol
    if len(symbol) > MAX_SYMBOL_CHARS or _expansion_bound(symbol) > MAX_EXPANDED_CHARS:
        return _leading_name(symbol)
    pointer = _cxa_demangle(symbol.encode(), None, None, None)
    if not pointer:
        return symbol
    name = ctypes.string_at(pointer).decode(errors="backslashreplace")
    _free(pointer)
    return name


def written_names(symbols: Iterable[str]) -> dict[str, str]:
    """Maps each symbol to its function's name, if the two differ. A function's part, such as f.cold, is left out."""
    wholes = ((symbol, _WHOLE_COPY.sub("", symbol)) for symbol in symbols)
    return {symbol: name for symbol, whole in wholes if "." not in whole and (name := _distinct(whole)) != symbol}


def mangled_words(pattern: str) -> list[str]:
    """Words that the symbol of any function which matches a pattern without braces must contain.

    Mangling keeps each identifier's text, at least once. The rest of a demangled name is the demangler's own.
    """
    words = re.findall(r"[A-Za-z0-9_]+", pattern)
    return [word for word in words if not (_NUMBER.fullmatch(word) or word.strip("0123456789") in _DEMANGLERS_WORDS)]


def _distinct(symbol: str) -> str:
    """The demangled name, with a tag for the variants of a constructor or destructor.

    The variants demangle alike and may call one another, so a single row for them would count a call twice.
    """
    name = demangle(symbol)
    for found in _VARIANT.finditer(symbol):
        if demangle(f"{symbol[: found.start() + 1]}1{symbol[found.end() :]}") == name != symbol:
            return f"{name} [{'deleting' if found[0] == 'D0' else 'base'}]"
    return name


def _expansion_bound(symbol: str) -> int:
    """A rough bound on the demangled length. Each back-reference can double it, so 300 bytes can make gigabytes."""
    grown = 0
    sizes: dict[str, int] = {}
    for reference in _REFERENCE.finditer(symbol):
        # A back-reference stands for earlier text, so it is no longer than all that precedes its first use.
        grown += sizes.setdefault(reference[1], reference.start() + grown)
    return int((len(symbol) + grown) * len(symbol) ** len(_PACK_EXPANSION.findall(symbol)))


def _leading_name(symbol: str) -> str:
    """The namespaces and name, as in `ns::f<...>`. They start the symbol, and can be read without the demangler."""
    start = _NAME_START.match(symbol)
    at = start.end() if start else 0
    parts = ["std"] if start and start["std"] else []
    while at < MAX_SYMBOL_CHARS and (length := _LENGTH.match(symbol, at)):
        at = length.end() + int(length[1])
        part = symbol[length.end() : at]
        parts.append("(anonymous namespace)" if part.startswith("_GLOBAL__N") else part)
        if not (start and start["nested"]):
            break
    if not parts:
        return symbol
    return "::".join(parts) + ("<...>" if symbol.startswith("I", at) else "(...)")
