"""What the catalog says of one symbol."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from ebpf_trace.catalog.value import Value

MARKER_READERS = ("marker", "labels")


@dataclass(frozen=True, slots=True)
class ReaderConfig:
    """How to read a call's arguments: which BPF reader runs, and with what settings."""

    reader: str
    """A reader of probes/readers/, by name."""
    settings: Mapping[str, int] = field(default_factory=dict)
    """Fields of that reader's record in probes/records.h."""
    arguments: frozenset[int] = frozenset()
    """The integer arguments that it reads, counted from 0. They must be intact at the probe site."""
    at_return: bool = False
    """The reader also runs when the call returns, to see what it produced."""


@dataclass(frozen=True, slots=True)
class Api:
    lib: str
    name: str
    """The name that the programmer wrote."""
    category: str = "other"
    errors: str | None = None
    """How the result shows a failure: nonzero or negative (of an int), or null or minus_one (of 64 bits)."""
    benign: int = 0
    """A nonzero result that is no failure, such as CUDA's "not ready"."""
    worth: int = 1
    """What the budget gives up first: 0 for polls, clocks and rank queries, 1 for most, 2 for what finds a hang."""
    essential: bool = False
    """Traced by default on kernels whose links are slow to close."""
    returns: bool = True
    """False if its return address must be left alone. It is then only counted."""
    runs_user_code: bool = False
    """Calls of the same library inside it are the application's."""
    inner: bool = False
    """The library also calls it directly, from a function that runs user code or from a thread of its own."""
    binding: bool = False
    """A Fortran binding or a wrapper: its result and arguments are those of the C function that it calls."""
    sized: bool = False
    """It carries a payload, so a call whose size no reader gave has unknown bytes."""
    support: bool = False
    """A reader needs to see its calls, so it is probed even where a filter leaves it out of the table."""
    reader_config: ReaderConfig | None = None
    listed: bool = True
    """False if it is probed only for its reader."""
    cancellable: bool = False
    """A thread can be cancelled inside it."""
    own: bool = False
    """The user named it, and nothing is known of it: an exception may pass through it too."""
    value: Value | None = None
    group: str | None = None
    """What a user's file sums it under, with others."""

    @property
    def is_marker(self) -> bool:
        return self.reader_config is not None and self.reader_config.reader in MARKER_READERS

    @property
    def arguments(self) -> frozenset[int]:
        """The integer arguments that must be intact at the probe site, counted from 0."""
        logged = {self.value.argument - 1} if self.value and self.value.argument else set()
        return frozenset(logged).union(self.reader_config.arguments if self.reader_config else ())
