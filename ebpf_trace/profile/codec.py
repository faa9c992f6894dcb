"""The profile's dataclasses to plain JSON values and back, driven by their fields' types."""

import dataclasses
import sys
from collections.abc import Callable, Mapping
from functools import cache, lru_cache
from operator import attrgetter, lt
from types import NoneType, UnionType
from typing import Any, get_args, get_origin, get_type_hints

from ebpf_trace.profile.histogram import LATENCY, SIZE, Buckets, Scheme
from ebpf_trace.profile.model import FunctionRow, InFlight, Process, Profile
from ebpf_trace.text import printable

Convert = Callable[[Any], Any]

MAX_NUMBER = 2**96
"""Room for sums of 64-bit counters, yet far from what overflows a float."""

MAX_TEXT = 2**20

_WRITTEN_AS = {"stated_p50_ns": "p50_ns", "stated_p99_ns": "p99_ns"}
"""Fields that a file holds under the name of the property that they stand in for."""

_SIGNED = frozenset({"tag", "offset", "evidence"})

_WHEN_ABSENT: Mapping[type, Mapping[str, Any]] = {
    Profile: {"run_id": "", "target": "", "start_time": 0.0, "end_time": 0.0},
    Process: {"comm": "?"},
    InFlight: {"lib": ""},
}
"""What the model requires and a minimal file leaves out."""


class Mismatch(Exception):
    """A value is not what its field holds. `path` grows as the exception leaves each level."""

    def __init__(self, problem: str, path: str = "") -> None:
        super().__init__(problem)
        self.problem = problem
        self.path = path


def _unexpected(wanted: str, value: object) -> Mismatch:
    found = {list: "a list", dict: "an object", NoneType: "null"}.get(type(value)) or printable(repr(value)[:40])
    return Mismatch(f"should be {wanted}, not {found}")


def _count(value: Any) -> int:
    if type(value) is int and 0 <= value < MAX_NUMBER:
        return value
    raise _unexpected("a whole number from 0 to 2^96", value)


def _integer(value: Any) -> int:
    if type(value) is int and abs(value) < MAX_NUMBER:
        return value
    raise _unexpected("a whole number", value)


def _real(value: Any) -> float:
    if type(value) in (int, float) and abs(value) < MAX_NUMBER:
        return value  # type: ignore[no-any-return]
    raise _unexpected("a finite number", value)


def _flag(value: Any) -> bool:
    if type(value) is bool:
        return value
    raise _unexpected("true or false", value)


def _text(value: Any) -> str:
    if type(value) is str and len(value) <= MAX_TEXT:
        return sys.intern(printable(value))
    raise _unexpected("text of at most 2^20 characters", value)


@lru_cache(maxsize=1 << 16)
def _shared_bucket(index: int, count: int) -> tuple[int, int]:
    """Most buckets hold small counts, so sharing equal pairs halves the memory of a large profile."""
    return index, count


def _histogram(scheme: Scheme) -> Convert:
    last = scheme.overflow

    def decode(value: Any) -> Buckets:
        if type(value) is dict:
            indices, counts = value.get("buckets"), value.get("counts")
            if type(indices) is list and type(counts) is list and len(indices) == len(counts):
                if not indices:
                    return ()
                if (
                    set(map(type, indices + counts)) == {int}
                    and 0 <= indices[0] <= indices[-1] <= last
                    and all(map(lt, indices, indices[1:]))
                    and 0 < min(counts) <= max(counts) < MAX_NUMBER
                ):
                    return tuple(map(_shared_bucket, indices, counts))
        raise Mismatch(f"should be a histogram: rising buckets from 0 to {last}, and a positive count for each")

    return decode


def _sequence(item: Convert) -> Convert:
    def decode(value: Any) -> tuple[Any, ...]:
        if type(value) is not list:
            raise _unexpected("a list", value)
        # In place, so that a large file is never in memory both as JSON and as a profile.
        for index, raw in enumerate(value):
            try:
                value[index] = item(raw)
            except Mismatch as mismatch:
                mismatch.path = f"[{index}]{mismatch.path}"
                raise
        return tuple(value)

    return decode


def _mapping(item: Convert) -> Convert:
    def decode(value: Any) -> dict[str, Any]:
        if type(value) is not dict:
            raise _unexpected("an object", value)
        return {_text(key): item(raw) for key, raw in value.items()} if value else value

    return decode


def _without_none(hint: Any) -> Any:
    return next(arg for arg in get_args(hint) if arg is not NoneType) if isinstance(hint, UnionType) else hint


def _value_decoder(hint: Any, name: str) -> Convert:
    hint = _without_none(hint)
    if hint == Buckets:
        return _histogram(LATENCY if name == "latency" else SIZE)
    if get_origin(hint) is tuple:
        return _sequence(_value_decoder(get_args(hint)[0], name))
    if get_origin(hint) is Mapping:
        return _mapping(_value_decoder(get_args(hint)[1], name))
    if hint is int:
        return _integer if name in _SIGNED else _count
    return {float: _real, bool: _flag, str: _text}.get(hint) or decoder(hint)


@cache
def decoder(cls: type) -> Convert:
    """A function that checks a parsed JSON object, consuming it, and builds a `cls`. Unknown keys are ignored."""
    hints = get_type_hints(cls)
    readers = {_WRITTEN_AS.get(name, name): (name, _value_decoder(hint, name)) for name, hint in hints.items()}
    required = [
        field.name
        for field in dataclasses.fields(cls)
        if field.default is dataclasses.MISSING and field.default_factory is dataclasses.MISSING
    ]
    absent = {name: None for name in required if NoneType in get_args(hints[name])} | dict(_WHEN_ABSENT.get(cls, {}))

    def decode(value: Any) -> Any:
        if type(value) is not dict:
            raise _unexpected("an object", value)
        fields = absent.copy()
        try:
            for key, raw in value.items():
                if raw is not None and key in readers:
                    name, read = readers[key]
                    fields[name] = read(raw)
            if cls is FunctionRow:
                key = "bytes"
                _adopt_derived(value, fields)
        except Mismatch as mismatch:
            mismatch.path = f".{key}{mismatch.path}"
            raise
        try:
            return cls(**fields)
        except TypeError:
            raise Mismatch("is missing", "." + next(name for name in required if name not in fields)) from None

    return decode


def _adopt_derived(row: Mapping[str, Any], fields: dict[str, Any]) -> None:
    """Believe `bytes` and the percentiles only where the file lacks what they are derived from."""
    if fields.get("latency"):
        fields["stated_p50_ns"] = fields["stated_p99_ns"] = None
    if "sized_bytes" not in row and row.get("bytes") is not None:
        fields["sized_bytes"] = _count(row["bytes"])


def _encode_histogram(buckets: Buckets) -> dict[str, tuple[int, ...]]:
    indices, counts = zip(*buckets, strict=True) if buckets else ((), ())
    return {"buckets": indices, "counts": counts}


def _value_encoder(hint: Any) -> Convert | None:
    """None for a type that the json module writes as it is."""
    hint = _without_none(hint)
    if hint == Buckets:
        return _encode_histogram
    if get_origin(hint) is Mapping:
        return dict
    if get_origin(hint) is tuple:
        item = _value_encoder(get_args(hint)[0])
        return (lambda values: list(map(item, values))) if item else None
    return None if hint in (int, float, bool, str) else encoder(hint)


@cache
def encoder(cls: type) -> Callable[[Any], dict[str, Any]]:
    """A function from a `cls` to a dictionary that the json module can write."""
    hints = get_type_hints(cls)
    keys = [_WRITTEN_AS.get(name, name) for name in hints]
    if cls is FunctionRow:
        keys.insert(keys.index("sized_bytes"), "bytes")
    values = attrgetter(*keys)
    converters = [(name, convert) for name, hint in hints.items() if (convert := _value_encoder(hint))]

    def encode(instance: Any) -> dict[str, Any]:
        document = dict(zip(keys, values(instance), strict=True))
        for name, convert in converters:
            if document[name] is not None:
                document[name] = convert(document[name])
        return document

    return encode
