"""Giving each traced process a record in the kernel, and accounts for its job and its user."""

import itertools
import threading
from collections import Counter, deque
from collections.abc import Hashable
from dataclasses import dataclass

from ebpf_trace.kernel.constants import MARKERS_OFF, NODE_ACCOUNT, OVERFLOW_SLOTS, REQUESTS_OFF, ProcessFlag
from ebpf_trace.kernel.maps import UNACCOUNTED, Accounts, Maps
from ebpf_trace.tracing.attach.probed_process import ProbedProcess
from ebpf_trace.tracing.jobs import JobLabels
from ebpf_trace.tracing.settings import Settings
from ebpf_trace.tracing.shares import KERNEL_TABLES, PROCESS_SLOTS, Tenant
from ebpf_trace.tracing.traced_process import Slot


class Slots:
    """Only the control thread uses it."""

    def __init__(self, settings: Settings, maps: Maps) -> None:
        self._maps = maps
        self._free = deque(range(OVERFLOW_SLOTS, maps.processes.entries))
        self._shares = settings.shares(len(self._free), PROCESS_SLOTS)
        self._serials = itertools.count(OVERFLOW_SLOTS + 1)
        self.accounts = AccountTable(maps)
        if settings.shared_node:
            maps.control.job_multiple, maps.control.user_multiple = KERNEL_TABLES

    def has_room(self, tenant: Tenant) -> bool:
        return self._shares.fits(tenant)

    def take(self, tenant: Tenant, labels: JobLabels) -> Slot:
        """With no room, it gives an overflow slot."""
        accounts = self.accounts.open(tenant, labels)
        if not self._shares.take(tenant):
            return Slot(0, 0, accounts)
        slot = Slot(self._free.popleft(), next(self._serials), accounts)
        self._maps.processes.clear(slot.number)
        self._maps.processes[slot.number].serial = slot.serial
        return slot

    def enrol(self, process: ProbedProcess) -> None:
        """From now on the probes know that the process is no bystander. They record nothing until `activate`."""
        slot = process.slot
        if slot.serial:
            process.job.slots.add(slot.number)
            record = self._maps.processes[slot.number]
            record.markers_cut_ns = MARKERS_OFF if process.job.markers_off else 0
            record.requests_cut_ns = REQUESTS_OFF if process.job.requests_off else 0
            self._maps.enrol(process.handle.pidfd, slot.number, process.job.number, slot.accounts)

    def activate(self, process: ProbedProcess) -> None:
        """Call it once the process's links are there, and again when its timing changes."""
        slot, inspection = process.slot, process.inspection
        if slot.serial:
            record = self._maps.processes[slot.number]
            switches = any(facts.switches_stacks for facts in inspection.facts.values())
            kept = record.flags & ProcessFlag.SWITCHES_STACKS
            record.flags = ProcessFlag.ACTIVE | inspection.timing | kept | switches * ProcessFlag.SWITCHES_STACKS
        else:
            # There is one overflow slot for each timing.
            overflow = inspection.timing % OVERFLOW_SLOTS
            self._maps.enrol(process.handle.pidfd, overflow, process.job.number, slot.accounts)

    def retire(self, process: ProbedProcess) -> None:
        """Stops the probes from writing to the process's records."""
        self._maps.withdraw(process.handle.pidfd)
        if process.slot.serial:
            process.job.slots.discard(process.slot.number)
            record = self._maps.processes[process.slot.number]
            record.serial = record.flags = 0

    def give_back(self, slot: Slot, tenant: Tenant) -> None:
        """Call it once the process's records have been read and freed."""
        self.accounts.close(tenant)
        if slot.serial:
            self._free.appendleft(slot.number)
            self._shares.give_back(tenant)


@dataclass(slots=True)
class _Account:
    index: int
    labels: JobLabels | None
    """None for a user's account."""
    lost_before: Counter[str]
    processes: int = 0


class AccountTable:
    """The kernel's accounts, which count what a job holds of the tables and what it has lost.

    The control thread opens and closes them. Any thread may ask what a job has lost.
    """

    def __init__(self, maps: Maps) -> None:
        self._maps = maps
        self._free = deque(range(NODE_ACCOUNT + 1, min(UNACCOUNTED)))
        self._open: dict[Hashable, _Account] = {}
        self._lost_in_closed: dict[JobLabels, Counter[str]] = {}
        self._lock = threading.Lock()

    def open(self, tenant: Tenant, labels: JobLabels) -> Accounts:
        with self._lock:
            return Accounts(self._use(tenant, labels, UNACCOUNTED.job), self._use(tenant.uid, None, UNACCOUNTED.user))

    def _use(self, holder: Hashable, labels: JobLabels | None, fallback: int) -> int:
        if holder not in self._open:
            index = self._free.popleft() if self._free else fallback
            self._open[holder] = _Account(index, labels, Counter(self._maps.lost(index)))
        self._open[holder].processes += 1
        return self._open[holder].index

    def close(self, tenant: Tenant) -> None:
        with self._lock:
            for holder in (tenant, tenant.uid):
                account = self._open[holder]
                account.processes -= 1
                if account.processes:
                    continue
                del self._open[holder]
                if account.labels and (lost := self._lost_in(account)):
                    self._lost_in_closed.setdefault(account.labels, Counter()).update(lost)
                if account.index not in UNACCOUNTED:
                    self._free.append(account.index)

    def lost_by(self, job: JobLabels) -> dict[str, int]:
        with self._lock:
            accounts = (self._lost_in(account) for account in self._open.values() if account.labels == job)
            lost = sum(accounts, self._lost_in_closed.get(job, Counter()))
        return {reason: lost[reason] for reason in self._maps.lost()}

    def forget(self, job: JobLabels) -> None:
        with self._lock:
            self._lost_in_closed.pop(job, None)

    def _lost_in(self, account: _Account) -> Counter[str]:
        return Counter(self._maps.lost(account.index)) - account.lost_before
