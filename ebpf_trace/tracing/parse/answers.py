"""What a parser answers about a file. These values hold no descriptor, so caching them keeps no file open."""

from dataclasses import dataclass, field

from ebpf_trace.abi.layout import Layout
from ebpf_trace.binaries.elf.file import Symbol
from ebpf_trace.catalog.model import Api
from ebpf_trace.kernel.constants import ProcessFlag
from ebpf_trace.linux.maps import Mapping
from ebpf_trace.profile.model import Library


@dataclass(frozen=True, slots=True)
class Function:
    """One address that the catalog knows, under the best of its names."""

    api: Api
    symbol: Symbol


@dataclass(frozen=True, slots=True)
class FileFacts:
    """What matters of a file to any process that maps it."""

    functions: tuple[Function, ...] = ()
    libraries: tuple[Library, ...] = ()
    bodies: tuple[int, ...] = ()
    """The offsets of the OpenMP region bodies that its symbols name."""
    concerns: int = int(ProcessFlag.AT_EXITS)
    """The flags of a process's timing that cover any of its functions."""
    risk: str | None = None
    """Why a process that maps it must keep all of its return addresses."""
    hazards: dict[int, str] = field(default_factory=dict)
    """The other timing flags that such a process gets, each with the reason."""
    switches_stacks: bool = False
    loader_offset: int | None = None
    """In the dynamic loader, the offset of the function that it calls when the loaded libraries change."""
    loader_maps: tuple[int, ...] = ()
    loader_unmaps: tuple[int, ...] = ()
    """In the dynamic loader, the offsets at which it is about to call mmap, and munmap."""
    is_dull: bool = False
    """It has nothing to probe or to harm, and calls no traced function by name. So nobody is held for loading it."""
    is_executable: bool = False
    has_symtab: bool = False
    unread: bool = False
    """Its parser failed. That may not be the file's fault, so the next process to map it asks again."""
    is_program_code: bool = False
    """It is a user of the message-passing libraries, and no part of one. Its calls count wherever they are made."""
    problems: tuple[str, ...] = ()
    """Notes on what cannot be traced in it."""
    requests: tuple[int, ...] = ()
    """The indices of the user's own probe requests that concern it."""
    names: tuple[str, ...] = ()
    """If any request does, all the functions' names that were found, aliases included."""

    @property
    def libs(self) -> set[str]:
        return {library.lib for library in self.libraries}


@dataclass(frozen=True, slots=True)
class Placement:
    """Where one function is probed. Offsets are in the file."""

    entry: int
    """The offset of the probe point."""
    sp_delta: int
    """How far the stack pointer has gone down between the function's start and the probe point."""
    text: tuple[int, int]
    """Where the file's code starts and ends, relative to the probe point."""
    at_exits: bool
    """The function's return address is left alone."""
    timed: bool
    returns: tuple[int, ...]
    tail_calls: tuple[int, ...]
    shared: tuple[int, ...]
    """Those of the returns and tail calls that lie outside the function, where other calls pass too."""
    stepped: int
    """How many single-stepped instructions a call meets."""
    entry_stepped: bool = False
    """One of them is the probe point, so its step falls inside the call's time."""
    exit_sp_delta: int = 0
    """If not 0, the function's own return is probed this far below its return address, before the frame is dropped."""
    exit_result: int = 0
    """Where the result is then: the register's offset in `struct pt_regs`, plus 1 if only its low half counts."""


@dataclass(frozen=True, slots=True)
class Plan:
    """How to probe a file's functions in the processes that have one timing."""

    placements: dict[int, Placement | None] = field(default_factory=dict)
    """By index in `FileFacts.functions`, for those that the settings ask for. None if no instruction is safe."""
    layout: Layout | None = None
    code_offset: int = 0
    code_address: int = 0
    """One place in its code, as an offset and as an address of the file. They give a process's load bias."""
    problem: str | None = None

    def load_bias(self, mapping: Mapping) -> int:
        """What a process adds to the file's addresses. Its executable mapping may begin before the code does."""
        return mapping.start - mapping.offset + self.code_offset - self.code_address


@dataclass(frozen=True, slots=True)
class PointsInWords:
    """Where a file's functions would be probed, as `ebpf-trace list` prints it."""

    points: dict[int, str] = field(default_factory=dict)
    """By index in `FileFacts.functions`."""
    problem: str | None = None
