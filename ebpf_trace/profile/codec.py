"""The profile's dataclasses to JSON and back, driven by their fields' types.

msgspec checks the text against a twin of each dataclass, which adds bounds and the defaults of a minimal file.
"""

import dataclasses
from collections.abc import Callable, Mapping
from functools import cache, lru_cache
from operator import attrgetter
from types import NoneType, UnionType
from typing import Annotated, Any, NamedTuple, get_args, get_origin, get_type_hints

import msgspec
from msgspec import Meta
from msgspec.structs import astuple

from ebpf_trace.profile.histogram import LATENCY, SIZE, Buckets
from ebpf_trace.profile.model import FunctionRow, InFlight, Location, Process, Profile
from ebpf_trace.text import printable

_WRITTEN_AS = {"stated_p50_ns": "p50_ns", "stated_p99_ns": "p99_ns"}
"""Fields that a file holds under the name of the property that they stand in for."""

_SIGNED = frozenset({"tag", "offset"})

_WHEN_ABSENT: Mapping[type, Mapping[str, Any]] = {
    Profile: {"run_id": "", "target": "", "start_time": 0.0, "end_time": 0.0},
    Process: {"comm": "?"},
    InFlight: {"lib": ""},
}
"""What the model requires, and a minimal file leaves out or gives as null."""

_COUNT = Annotated[int, Meta(ge=0)]
_SECONDS = Annotated[float, Meta(ge=0, le=2**35)]
"""Later than any run, and early enough for every date function."""
_REAL = Annotated[float, Meta(ge=-1e30, le=1e30)]


class _Form(NamedTuple):
    """How a type is read."""

    checked: Any
    """The type that msgspec checks and builds."""
    convert: Callable[[Any], Any] | None = None
    """From a value of that type, if not empty, to the model's."""


_text = lru_cache(maxsize=4096)(printable)
"""The cache also makes equal names one object."""


def _form(hint: Any, name: str) -> _Form:
    if isinstance(hint, UnionType):
        checked, convert = _form(next(arg for arg in get_args(hint) if arg is not NoneType), name)
        return _Form(checked | None, convert)
    if hint == Buckets:
        index: Any = Annotated[int, Meta(ge=0, le=(LATENCY if name == "latency" else SIZE).overflow)]
        return _Form(tuple[tuple[index, _COUNT], ...], lambda buckets: tuple(sorted(buckets)))
    if get_origin(hint) is tuple:
        item: Any = _form(get_args(hint)[0], name)
        return _Form(tuple[item.checked, ...], item.convert and (lambda values: tuple(map(item.convert, values))))
    if get_origin(hint) is Mapping:
        entry: Any = _form(get_args(hint)[1], name)
        convert = entry.convert or (lambda value: value)
        return _Form(dict[str, entry.checked], lambda pairs: {_text(key): convert(pairs[key]) for key in pairs})
    if hint is int:
        return _Form(int if name in _SIGNED else _COUNT)
    if hint is float:
        return _Form(_SECONDS if name.endswith("_time") else _REAL)
    return _Form(hint, _text if hint is str else None) if hint in (str, bool) else _class_form(hint)


def _default(field: dataclasses.Field[Any], hint: Any) -> Any:
    if field.default_factory is not dataclasses.MISSING:
        return msgspec.field(default_factory=field.default_factory)
    if field.default is not dataclasses.MISSING:
        return field.default
    return None if NoneType in get_args(hint) else msgspec.NODEFAULT


@cache
def _class_form(cls: type) -> _Form:
    hints = get_type_hints(cls)
    absent = _WHEN_ABSENT.get(cls, {})
    twin_fields, converters, fallbacks = [], [], []
    for position, field in enumerate(dataclasses.fields(cls)):
        checked, convert = _form(hints[field.name], field.name)
        if field.name in absent:
            twin_fields.append((field.name, checked | None, None))
            fallbacks.append((position, absent[field.name]))
        else:
            twin_fields.append((field.name, checked, _default(field, hints[field.name])))
        if convert:
            converters.append((position, convert))
    count = len(twin_fields)
    methods = {}
    if cls is FunctionRow:
        twin_fields.append(("bytes", _COUNT | None, None))
        methods["__post_init__"] = _adopt_derived
    twin = msgspec.defstruct(
        cls.__name__, twin_fields, kw_only=True, frozen=cls is Location, rename=_WRITTEN_AS, namespace=methods
    )

    def build(checked: Any) -> Any:
        values = list(astuple(checked)[:count])
        for position, convert in converters:
            if value := values[position]:
                values[position] = convert(value)
        for position, fallback in fallbacks:
            values[position] = values[position] or fallback
        return cls(*values)

    # Every rank has the same call sites.
    return _Form(twin, lru_cache(maxsize=4096)(build) if cls is Location else build)


def _adopt_derived(row: Any) -> None:
    """Believe `bytes` and the percentiles only where the file lacks what they are derived from."""
    if row.latency:
        row.stated_p50_ns = row.stated_p99_ns = None
    if row.sized_bytes is None:
        row.sized_bytes = row.bytes


def decode(cls: type, text: str | bytes | msgspec.Raw) -> Any:
    """A `cls` from a JSON object. Unknown keys are ignored. Raises msgspec.DecodeError."""
    checked, convert = _class_form(cls)
    assert convert
    return convert(msgspec.json.decode(text, type=checked))


@cache
def _keys(cls: type) -> tuple[tuple[str, ...], Callable[[Any], tuple[Any, ...]]]:
    keys = [_WRITTEN_AS.get(field.name, field.name) for field in dataclasses.fields(cls)]
    if cls is FunctionRow:
        keys.insert(keys.index("sized_bytes"), "bytes")
    return tuple(keys), attrgetter(*keys)


def as_dict(instance: FunctionRow | Process | Profile) -> dict[str, Any]:
    """The keys that a file has for it, and their values."""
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
