"""What a field of the profile declares about itself: how its values add up, and how a file stores it.

A field in model.py carries these declarations in `Annotated`. Sums, merging, the JSON file and CSV read them from
there, so a new column is one line of the model.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from functools import cache
from types import NoneType
from typing import Annotated, Any, TypeVar, get_args, get_origin

from msgspec import Meta

from ebpf_trace.profile.histogram import LATENCY, SIZE

T = TypeVar("T")

# The bounds that a file's numbers must keep. msgspec checks them.
Count = Annotated[int, Meta(ge=0)]
Real = Annotated[float, Meta(ge=-1e30, le=1e30)]
EpochSeconds = Annotated[float, Meta(ge=0, le=2**35)]
"""The limit is later than any run, and early enough for every date function."""
LatencyBuckets = tuple[tuple[Annotated[int, Meta(ge=0, le=LATENCY.overflow)], Count], ...]
SizeBuckets = tuple[tuple[Annotated[int, Meta(ge=0, le=SIZE.overflow)], Count], ...]


@dataclass(frozen=True, slots=True, eq=False)
class Rule:
    """How a column adds up. sums.py has the rules."""

    add: Callable[[Sequence[Any], Sequence[Any]], Any]
    """Takes the column's values and the rows that they come from. A result of None means the field's default."""
    describes: bool = False
    """The column says what a row is, and is not something that was measured."""


@dataclass(frozen=True, slots=True)
class IfAbsent:
    """The value of a field that the model requires, but that a file may leave out or give as null."""

    value: Any


@dataclass(frozen=True, slots=True)
class FromKey:
    """A file holds the derived property `key`. If the file lacks the field `source`, that value fills this field."""

    key: str
    source: str


@dataclass(frozen=True, slots=True)
class NotInCsv:
    """Leaves a function's number out of `report --format csv`."""


@dataclass(frozen=True, slots=True)
class Column:
    name: str
    hint: Any
    """The field's type without None, and without annotations at its top level."""
    optional: bool
    declarations: tuple[object, ...]

    def declared(self, kind: type[T]) -> T | None:
        return next((each for each in self.declarations if isinstance(each, kind)), None)


@cache
def columns_of(cls: type) -> tuple[Column, ...]:
    """The fields of one of the model's dataclasses, in order."""
    return tuple(_column(field.name, field.type) for field in fields(cls))


@cache
def absent_values(cls: type) -> dict[str, Any]:
    """The value that stands for "unknown" in each field that is optional, or that declares `IfAbsent`."""
    optional = {column.name: None for column in columns_of(cls) if column.optional}
    return optional | {column.name: each.value for column in columns_of(cls) if (each := column.declared(IfAbsent))}


def _column(name: str, annotation: Any) -> Column:
    hint, *declarations = _unwrapped(annotation)
    optional = NoneType in get_args(hint)
    if optional:
        hint = _unwrapped(get_args(hint)[0])[0]
    return Column(name, hint, optional, tuple(declarations))


def _unwrapped(annotation: Any) -> tuple[Any, ...]:
    return get_args(annotation) if get_origin(annotation) is Annotated else (annotation,)
