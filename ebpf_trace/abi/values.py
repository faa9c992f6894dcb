"""The values that a walk of a getter's code works with: a constant, or a symbol plus a constant.

None stands for what is not understood.
"""

from collections.abc import Callable
from typing import NamedTuple


class Load(NamedTuple):
    address: "Value"


class Equals(NamedTuple):
    """1 if the value in memory is the constant, else 0."""

    load: Load
    constant: int


class Value(NamedTuple):
    symbol: str | Load | Equals | None
    offset: int = 0


class Reads(NamedTuple):
    address: Value


class Compares(NamedTuple):
    left: Value | None
    right: Value | None


class Calls(NamedTuple):
    first_argument: Value | None


Step = Reads | Compares | Calls


class Answer(NamedTuple):
    """What one path stores in out, and what it found in memory on the way there."""

    value: Load | Equals
    conditions: tuple[Equals, ...]


FILE = "file"
"""The symbol for where the file is loaded."""
HANDLE = Value("handle")
OUT = Value("out")
HANDLE_POINTER = Value(None, 1 << 46)

ARITHMETIC: dict[str, Callable[[int, int], int]] = {
    "and": lambda a, b: a & b,
    "or": lambda a, b: a | b,
    "xor": lambda a, b: a ^ b,
    "shl": lambda a, b: a << (b & 63),
    "shr": lambda a, b: a >> (b & 63),
}
_SIGNED: dict[str, Callable[[int, int], bool]] = {
    "e": int.__eq__,
    "ne": int.__ne__,
    "g": int.__gt__,
    "ge": int.__ge__,
    "l": int.__lt__,
    "le": int.__le__,
}
_UNSIGNED = {"a": "g", "ae": "ge", "b": "l", "be": "le"}


class Comparison(NamedTuple):
    left: Value | None
    right: Value | None
    size: int


def depth(value: Value) -> int:
    return 1 + depth(value.symbol.address) if isinstance(value.symbol, Load) else 0


def truncate(value: Value | None, size: int) -> Value | None:
    return Value(None, value.offset % (1 << 8 * size)) if value and value.symbol is None else value


def _signed(number: int, size: int) -> int:
    half = 1 << 8 * size - 1
    return (number + half) % (2 * half) - half


def extend(value: Value | None, size: int) -> Value | None:
    return Value(None, _signed(value.offset, size)) if value and value.symbol is None else value


def add(left: Value | None, right: Value | None) -> Value | None:
    if left is None or right is None or (left.symbol and right.symbol):
        return None
    return Value(left.symbol or right.symbol, _signed(left.offset + right.offset, 8))


def operate(name: str, left: Value | None, right: Value | None, size: int) -> Value | None:
    if name == "imul" and Value(None) in (left, right):
        return Value(None)
    if name == "add":
        return add(left, right)
    if left is None or right is None or right.symbol:
        return None
    if name == "sub":
        return add(left, Value(None, -right.offset))
    if name == "imul" and right.offset == 1:
        return left
    if left.symbol:
        return None
    if name == "imul":
        return Value(None, left.offset * right.offset)
    if name == "sar":
        return Value(None, _signed(left.offset, size) >> (right.offset & 63))
    return Value(None, ARITHMETIC[name](left.offset, right.offset))


def equality(flags: Comparison | None) -> Value | None:
    match flags:
        case Comparison(Value(Load() as load, 0), Value(None, constant)):
            return Value(Equals(load, constant))
    return None


def decide(condition: str, flags: Comparison | None) -> bool | None:
    """Whether a condition code holds, or None if that depends on what is in memory."""
    if condition == "always":
        return True
    match flags:
        case Comparison(Value(None, left), Value(None, right), size):
            if condition in _UNSIGNED:
                return _SIGNED[_UNSIGNED[condition]](left % (1 << 8 * size), right % (1 << 8 * size))
            if condition in _SIGNED:
                return _SIGNED[condition](_signed(left, size), _signed(right, size))
    return None
