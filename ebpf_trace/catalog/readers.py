"""The settings that a catalog file may give each BPF reader, and their conversion to the reader's record."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from ebpf_trace.catalog.model import ReaderConfig

MAX_ARGUMENT = 14
MAX_WORD = 31
MAX_TYPES = 16
_IN_REGISTERS = 6

_SHAPES = ("count", "single", "own", "sum", "local_sum", "typed_sum", "neighbours", "typed_neighbours")


@dataclass(frozen=True, slots=True)
class Reader:
    arguments: tuple[str, ...]
    """Settings that name an argument, counted from 1."""
    flags: tuple[str, ...] = ()
    numbers: Mapping[str, int] = field(default_factory=dict)
    """Settings that are numbers, each with its highest allowed value."""
    choices: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """Settings that are one of several words. The words are in the order of the enum in the reader's header."""
    tables: tuple[str, ...] = ()
    """Settings that are lists of numbers below 16. Each number is packed into four bits."""
    most_arguments: int = MAX_ARGUMENT

    @property
    def keys(self) -> tuple[str, ...]:
        return (*self.arguments, *self.flags, *self.numbers, *self.choices, *self.tables)


READERS = {
    "size": Reader(
        arguments=(
            *("record", "count", "sizes", "rows", "layers", "type", "peer", "kind"),
            *("source_memory", "destination_memory", "source_array", "destination_array"),
            *("communicator", "yields"),
        ),
        flags=("by_reference", "narrow", "inbound"),
        numbers={"unit": 2**32 - 1, "shift": 1},
        choices={"direction": ("none", "HtoH", "HtoD", "DtoH", "DtoD", "unified")},
        tables=("type_bytes",),
    ),
    "mpi": Reader(
        arguments=(
            *("count", "type", "parts", "receive_count", "receive_type", "comm", "root", "target"),
            *("destination", "tag", "source", "source_tag", "requests", "window"),
        ),
        flags=("large", "inbound"),
        numbers={"persistent": 2, "nonblocking": 3},
        choices={
            "action": ("transfer", "free", "start", "world", "name"),
            "receives": ("never", "in_place", "gather", "scatter"),
            "shape": _SHAPES,
            "receive_shape": _SHAPES,
        },
    ),
    "wait": Reader(
        arguments=("count", "requests"), choices={"ends": ("some", "all", "freed")}, most_arguments=_IN_REGISTERS
    ),
    "launch": Reader(arguments=("kernel", "name", "yields"), flags=("indirect", "from_stub", "of_driver")),
    "lifetime": Reader(arguments=(), flags=("ends",)),
    "parallel": Reader(arguments=("body",)),
    "marker": Reader(
        arguments=("name", "length", "handle", "subject", "kind", "yields"),
        flags=(
            *("returns_handle", "frees_handle", "may_share", "is_optional"),
            *("by_reference", "indirect", "is_leaf", "forwards"),
        ),
        numbers={"phase_bits": 2**32 - 1, "stack": 255},
        choices={
            "action": (
                *("begin", "end", "phase", "pause", "resume", "own", "name", "next", "epoch", "event", "level"),
                *("root", "unread", "none"),
            )
        },
        most_arguments=_IN_REGISTERS,
    ),
    "work": Reader(
        arguments=("group", "tensors", "destination", "source", "tag", "yields", "awaits"),
        flags=("any_source", "awaits_latest"),
        choices={"tensors_are": ("list", "reference", "one")},
    ),
    "labels": Reader(arguments=("type", "name", "count", "values", "names"), most_arguments=_IN_REGISTERS),
}
UNREAD_MARKER = {"action": READERS["marker"].choices["action"].index("unread")}


def reader_config(reader: str, given: Mapping[str, int]) -> ReaderConfig:
    settings = dict(given)
    numbers = {given[key] + given.get("shift", 0) for key in READERS[reader].arguments if given.get(key)}
    if reader == "size":
        settings.setdefault("unit", 1)
        if given.get("record"):
            settings["words"] = max(numbers)
            numbers = {given["record"]}
    elif reader == "mpi":
        if given.get("receives"):
            numbers.add(1)
        if place := given.get("persistent", 0) + given.get("nonblocking", 0):
            numbers.add(given.get("comm", 0) + place)
    elif reader == "work" and given.get("tensors") and not given.get("tensors_are"):
        numbers.add(given["tensors"] + 1)
    settings["last"] = max(numbers, default=0)
    at_return = reader == "wait" or any(
        map(given.get, ("persistent", "nonblocking", "yields", "returns_handle", "awaits"))
    )
    at_return |= reader == "mpi" and given.get("action") == READERS["mpi"].choices["action"].index("world")
    return ReaderConfig(reader, settings, frozenset(number - 1 for number in numbers), at_return)
