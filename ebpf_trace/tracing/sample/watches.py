"""Keeps the kernel's list of the threads to check."""

import time
from collections.abc import Mapping
from heapq import heappop, heappush

from ebpf_trace.kernel.sampler_records import Watch
from ebpf_trace.kernel.sampling import KernelSampler
from ebpf_trace.tracing.jobs import tenant_of
from ebpf_trace.tracing.notes import Notes
from ebpf_trace.tracing.sample.sampled_process import SampledProcess, SampledThread
from ebpf_trace.tracing.settings import Settings
from ebpf_trace.tracing.shares import KERNEL_TABLES, Tenant

_FULL = "Some threads were not sampled while off the CPU, as there were too many. Raise --max-threads."


class Watches:
    def __init__(self, settings: Settings, kernel: KernelSampler, notes: Notes) -> None:
        self._kernel = kernel
        self._notes = notes
        self._shares = settings.shares(kernel.watches.entries, KERNEL_TABLES)
        self._tenants: dict[int, Tenant] = {}
        """Who holds each record that is in use."""
        self._free: list[int] = []

    def refresh(self, processes: Mapping[int, SampledProcess]) -> None:
        """Finds the threads that have begun or ended, or have made their first traced call. The keys are serials."""
        found = {(watch.serial, watch.task): watch for watch in self._kernel.find_threads()}
        for serial, process in processes.items():
            for task, thread in list(process.threads.items()):
                watch = found.get((serial, task))
                if thread.watch is not None:
                    record = self._kernel.watches[thread.watch]
                    thread.faults = max(record.faults - thread.first_faults, 0)
                    if watch and watch.tid == thread.tid:
                        record.thread = watch.thread
                        thread.makes_calls |= bool(watch.thread)
                        if thread.is_service is None:
                            thread.is_service = process.traced.is_service_thread(thread.tid)
                        continue
                    self._release(thread.watch)
                process.end_thread(task)
        for (serial, task), watch in found.items():
            if (owner := processes.get(serial)) and task not in owner.threads and owner.traced.ended_ns is None:
                self._add(owner, watch)
        self._kernel.control.watches = max(self._tenants, default=-1) + 1

    def forget(self, process: SampledProcess) -> None:
        for thread in process.threads.values():
            if thread.watch is not None:
                self._release(thread.watch)

    def _add(self, process: SampledProcess, watch: Watch) -> None:
        tenant = tenant_of(process.traced.identity)
        if not self._shares.take(tenant):
            self._notes.add(_FULL, process.traced.identity)
            return
        index = heappop(self._free) if self._free else len(self._tenants)
        self._tenants[index] = tenant
        process.threads[watch.task] = SampledThread(watch.tid, index, bool(watch.thread), first_faults=watch.faults)
        # A tick may be reading the record, so the serial that makes it valid is written last.
        serial, watch.serial, watch.checked_ns = watch.serial, 0, time.monotonic_ns()
        self._kernel.watches[index] = watch
        self._kernel.watches[index].serial = serial

    def _release(self, index: int) -> None:
        self._kernel.watches[index].serial = 0
        self._shares.give_back(self._tenants.pop(index))
        heappush(self._free, index)
