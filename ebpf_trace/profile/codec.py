"""Converts the model's dataclasses to JSON and back, as their columns declare.

msgspec builds the dataclasses and checks their types and bounds. This module adds what msgspec cannot express: keys
that a hand-written file may leave out, derived keys, and making text safe to print.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import is_dataclass, replace
from functools import cache, lru_cache
from itertools import chain
from operator import attrgetter
from typing import Any, TypeVar, get_args, get_origin

import msgspec

from ebpf_trace.profile.columns import Column, Count, FromKey, LatencyBuckets, SizeBuckets, absent_values, columns_of
from ebpf_trace.profile.communicators import Communicator
from ebpf_trace.profile.model import FunctionRow, Location, Process, Profile
from ebpf_trace.profile.stacks import Stacks
from ebpf_trace.text import printable

T = TypeVar("T")

_set = object.__setattr__
"""The dataclasses are frozen. This module changes one only between decoding it and returning it."""

_text = lru_cache(maxsize=4096)(printable)
"""The cache also makes equal names one object, which saves memory."""
_EMPTY: Mapping[str, Any] = {}
"""Most rows have two empty mappings, which can all be one object too."""


def decode(cls: type[T], text: bytes | msgspec.Raw) -> T:
    """Builds a `cls` from a JSON object, and ignores unknown keys. Raises msgspec.DecodeError."""
    try:
        instance = msgspec.json.decode(text, type=cls)
    except msgspec.ValidationError:
        # The file is hand-written or damaged. With the keys that it may omit filled in, only damage still fails.
        instance = msgspec.convert(_completed(cls, msgspec.json.decode(text)), cls)
    if isinstance(instance, Process):
        _adopt_derived_keys(instance.functions, text)
    _tidy([instance])
    return instance


def _row_class(column: Column) -> Any:
    """The dataclass of a column that is a tuple of rows, or None."""
    item = get_args(column.hint)[0] if get_origin(column.hint) is tuple else None
    return item if is_dataclass(item) else None


def _completed(cls: type, document: Any) -> Any:
    if not isinstance(document, dict):
        return document
    for name, value in absent_values(cls).items():
        if document.get(name) is None:
            document[name] = value
    for column in columns_of(cls):
        if (row_class := _row_class(column)) and isinstance(rows := document.get(column.name), list):
            document[column.name] = [_completed(row_class, row) for row in rows]
    return document


_DERIVED = [(column.name, key) for column in columns_of(FunctionRow) if (key := column.declared(FromKey))]
_DerivedKeys: Any = msgspec.defstruct("_DerivedKeys", [(each.key, Count | None, None) for _, each in _DERIVED])


class _DerivedKeysOfRows(msgspec.Struct):
    functions: list[_DerivedKeys]


def _adopt_derived_keys(rows: Sequence[FunctionRow], process_text: bytes | msgspec.Raw) -> None:
    """Believes `bytes` and the percentiles only where the file lacks the fields that they are derived from."""
    stated = None
    for name, derived in _DERIVED:
        for index, source in enumerate(map(attrgetter(derived.source), rows)):
            if source is None or source == ():
                stated = stated or msgspec.json.decode(process_text, type=_DerivedKeysOfRows).functions
                _set(rows[index], name, getattr(stated[index], derived.key))


def _tidy(rows: Sequence[Any]) -> None:
    """Makes the text of these rows printable, sorts their histograms, and shares equal names and locations."""
    if not rows:
        return
    cls: type = type(rows[0])
    converters, tables = _tidying(cls)
    for name, convert in converters:
        for row, value in zip(rows, map(attrgetter(name), rows), strict=True):
            if value is not None:
                _set(row, name, convert(value))
    for name in tables:
        _tidy(list(chain.from_iterable(map(attrgetter(name), rows))))


@cache
def _tidying(cls: type) -> tuple[list[tuple[str, Callable[[Any], Any]]], list[str]]:
    """The columns to convert, each with its function, and the columns that hold rows."""
    columns = columns_of(cls)
    converters = [(column.name, convert) for column in columns if (convert := _converter(column.hint))]
    return converters, [column.name for column in columns if _row_class(column)]


def _converter(hint: Any) -> Callable[[Any], Any] | None:
    if hint is str:
        return _text
    if hint in (Location, Communicator):
        _, values = _keys(hint)
        return lambda value: _shared(hint, values(value))
    if hint is Stacks:
        return lambda stacks: replace(stacks, names=tuple(map(_text, stacks.names)))
    if hint in (LatencyBuckets, SizeBuckets):
        return lambda buckets: tuple(sorted(buckets))
    if hint == tuple[str, ...]:
        return lambda texts: tuple(map(_text, texts))
    if get_origin(hint) is Mapping:
        return _mapping
    return None


def _mapping(pairs: Mapping[str, Any]) -> Mapping[str, Any]:
    if not pairs:
        return _EMPTY
    return {_text(key): _text(value) if isinstance(value, str) else value for key, value in pairs.items()}


@lru_cache(maxsize=4096)
def _shared(cls: Callable[..., T], values: tuple[Any, ...]) -> T:
    """Many ranks have the same call sites and communicators, so one object serves them all."""
    value = cls(*values)
    _tidy([value])
    return value


@cache
def _keys(cls: type) -> tuple[tuple[str, ...], Callable[[Any], tuple[Any, ...]]]:
    """A file's keys for a class. A field that only stands in for a derived key is not written itself."""
    keys = []
    for column in columns_of(cls):
        derived = column.declared(FromKey)
        if derived:
            keys.append(derived.key)
        if not derived or derived.source == column.name:
            keys.append(column.name)
    return tuple(keys), attrgetter(*keys)


def as_dict(instance: FunctionRow | Process | Profile) -> dict[str, Any]:
    """The keys that a file has for the instance, and their values."""
    cls: type = type(instance)
    keys, values = _keys(cls)
    document = dict(zip(keys, values(instance), strict=True))
    if isinstance(instance, Process):
        document["functions"] = list(map(as_dict, instance.functions))
    return document


def encode(value: object) -> str:
    try:
        return msgspec.json.encode(value, enc_hook=dict).decode()
    except UnicodeEncodeError:
        # A command line or a path may hold bytes that are not UTF-8. They must not cost the whole profile.
        return msgspec.json.encode(_made_printable(msgspec.to_builtins(value, enc_hook=dict))).decode()


def _made_printable(value: object) -> object:
    if isinstance(value, dict):
        return {printable(key): _made_printable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_made_printable, value))
    return printable(value) if isinstance(value, str) else value
