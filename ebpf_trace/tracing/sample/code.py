"""Whose code a sample is in: the program's, a parallel library's, or that of a library which the program only calls."""

import weakref
from bisect import bisect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ebpf_trace.catalog.load import Catalog
from ebpf_trace.catalog.model import Api
from ebpf_trace.catalog.roles import Role, with_role
from ebpf_trace.process.files import ContentId, MappedFile
from ebpf_trace.process.python.own_code import comes_with_python
from ebpf_trace.process.stacks.own_code import is_support
from ebpf_trace.text import printable
from ebpf_trace.tracing.follow.inspection import Inspection


@dataclass(eq=False)
class Module:
    """One build of a file, as one user's processes map it. It does not keep the file open."""

    name: str
    is_own: bool = False
    is_executable: bool = False
    is_runtime: bool = False
    """It is a parallel library, or a plugin of one."""
    runs_user_code: bool = False
    makes_ranks: bool = False
    apis: Sequence[tuple[int, int, Api]] = ()
    """The parallel libraries' functions in it, each after the offsets of its start and its end."""
    is_borrowed: bool = False
    """It is Python's interpreter, a framework or an installed package. It works for the program, but is not blamed."""
    traced: Sequence[tuple[int, int, Api]] = ()
    """As `apis`, for every traced function."""
    looks_inside: int = 0
    looks_outside: int = 0
    """How many looks found a thread here inside a wait, and outside one."""
    looks_without_table: int = 0

    @property
    def serves_runtime(self) -> bool:
        """Whether time here is waiting, as far as is known. Only looks reveal a library that MPI uses, such as UCX."""
        return self.is_runtime or (
            self.is_own and not self.is_executable and self.looks_inside > self.looks_outside == 0
        )

    @property
    def is_users(self) -> bool:
        return self.is_own and not self.is_borrowed

    def api_at(self, offset: int) -> Api | None:
        return _around(self.apis, offset)

    def traced_at(self, offset: int) -> Api | None:
        return _around(self.traced, offset)


def _around(functions: Sequence[tuple[int, int, Api]], offset: int) -> Api | None:
    index = bisect(functions, offset, key=lambda each: each[0]) - 1
    return functions[index][2] if index >= 0 and offset < functions[index][1] else None


NOWHERE = Module("")
"""Code that is in no file, or in none that is known."""


class Place(NamedTuple):
    module: Module
    offset: int

    @property
    def communicates(self) -> bool:
        """Whether it is in MPI or SHMEM."""
        api = self.module.api_at(self.offset)
        return api.lib in with_role(Role.RANKS) if api else self.module.makes_ranks


class Modules:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._runtimes = catalog.runtimes
        self._threading = catalog.with_role(Role.THREADS)
        self._ranks = catalog.with_role(Role.RANKS)
        self._known: weakref.WeakValueDictionary[tuple[ContentId, int, bool], Module] = weakref.WeakValueDictionary()

    def of(self, file: MappedFile, inspection: Inspection, uid: int, python_path: str | None) -> Module:
        """`python_path` is the file of the process's interpreter, unless a program of the user's embeds that."""
        is_borrowed = comes_with_python(file.path, python_path)
        key = file.content, uid, is_borrowed
        return self._known.get(key) or self._known.setdefault(key, self._describe(file, inspection, is_borrowed))

    def _describe(self, file: MappedFile, inspection: Inspection, is_borrowed: bool) -> Module:
        facts, plan = inspection.facts.get(file), inspection.plans.get(file)
        is_executable = bool(facts and facts.is_executable)
        # A file that is not named after a library only has a copy of it, as many have of cudart.
        libs = {lib for lib in (facts.libs if facts else ()) if lib in file.name.lower()}
        libs = set() if is_executable else self._runtimes & libs.union(self._catalog.with_plugin(file.name))
        is_framework = bool(libs & self._catalog.embedded)
        libs -= self._catalog.embedded
        traced = []
        for function in facts.functions if facts and plan else ():
            if plan:
                start = function.symbol.address - plan.code_address + plan.code_offset
                traced.append((start, start + function.symbol.size, function.api))
        traced.sort(key=lambda each: each[0])
        return Module(
            printable(file.name),
            is_own=is_executable or not (libs or is_framework or is_support(file.name)),
            is_executable=is_executable,
            is_runtime=bool(libs),
            runs_user_code=bool(libs & self._threading),
            makes_ranks=bool(libs & self._ranks),
            apis=[each for each in traced if each[2].lib in self._runtimes],
            is_borrowed=is_borrowed or is_framework,
            traced=traced,
        )


def interpret(stack: Sequence[Place]) -> tuple[bool, tuple[Place, ...]]:
    """Whether a stack is inside a wait, and the frames worth keeping: the program's, and the one that it called.

    Stacks are outermost first.
    """
    own: list[Place] = []
    called: Place | None = None
    waiting = calls_back = False
    for place in stack:
        module, api = place.module, place.module.api_at(place.offset)
        if api or module.is_runtime:
            if waiting and not calls_back:
                continue
            called = called if waiting else place
            if api and api.worth == 0 and api.category != "poll":  # Reading a clock is no wait.
                return False, (*own, place)
            waiting, calls_back = True, api.runs_user_code if api else module.runs_user_code
        elif module.is_own and (not waiting or calls_back or (module.is_executable and not module.apis)):
            own.append(place)
            called, waiting = None, False
        elif module.is_borrowed and waiting and calls_back:  # A framework's parallel region is at work.
            called, waiting = place, False
        elif own:
            called = called or place
    return waiting, (*own, called) if called else tuple(own) or tuple(stack[-1:])
