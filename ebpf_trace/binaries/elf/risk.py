"""Telling from a mapped file that a return probe could harm the process.

A return probe replaces a call's return address by the kernel's own, for as long as the call is in progress. That does
harm in two ways:

- An unwinder cannot get past the replaced address, so an exception or a backtrace fails.
- The kernel assumes that a thread has one stack. When a probed call begins at a higher address than one in progress,
  the kernel concludes that `longjmp` left the older call, and forgets its return address. If that call does return, the
  process gets SIGILL or goes to the wrong place. See cleanup_return_instances in kernel/events/uprobes.c.

So `longjmp` does no harm, but user-level threads and signal handlers on an alternate stack do.
"""

import re
from collections.abc import Collection

from ebpf_trace.binaries.elf.file import ElfFile
from ebpf_trace.catalog.roles import library_by_prefix

_GO_SECTIONS = frozenset((".go.buildinfo", ".gopclntab", ".note.go.buildid"))
_GO_FUNCTIONS = ("_cgo_topofstack", "crosscall2")

# Libraries of user-level threads, each recognised by a function that it defines and its users call.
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
# These libraries switch stacks only for a feature of their own, during which no traced call is in progress.
# A Python wheel adds a hash to the names of the libraries that it brings.
_SWITCHES_FOR_ITSELF = re.compile(r"lib(c|crypto|boost_context|tbb|systemd|mariadb|unwind|[at]san)(-[0-9a-f]+)*\.so")

_ERROR_HANDLER_MAKERS = [
    *(f"{prefix}MPI_{kind}_create_errhandler" for prefix in ("", "P") for kind in ("Comm", "Win", "File", "Session")),
    "MPI_Errhandler_create",
    "PMPI_Errhandler_create",
]
# The C++ bindings of MPI-2: MPI::ERRORS_THROW_EXCEPTIONS, and MPI::Comm::Create_errhandler.
_CXX_ERROR_HANDLERS = ("_ZN3MPI23ERRORS_THROW_EXCEPTIONSE", "_ZN3MPI4Comm17Create_errhandlerEPFvRS0_PizE")
# MPI's language bindings refer to all of these functions, but only to offer them to a program.
_BINDINGS = re.compile(r"libmpi(ch)?_?(cxx|fort|mpifh|usempi)")

_THROWS = ("__cxa_throw", "__cxa_rethrow", "__gxx_personality_v0", "_Unwind_RaiseException")
_UNWINDERS = re.compile(r"lib(gcc_s|unwind)[-.]")
_STANDARD_THROWS = re.compile(r"_ZSt\d+(__throw_|rethrow_exception)")
_STACK_WALKS = (
    *("backtrace", "_Unwind_Backtrace", "unw_backtrace"),
    *("unw_step", "_ULx86_64_step", "_Ux86_64_step", "_ULaarch64_step", "_Uaarch64_step"),
)
_MPI_C_FUNCTION = re.compile(r"MPI_[A-Z][a-z_]*[a-z]$")


def risk(elf: ElfFile, is_runtime: bool = False) -> str | None:
    """Why a process that maps this file must keep its return addresses, or None. The words follow the file's name.

    `is_runtime` says that the file is one of the traced libraries or their bindings. Those handle errors and cancel
    threads internally, which does no harm. They are a risk only if they are built on user-level threads, or are another
    tool's wrappers.
    """
    if not _GO_SECTIONS.isdisjoint(elf.section_names) or all(name in elf.c_functions for name in _GO_FUNCTIONS):
        return "is written in Go, which switches stacks"
    if library := stack_switcher(elf, is_runtime):
        return f"switches stacks ({library})"
    if any(map(_Names(elf).calls, _STACK_WALKS)) and is_wrapper(elf):
        return "wraps traced functions, and takes backtraces"
    if (is_runtime and not elf.is_executable) or _BINDINGS.match(elf.soname or ""):
        return None
    return _unwinding_risk(elf, _Names(elf))


def stack_switcher(elf: ElfFile, is_runtime: bool = False) -> str | None:
    """The means by which this file may suspend a call and make others on another stack meanwhile, or None."""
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
    return "sigaltstack" if names.calls("sigaltstack") and _handler_may_call_runtime(elf, is_runtime) else None


def may_throw(elf: ElfFile) -> bool:
    """Whether this file throws or catches exceptions."""
    names = _Names(elf)
    return any(map(names.imports_or_defines, _THROWS)) or any(map(_STANDARD_THROWS.match, elf.imports))


def leaves_waits(elf: ElfFile) -> str | None:
    """How this file may unwind a thread out of the C library's I/O or waits, or None. The words follow its name."""
    names = _Names(elf)
    if names.calls("pthread_cancel"):
        return "cancels threads"
    return "may throw from a stream's callback" if names.calls("fopencookie") and may_throw(elf) else None


def asks_the_loader(elf: ElfFile) -> bool:
    """Whether this file calls `dlopen` or its relatives, which identify their caller by the return address.

    A function that tail-calls one of them passes on its own return address, so that address must not be replaced.
    """
    return any(map(_Names(elf).calls, ("dlopen", "dlmopen", "dlsym", "dlvsym")))


def unwinds(elf: ElfFile) -> bool:
    """Whether this file may unwind or walk the stack through any function. Cancelling a thread does not count."""
    if _UNWINDERS.match(elf.soname or ""):
        return False
    names = _Names(elf)
    # The personality routine runs C's cleanups on pthread_exit. Many libraries take a backtrace only as they crash.
    walks = elf.is_executable and any(map(names.calls, _STACK_WALKS))
    return may_throw(elf) or names.calls("__gcc_personality_v0") or walks


def _handler_may_call_runtime(elf: ElfFile, is_runtime: bool) -> bool:
    """Whether a signal handler in this file may call a parallel library.

    Most files that install an alternate stack, such as Python, do so only to report a crash, and call no such library.
    """
    if is_runtime:  # The library is linked into the program, so its calls are not imports.
        return True
    if not any(map(library_by_prefix, elf.imports)):
        return False
    from ebpf_trace.binaries.code.callbacks import callback_may_call  # few files get this far

    return callback_may_call(elf, library_by_prefix)


def is_wrapper(elf: ElfFile) -> bool:
    """Whether this file is a tool, such as mpiP, that defines a library's functions and passes the calls on."""
    defined = elf.c_functions
    if any(name[0] in "Pp" and name[1:] in defined and library_by_prefix(name[1:]) for name in elf.imports):
        return True
    # Other wrappers find the real function with dlsym. A real MPI defines the PMPI names too.
    return "dlsym" in elf.imports and "PMPI_Init" not in defined and any(map(_MPI_C_FUNCTION.match, defined))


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
    """Which functions a file calls, whether it imports them or has them linked in."""

    def __init__(self, elf: ElfFile) -> None:
        self._elf = elf
        # A static program imports nothing. But the linker leaves out most functions that it does not call.
        self._linked_in: Collection[str] = elf.c_functions if elf.is_executable and not elf.needed else ()

    def calls(self, name: str) -> bool:
        if name.startswith(("MPI_", "PMPI_")) and self._elf.is_executable:  # MPI alone may be linked statically
            return self.imports_or_defines(name)
        return name in self._elf.imports or name in self._linked_in

    def imports_or_defines(self, name: str) -> bool:
        return name in self._elf.imports or name in self._elf.c_functions
