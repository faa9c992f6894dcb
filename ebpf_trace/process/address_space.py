"""The code that one process has mapped at one moment, as an immutable value."""

from bisect import bisect
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from ebpf_trace.binaries.dwarf import unwind
from ebpf_trace.linux.maps import NO_FILE, Mapping
from ebpf_trace.process.files import MappedFile, vdso
from ebpf_trace.process.handle import Unmapped, Unreadable


class Code(NamedTuple):
    """One executable mapping."""

    mapping: Mapping
    file: MappedFile | None
    """None if the file could not be opened."""

    def offset_of(self, address: int) -> int:
        """From an address in the process to an offset in the file."""
        return address - self.mapping.start + self.mapping.offset

    def address_of(self, offset: int) -> int | None:
        """From an offset in the file to an address in the process. None if this mapping does not hold it."""
        address = self.mapping.start + offset - self.mapping.offset
        return address if self.mapping.start <= address < self.mapping.end else None

    def agrees_with(self, other: "Code | None") -> bool:
        """Whether the two are parts of one file that is loaded at one address."""
        return bool(other and self.file and (self.file, self.offset_of(0)) == (other.file, other.offset_of(0)))


class AddressSpace:
    """It keeps its files open for as long as it exists. Its mappings do not overlap."""

    __slots__ = ("_code", "_starts")

    def __init__(self, code: Iterable[Code] = ()) -> None:
        self._code = sorted(code, key=lambda each: each.mapping.start)
        self._starts = [each.mapping.start for each in self._code]

    def __iter__(self) -> Iterator[Code]:
        return iter(self._code)

    def at(self, address: int) -> Code | None:
        index = bisect(self._starts, address) - 1
        return self._code[index] if index >= 0 and address < self._code[index].mapping.end else None

    def files(self) -> list[MappedFile]:
        return list(dict.fromkeys(each.file for each in self._code if each.file))

    def to_unwind(self) -> tuple[unwind.Code, ...]:
        """The same mappings, in the form that the unwinder takes. They do not keep their files open."""
        opened = ((each.mapping, each.file) for each in self._code if each.file)
        return tuple(unwind.Code(at.start, at.end, at.offset, file.fd, at.path, file.content) for at, file in opened)

    def with_code(self, new: Code) -> "AddressSpace":
        """The space after one more mapping, which replaces those that it overlaps.

        The kernel also announces a page whose protection changes, as when UCX patches the C library. That adds nothing.
        """
        start, end = new.mapping.start, new.mapping.end
        if all(new.agrees_with(self.at(address)) for address in (start, end - 1)):
            return self
        return AddressSpace([*(old for old in self._code if old.mapping.end <= start or old.mapping.start >= end), new])


def vdso_at(address: int) -> Code:
    return Code(Mapping(address, address + vdso().content.size, 0, True, NO_FILE, vdso().path), vdso())


def open_code(
    mappings: Iterable[Mapping], open_file: Callable[[Mapping], MappedFile], unreadable: Callable[[str], None]
) -> Iterator[Code]:
    """Opens each mapping's file. One that has been unmapped meanwhile is left out.

    `unreadable` is told why a file cannot be opened.
    """
    for mapping in mappings:
        try:
            yield Code(mapping, open_file(mapping))
        except Unmapped:
            continue
        except Unreadable as error:
            unreadable(error.cause)
            yield Code(mapping, None)
