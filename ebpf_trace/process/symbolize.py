"""From addresses in live processes to functions and source lines."""

from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from ebpf_trace.binaries.dwarf.lines import locate
from ebpf_trace.lru import Lru
from ebpf_trace.process.address_space import Code
from ebpf_trace.process.files import ContentId, MappedFile
from ebpf_trace.process.handle import Gone, ProcessHandle, Unreadable
from ebpf_trace.profile.model import Location

_CHILDREN_AT_ONCE = 4
_CACHED_LOCATIONS = 16_384


class Address(NamedTuple):
    handle: ProcessHandle
    uid: int
    gid: int
    """Debug information is read with the rights of this user and group."""
    code: Code | None
    """The mapping that holds the address, or held it when the address was recorded."""
    address: int
    exact: bool
    """It is an instruction's own address. Otherwise it is a return address, and stands for the call before it."""


class Symbolizer:
    """It remembers its answers by a file's content, so it keeps no file open."""

    def __init__(self, limit_s: float = 5.0) -> None:
        """Reading one file's debug information may take `limit_s`."""
        self._limit_s = limit_s
        self._known: Lru[tuple[ContentId, str, int, bool, int], Location] = Lru(_CACHED_LOCATIONS)

    def locate(self, addresses: Sequence[Address]) -> list[Location]:
        """A file is read once for all the processes of one user."""
        found = []
        unknown: dict[tuple[MappedFile, int, bool], dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
        for index, (_, uid, _, code, address, exact) in enumerate(addresses):
            offset = code.offset_of(address) if code else address
            file = code.file if code else None
            known = self._known.get((file.content, file.path, uid, exact, offset)) if file else None
            if file and not known:
                unknown[file, uid, exact][offset].append(index)
            found.append(known or Location(code.mapping.path if code else None, offset))

        def read(key: tuple[MappedFile, int, bool]) -> None:
            (file, uid, exact), askers = key, unknown[key]
            asker = addresses[next(iter(askers.values()))[0]]
            try:
                rights = uid, asker.gid, root_of(asker.handle)
                places = locate(file.fd, file.path, list(askers), *rights, exact=exact, limit_s=self._limit_s)
                if not file.is_unchanged():  # These lines are another build's.
                    return
            except OSError:  # The module and the offset are right all the same.
                return
            for (offset, indices), place in zip(askers.items(), places, strict=True):
                self._known.put((file.content, file.path, uid, exact, offset), place)
                for index in indices:
                    found[index] = place

        if unknown:
            with ThreadPoolExecutor(_CHILDREN_AT_ONCE) as children:
                list(children.map(read, list(unknown)))
        return found


def root_of(handle: ProcessHandle) -> str:
    """Where to look for a process's debug files. Once it has gone, our own root has to do."""
    try:
        return handle.root()
    except (Gone, Unreadable):
        return "/"
