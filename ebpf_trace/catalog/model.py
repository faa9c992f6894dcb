"""The catalog's description of one function's symbol."""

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
    """The integer arguments that it reads, counted from 0. They must be intact at the probe point."""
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
    """The budget samples the lowest first: 0 for polls, clocks and rank queries, 1 for most, 2 for blocking calls."""
    essential: bool = False
    """The function is traced by default even on kernels where closing a link is slow, and few are traced."""
    returns: bool = True
    """False if a return probe would break the function. It is then counted but not timed."""
    runs_user_code: bool = False
    """The function runs the application's code, so calls of the same library inside it are counted."""
    calls_back: bool = False
    """The function may run the program's callbacks. None of the library's own code there ends in a traced tail call."""
    inner: bool = False
    """The library also calls it directly, from a function that runs user code or from a thread of its own."""
    binding: bool = False
    """A Fortran binding or a wrapper: its result and arguments are those of the C function that it calls."""
    sized: bool = False
    """The function carries a payload. If no reader gives a call's size, its bytes are unknown and not 0."""
    support: bool = False
    """A reader needs to see its calls, so it is probed even where a filter leaves it out of the table."""
    reader_config: ReaderConfig | None = None
    listed: bool = True
    """False if the function is probed only for its reader, and has no row."""
    cancellable: bool = False
    """A thread can be cancelled inside it."""
    throws: bool = False
    """Exceptions leave it in the ordinary course of things, so it is timed at its exits in every process."""
    own: bool = False
    """The user named the function, and nothing is known about it. An exception may pass through it, for example."""
    value: Value | None = None
    group: str | None = None
    """The name under which a user's probe file sums this function with others."""

    @property
    def is_marker(self) -> bool:
        return self.reader_config is not None and self.reader_config.reader in MARKER_READERS

    @property
    def begins_collective(self) -> bool:
        """Whether it is a collective on a communicator. A call that makes a persistent request begins nothing."""
        settings = self.reader_config.settings if self.reader_config else {}
        return self.category == "collective" and bool(settings.get("comm")) and not settings.get("persistent")

    @property
    def begins_gpu_collective(self) -> bool:
        return self.category == "collective" and bool(
            self.reader_config and self.reader_config.settings.get("communicator")
        )

    @property
    def starts_work(self) -> bool:
        """Whether it returns a Work: a request that may be dropped without any call, so that its end goes unseen."""
        return self._reads_work("yields")

    @property
    def awaits_work(self) -> bool:
        return self._reads_work("awaits") or self._reads_work("awaits_latest")

    def _reads_work(self, setting: str) -> bool:
        config = self.reader_config
        return config is not None and config.reader == "work" and bool(config.settings.get(setting))

    @property
    def starts_request(self) -> bool:
        return self.reader_config is not None and bool(self.reader_config.settings.get("nonblocking"))

    @property
    def ends_requests(self) -> bool:
        return self.reader_config is not None and self.reader_config.reader == "wait"

    @property
    def arguments(self) -> frozenset[int]:
        """The integer arguments that must be intact at the probe point, counted from 0."""
        logged = {self.value.argument - 1} if self.value and self.value.argument else set()
        return frozenset(logged).union(self.reader_config.arguments if self.reader_config else ())
