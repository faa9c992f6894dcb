"""Declaring C's records and enums as Python classes, and having the C compiler check those declarations."""

import ctypes
from collections.abc import Callable, Iterator, Mapping
from enum import IntEnum
from typing import Annotated, Any, TypeVar, get_args

U8 = Annotated[int, ctypes.c_uint8]
U16 = Annotated[int, ctypes.c_uint16]
U32 = Annotated[int, ctypes.c_uint32]
U64 = Annotated[int, ctypes.c_uint64]
S32 = Annotated[int, ctypes.c_int32]
S64 = Annotated[int, ctypes.c_int64]

R = TypeVar("R", bound=ctypes.Structure)
E = TypeVar("E", bound=IntEnum)

_records: dict[str, type[ctypes.Structure]] = {}
_constants: dict[str, int] = {}


def struct(name: str) -> Callable[[type[R]], type[R]]:
    """Makes a class C's `struct NAME`, with its annotations as the fields.

    A field is an integer type of this module, another record, or an array: `Annotated[list[U64], 8]`.
    """

    def declare(record: type[R]) -> type[R]:
        record._fields_ = [(field, _c_type(kind)) for field, kind in record.__annotations__.items()]
        _records[name] = record
        return record

    return declare


def _c_type(annotation: Any) -> Any:
    match get_args(annotation):
        case (array, int(length)):
            return _c_type(get_args(array)[0]) * length
        case (_, integer):
            return integer
    return annotation


def enum(prefix: str) -> Callable[[type[E]], type[E]]:
    """Says that C knows each member of an enum as PREFIX_MEMBER."""

    def declare(members: type[E]) -> type[E]:
        _constants.update({f"{prefix}_{name}": member.value for name, member in members.__members__.items()})
        return members

    return declare


def defines(names: Mapping[str, object]) -> None:
    """Says that C has each of a module's integer constants under the same name."""
    _constants.update({name: value for name, value in names.items() if name.isupper() and isinstance(value, int)})


def layout_checks() -> Iterator[str]:
    """All that has been declared, as the assertions of probes/layout_checks.c."""
    for name, record in _records.items():
        yield f"SAME_SIZE({name}, {ctypes.sizeof(record)})"
        for field in record.__annotations__:
            place = getattr(record, field)
            yield f"SAME_FIELD({name}, {field}, {place.offset}, {place.size})"
    yield from (f"SAME_VALUE({name}, {value})" for name, value in _constants.items())


def field_bytes(record: type[ctypes.Structure], field: str) -> slice:
    """Which of a record's bytes one field takes."""
    place = getattr(record, field)
    return slice(place.offset, place.offset + place.size)
