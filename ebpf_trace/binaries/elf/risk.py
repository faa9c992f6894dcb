"""Telling from a mapped file that a return probe could harm the process.

A return probe swaps a call's return address for the kernel's own. That does harm in two ways, both only while the
call is in progress: an unwinder cannot get past the strange address, and the kernel, which expects returns in the
order of the calls, loses track when the thread changes stacks. `longjmp` does neither, as the kernel drops the frames
that it skips.
"""

import re
from collections.abc import Collection

from ebpf_trace.binaries.elf.file import ElfFile
from ebpf_trace.catalog.roles import library_by_prefix

_GO_SECTIONS = frozenset((".go.buildinfo", ".gopclntab", ".note.go.buildid"))
_GO_FUNCTIONS = ("_cgo_topofstack", "crosscall2")

# A library that is nothing but user-level threads, by a function that it defines and its users call.
_THREAD_LIBRARIES = {"ABT_thread_yield": "Argobots", "ABT_init": "Argobots", "qthread_initialize": "Qthreads"}
_STACK_SWITCHES = {
    "swapcontext": "ucontext",
    "makecontext": "ucontext",
    "jump_fcontext": "Boost.Context",
    "make_fcontext": "Boost.Context",
    "co_switch": "libco",
    "CthCreate": "Charm++",
    "PyInit__greenlet": "greenlet",
}
# These switch stacks only for a feature of their own, in which none of the traced functions is in progress.
# A Python wheel adds a hash to the names of the libraries that it brings.
_SWITCHES_FOR_ITSELF = re.compile(r"lib(c|crypto|boost_context|tbb|systemd|mariadb|unwind|[at]san)(-[0-9a-f]+)*\.so")

_ERROR_HANDLER_MAKERS = [
    *(f"{prefix}MPI_{kind}_create_errhandler" for prefix in ("", "P") for kind in ("Comm", "Win", "File", "Session")),
    "MPI_Errhandler_create",
    "PMPI_Errhandler_create",
]
# The C++ bindings of MPI-2: MPI::ERRORS_THROW_EXCEPTIONS, and MPI::Comm::Create_errhandler.
_CXX_ERROR_HANDLERS = ("_ZN3MPI23ERRORS_THROW_EXCEPTIONSE", "_ZN3MPI4Comm17Create_errhandlerEPFvRS0_PizE")
# Bindings name all of these only to offer them.
_BINDINGS = re.compile(r"libmpi(ch)?_?(cxx|fort|mpifh|usempi)")

_THROWS = ("__cxa_throw", "__cxa_rethrow", "__gxx_personality_v0", "_Unwind_RaiseException")
_UNWINDERS = re.compile(r"lib(gcc_s|unwind)[-.]")
_STANDARD_THROWS = re.compile(r"_ZSt\d+(__throw_|rethrow_exception)")
_STACK_WALKS = ("backtrace", "_Unwind_Backtrace")


def risk(elf: ElfFile, is_runtime: bool = False) -> str | None:
    """Why a process that maps this file must keep its return addresses, as words that follow the file's name.

    `is_runtime` says that the file is one of the traced libraries or their bindings. Those handle errors and cancel
    threads for themselves, and count only if they are built on user-level threads.
    """
    if not _GO_SECTIONS.isdisjoint(elf.section_names) or all(name in elf.c_functions for name in _GO_FUNCTIONS):
        return "is written in Go, which switches stacks"
    if library := stack_switcher(elf, is_runtime):
        return f"switches stacks ({library})"
    if (is_runtime and not elf.is_executable) or _BINDINGS.match(elf.soname or ""):
        return None
    return _unwinding_risk(elf, _Names(elf))


def stack_switcher(elf: ElfFile, is_runtime: bool = False) -> str | None:
    """With what this file may park a call in progress, and make others meanwhile on another stack."""
    names = _Names(elf)
    for name, library in _THREAD_LIBRARIES.items():
        if names.imports_or_defines(name):
            return library
    if (is_runtime and not elf.is_executable) or _SWITCHES_FOR_ITSELF.match(elf.soname or ""):
        return None
    for name, library in _STACK_SWITCHES.items():
        # Sanitizers define swapcontext to watch it. Any other definition was linked in to be used.
        if names.calls(name) or (library != "ucontext" and name in elf.c_functions):
            return library
    return None


def may_throw(elf: ElfFile) -> bool:
    """Whether this file throws or catches exceptions."""
    names = _Names(elf)
    return any(map(names.imports_or_defines, _THROWS)) or any(map(_STANDARD_THROWS.match, elf.imports))


def leaves_waits(elf: ElfFile) -> str | None:
    """How this file may unwind a thread out of the C library's I/O or waits, as words that follow its name."""
    names = _Names(elf)
    if names.calls("pthread_cancel"):
        return "cancels threads"
    return "may throw from a stream's callback" if names.calls("fopencookie") and may_throw(elf) else None


def asks_the_loader(elf: ElfFile) -> bool:
    """The loader knows who asks by the return address, which a function that jumps to it shares."""
    return any(map(_Names(elf).calls, ("dlopen", "dlmopen", "dlsym", "dlvsym")))


def unwinds(elf: ElfFile) -> bool:
    """Whether, other than by cancelling, this file may need the return address of any function that is running."""
    if _UNWINDERS.match(elf.soname or ""):
        return False
    names = _Names(elf)
    # The personality routine runs C's cleanups on pthread_exit. Many libraries take a backtrace only as they crash.
    walks = elf.is_executable and any(map(names.calls, _STACK_WALKS))
    return may_throw(elf) or names.calls("__gcc_personality_v0") or walks


def _unwinding_risk(elf: ElfFile, names: "_Names") -> str | None:
    if any(map(names.calls, _ERROR_HANDLER_MAKERS)):
        if may_throw(elf):
            return "may throw an exception from an MPI error handler"
        if any(map(names.calls, _STACK_WALKS)):
            return "may take a backtrace in an MPI error handler"
    if any(name.startswith("libmpi") for name in elf.needed) and any(map(elf.has_dynamic_name, _CXX_ERROR_HANDLERS)):
        return "has MPI throw C++ exceptions"
    # Many libraries cancel helper threads of their own, which are never inside a traced call.
    if names.calls("pthread_cancel") and (elf.is_executable or any(map(library_by_prefix, elf.imports))):
        return "cancels threads, whose cleanup would be skipped"
    return None


class _Names:
    def __init__(self, elf: ElfFile) -> None:
        self._elf = elf
        # A static program imports nothing, but holds little that it does not call.
        self._linked_in: Collection[str] = elf.c_functions if elf.is_executable and not elf.needed else ()

    def calls(self, name: str) -> bool:
        if name.startswith(("MPI_", "PMPI_")) and self._elf.is_executable:  # MPI alone may be linked statically
            return self.imports_or_defines(name)
        return name in self._elf.imports or name in self._linked_in

    def imports_or_defines(self, name: str) -> bool:
        return name in self._elf.imports or name in self._elf.c_functions
