"""Reports the functions that the user asked for and that no file defines."""

from collections.abc import Collection, Iterable, Iterator

from ebpf_trace.catalog.library import LibrarySpec
from ebpf_trace.catalog.load import Catalog
from ebpf_trace.catalog.names import Names


class Coverage:
    """Collects what each file defines.

    A library can span several files, so a function is missing only if none of them has it.
    """

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._missing: dict[LibrarySpec, list[str]] = {}

    def add(self, requests: Iterable[LibrarySpec], names: Collection[str]) -> None:
        """Records that a file which matches these requests defines functions with these names."""
        for request in requests:
            self._missing[request] = [
                pattern
                for pattern in self._missing.get(request, request.functions.patterns)
                if pattern not in names and not any(map(Names([pattern]).__contains__, names))
            ]

    def notes(self) -> Iterator[str]:
        yield from self._catalog.notes
        for request in self._catalog.requests:
            if request not in self._missing:
                yield f"{request.source}: no file of {request.title} was found."
            elif missing := self._missing[request]:
                yield f"{request.source}: {request.title} does not define {', '.join(missing)}."
