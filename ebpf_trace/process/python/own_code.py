"""Tells the user's Python from the standard library and the installed packages, by the paths that the code has."""

import re
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from ebpf_trace.process.python.interpreter import is_interpreter

_PACKAGES = re.compile(r".*/(?:site|dist)-packages/(?:[^/]+\.egg/)?(.+)")
_STANDARD = re.compile(r".*/(?:lib(?:64)?/python3\.\d+t?|python3\d+t?\.zip)/(.+)|<frozen (.+)>")
_LAUNCHER_SCRIPT = re.compile(r"(?:.*/)?bin/[^/.]+")
_TYPED = ("<string>", "<stdin>")
_WORKER_BEGINS = ("_bootstrap", "multiprocessing/process.py")
_SERVERS_BETWEEN = {"multiprocessing/spawn.py": 0, "multiprocessing/forkserver.py": 1}


class Source(NamedTuple):
    module: str
    """The path within its package, or the file's name if it is not installed."""
    package: str | None = None
    """The top level of an installed one. It is empty for the standard library, and for code that has no file."""


@lru_cache(maxsize=1024)
def source_of(path: str) -> Source:
    if found := _PACKAGES.fullmatch(path):
        return Source(found[1], found[1].partition("/")[0])
    if found := _STANDARD.fullmatch(path):
        return Source(found[1] or f"{found[2].replace('.', '/')}.py", "")
    return Source(path, "") if path.startswith("<") else Source(path.rpartition("/")[2])


def is_installed(path: str) -> bool:
    """Whether a file, of Python or of machine code, belongs to an installed package or to the standard library."""
    return source_of(path).package is not None


def comes_with_python(path: str, python_path: str | None = None) -> bool:
    """Whether a file of machine code is an interpreter or is installed in one.

    Given the path of the process's Python executable, the libraries beside that and the system's count too.
    """
    prefix = python_path.rsplit("/", 2)[0] if python_path else None
    is_beside = prefix is not None and path.startswith((f"{prefix}/lib/", f"{prefix}/lib64/", "/usr/lib", "/lib"))
    return is_beside or is_installed(path) or is_interpreter(path.rpartition("/")[2])


def program_of(main_thread: Sequence[tuple[str, str]]) -> str | None:
    """The installed package that is the program itself, given the main thread's functions and paths, outermost first.

    It is the last one that `runpy` ran, as for `python -m`, or else the one that a script in a `bin` folder called.
    In `python -m mpi4py solver.py`, the last is solver.py, and so no package is the program.
    """
    sources = [source_of(path) for _, path in main_thread]
    # An exit handler's stack, or a torn one, can begin in any package.
    is_script = bool(sources) and main_thread[0][0] == "<module>" and not sources[0].module.endswith("/__init__.py")
    program = sources[0] if is_script else None
    if len(sources) > 1 and _LAUNCHER_SCRIPT.fullmatch(main_thread[0][1]) and main_thread[1][0] != "<module>":
        program = sources[1] if all(each.package is not None for each in sources[1:]) else None
    for ((function, _), caller), ((inner, _), called) in pairwise(zip(main_thread, sources, strict=True)):
        if (function, caller.module, inner) == ("_run_code", "runpy.py", "<module>"):
            program = called
    return (program.package or None) if program else None


def is_own(path: str, program: str | None, is_typed: bool) -> bool:
    """`is_typed` is for a program that came from `-c` or standard input."""
    package = source_of(path).package
    return package in (None, program) or (is_typed and path in _TYPED)


def is_typed(main_thread: Sequence[tuple[str, str]]) -> bool:
    """Whether the program has no file. multiprocessing starts its workers with `-c` too, which does not count."""
    paths = [path for _, path in main_thread][:2]
    return bool(paths) and paths[0] in _TYPED and not source_of(paths[-1]).module.startswith("multiprocessing/")


def first_of_process(frames: Sequence[tuple[str, str]]) -> int:
    """The index of the first frame that is this process's own doing. A forked worker has its parent's above that."""
    return max(_worker_beginnings(frames), default=0)


def generations_below_program(main_thread: Sequence[tuple[str, str]]) -> int:
    """How far up the ancestor is that started a worker's interpreter anew. 0 if the stack shows the program itself."""
    starter = source_of(main_thread[1][1]).module if len(main_thread) > 1 else ""
    workers = len(_worker_beginnings(main_thread))
    return workers + _SERVERS_BETWEEN[starter] if workers and starter in _SERVERS_BETWEEN else 0


def _worker_beginnings(frames: Sequence[tuple[str, str]]) -> list[int]:
    begins = (index for index, (function, _) in enumerate(frames) if function == _WORKER_BEGINS[0])
    return [index for index in begins if source_of(frames[index][1]).module == _WORKER_BEGINS[1]]
