"""Putting probes on what a process has mapped, in the way that is safe for it."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from ebpf_trace.binaries.elf.file import BadElf
from ebpf_trace.kernel.maps import Maps
from ebpf_trace.kernel.records import C
from ebpf_trace.tracing import survey
from ebpf_trace.tracing.files import Files, Mapped
from ebpf_trace.tracing.member import Member
from ebpf_trace.tracing.probing import Probing
from ebpf_trace.tracing.recorder import Recorder
from ebpf_trace.tracing.rivals import Rivals
from ebpf_trace.tracing.settings import Settings
from ebpf_trace.tracing.sites import TableFull
from ebpf_trace.tracing.slots import Slots

RIVAL = "Another ebpf-trace is tracing this job too. Each keeps its own budget, so together they cannot keep to either."
_SLOW_FORKS = (
    "Probing the system's libraries takes about 0.1 s for each new process. That is outside the budget and the "
    "estimated overhead, and shows as time in its parent's fork and wait."
)


class Outfitter:
    def __init__(
        self,
        settings: Settings,
        maps: Maps,
        files: Files,
        slots: Slots,
        probing: Probing,
        recorder: Recorder,
        note: Callable[[str], None],
    ) -> None:
        self._settings = settings
        self._maps = maps
        self._files = files
        self._slots = slots
        self._probing = probing
        self._recorder = recorder
        self._note = note
        self._rivals = Rivals()
        self._waiting: dict[Member, None] = {}
        self._newcomers = 0
        self.has_rival = False

    def equip(self, member: Member, late: bool) -> None:
        """Asks for the probes. `late` says that it may have called its new libraries. Raises Gone or Unreadable."""
        if not member.fresh and not member.traced:
            return
        libraries = [mapped for mapped in member.fresh if mapped.file.functions]
        if libraries or (member.traced and member.fresh):
            self._choose_timing(member, late)
        if libraries:
            survey.identify(member, self._files, self._settings.telling_libs)
            if member.slot < 0:
                self._enrol(member)
                self._warn_of_forks(member, late)
        if member.traced and any(mapped.file.switches_stacks for mapped in member.fresh):
            self._waiting[member] = None
        fresh, member.fresh = member.fresh, []
        for mapped in libraries:
            self._install_layout(member, mapped)
            file = mapped.file
            if file not in member.traced:
                member.traced.add(file)
                known = member.identity.libraries
                member.identity = replace(member.identity, libraries=(*known, *file.libraries))
                self._probing.join(member, file)
                self._waiting[member] = None
                if late:
                    member.inexact.update(library.lib for library in file.libraries)
                    self._note(
                        "Libraries that are loaded while tracing are probed a moment later: calls may be missed."
                    )
        if fresh:
            self._add_named_bodies(member)
        overdue = member.exit_due_ns and member.exit_due_ns <= time.monotonic_ns()
        if member.traced and (libraries or overdue) and member.pid not in member.target.threads():
            member.inexact |= member.libs()
            self._note(f"The main thread of {member.comm} has exited. The kernel may not trace its other threads.")

    def _enrol(self, member: Member) -> None:
        if not self._slots.has_room(member):
            self._recorder.reap()
        self._slots.give(member)
        if not member.serial:
            share = "a user's share of " * self._settings.fair_share
            self._note(
                f"More than {share}{self._settings.limits.processes:,} processes ran at once. Raise --max-processes."
            )
        if self._rivals.claim(member.pid):
            self.has_rival = True
            self._note(RIVAL)

    def _warn_of_forks(self, member: Member, late: bool) -> None:
        """The system's libraries take a link for each process, and the kernel stalls forks while it changes one."""
        if (late or member.held) and member.libs() & self._settings.system_libs:
            self._newcomers += 1
            if self._newcomers > 1:
                self._note(_SLOW_FORKS)

    def _choose_timing(self, member: Member, late: bool) -> None:
        choice = self._settings.return_probes
        if member.at_exits or choice == "always":
            return
        risk = survey.risk_of(member) if choice == "auto" else None
        timing = C.PROCESS_AT_EXITS
        if risk:
            self._note(
                f"{member.target.comm()} is timed at its functions' exits, which leaves return addresses alone: {risk}."
            )
        elif choice == "auto":
            hazards = survey.hazards_of(member)
            timing = member.timing | sum(hazards)
            if timing == member.timing:
                return
            self._note(
                f"Some functions of {member.target.comm()} are timed at their exits, which leaves return addresses "
                f"alone: {' and '.join(hazards.values())}."
            )
        member.timing = timing
        if member.traced:
            moved = self._probing.leave(member, now=True, only_mistimed=True)
            member.bodies = {at: site for at, site in member.bodies.items() if member.file_at(at) not in moved}
            for file in member.traced:
                self._probing.join(member, file)
            self._waiting[member] = None
            if late or len(member.target.threads()) > 1:
                member.inexact.update(library.lib for file in moved for library in file.libraries)

    def _install_layout(self, member: Member, mapped: Mapped) -> None:
        mapping, file = mapped
        with suppress(BadElf):
            if member.serial and file.layout:
                # An executable mapping starts at a page, which may begin before the code does.
                code = file.functions[0].symbol.address
                bias = mapping.start + file.elf.offset(code) - mapping.offset - code
                abi = self._maps.processes[member.slot].abi
                file.layout.install(abi, bias, member.identity.rank, member.identity.world_size)

    def _add_named_bodies(self, member: Member) -> None:
        """Any other body is probed once a region has named it, and so misses its first run."""
        named = [(mapping, offset) for mapping, file in member.mapped.items() if file for offset in file.bodies]
        if named and any(self._probing.opens_regions(member, file) for file in member.traced):
            for mapping, offset in named:
                address = mapping.start + offset - mapping.offset
                if mapping.start <= address < mapping.end and address not in member.bodies:
                    self.add_body(member, address)

    def add_body(self, member: Member, address: int) -> None:
        mapping = member.mapping_at(address)
        if mapping and (file := member.mapped[mapping]):
            with suppress(BadElf, TableFull):
                site = self._probing.add_body(member, file, address - mapping.start + mapping.offset)
                if site is not None:
                    member.bodies[address] = site

    def go_live(self) -> bool:
        """Once the links are there. Returns whether any process did."""
        waiting, self._waiting = self._waiting, {}
        now_ns = time.monotonic_ns()
        gaps = self._recorder.gaps(now_ns)
        for member in waiting:
            member.began_ns = member.began_ns or now_ns
            for lib in {library.lib for file in member.traced for library in file.libraries} - member.since_ns.keys():
                member.gaps_before[lib], member.since_ns[lib] = gaps, now_ns
            self._slots.activate(member)
        return bool(waiting)

    def dismiss(self, member: Member) -> None:
        """It has exited, or called exec."""
        self._waiting.pop(member, None)
        self._probing.leave(member)
        if member.slot >= 0:
            self._rivals.give_up(member.pid)
        now_ns = time.monotonic_ns()
        member.gaps_at_end = self._recorder.gaps(now_ns)
        if member.slot >= 0:
            self._slots.retire(member)
        # From here on the recorder may take it, and closes its target.
        member.ended_ns = now_ns
        if not member.serial:
            member.target.close()

    def close(self) -> None:
        self._rivals.close()
