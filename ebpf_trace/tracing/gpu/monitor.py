"""Keeps an NVML child running while a traced process has a GPU library, and keeps what it says."""

import threading
import time
from collections.abc import Iterable
from contextlib import closing

from ebpf_trace.catalog.gpu import gpu_runtime
from ebpf_trace.catalog.load import Catalog
from ebpf_trace.catalog.roles import Role
from ebpf_trace.kernel.maps import Maps
from ebpf_trace.linux import procfs
from ebpf_trace.profile.model import Process
from ebpf_trace.tracing.gpu.child import CURE, NvmlChild, has_driver
from ebpf_trace.tracing.gpu.ledger import GpuLedger, GpuUser
from ebpf_trace.tracing.gpu.messages import EVERY_S, Failed, Message, Reading, Started, XidEvent
from ebpf_trace.tracing.jobs import tenant_of
from ebpf_trace.tracing.notes import Notes
from ebpf_trace.tracing.traced_process import TracedProcess

_SILENT_S = 5
_SILENT_AT_START_S = 15
"""NVML takes a second or two to wake each GPU that nothing is using."""
_RETRY_S = 60
_SETTLE_NS = 2_000_000_000
"""By then, a process that works on a GPU which can be read has been seen there."""
_LINGER_S = 5
"""A script of short programs must not start NVML anew for each."""


class GpuMonitor:
    """Any thread may use it. Its own thread starts with the first such process, and holds no lock while it waits."""

    def __init__(self, catalog: Catalog, maps: Maps, notes: Notes) -> None:
        self._libs = catalog.with_role(Role.GPU_RUNTIME)
        self._maps = maps
        self._notes = notes
        self._on_host = procfs.in_first_pid_namespace()
        self._ledger = GpuLedger()
        self._running: dict[int, TracedProcess] = {}
        self._lock = threading.Lock()
        self._wanted = threading.Event()
        self._stopping = threading.Event()
        self._unreadable: dict[int, tuple[int, str]] = {}
        """By GPU, since when it cannot be read, and the note on that."""
        self._child: NvmlChild | None = None
        self._thread: threading.Thread | None = None

    def update(self, traced: TracedProcess) -> None:
        has_figures = any(gpu_runtime(lib).nvml for lib in self._libs.intersection(traced.libraries))
        if not has_figures and traced.slot.serial not in self._running:
            return
        with self._lock:
            # NVML may load the driver's library, and `serve` then traces our child too.
            is_ours = self._child and traced.identity.pid == self._child.pid
            if traced.ended_ns is not None or is_ours or self._stopping.is_set():
                self._running.pop(traced.slot.serial, None)
            elif self._thread or has_driver():
                self._running[traced.slot.serial] = traced
                self._wanted.set()
                if not self._thread:
                    self._thread = threading.Thread(target=self._run, name="gpus", daemon=True)
                    self._thread.start()

    def added_to(self, entry: Process, serial: int, now_ns: int) -> Process:
        with self._lock:
            return self._ledger.added_to(entry, serial, now_ns)

    def forget(self, serials: Iterable[int]) -> None:
        with self._lock:
            for serial in serials:
                self._ledger.forget(serial)

    def stop(self) -> None:
        """It waits neither for the thread nor for the child. Nothing is added to the figures afterwards."""
        with self._lock:
            self._stopping.set()
            self._running.clear()
            self._wanted.set()
            if self._child:
                self._child.kill()

    def _run(self) -> None:
        while self._wanted.wait():
            with self._lock:
                if self._stopping.is_set():
                    return
                if not self._running:
                    self._wanted.clear()
                    continue
            if not self._use_a_child():
                self._stopping.wait(_RETRY_S)

    def _use_a_child(self) -> bool:
        """Returns True once no process needs the child, and False if it has failed."""
        try:
            # It is closed when unneeded, as an open NVML keeps an administrator from resetting a GPU.
            with closing(NvmlChild()) as self._child:
                return self._follow(self._child)
        except (OSError, EOFError) as error:
            why = error.strerror if isinstance(error, OSError) else "it ended"
            self._note(f"The GPUs' figures have a gap, as the process that reads NVML failed: {why}.")
            return False
        finally:
            # One that hangs in the kernel cannot die yet, and another would hang beside it.
            while self._child and not self._child.has_ended(EVERY_S):
                pass
            self._child = None

    def _follow(self, child: NvmlChild) -> bool:
        # By GPU, the time by which NVML should have answered. None stands for its start.
        due_s: dict[int | None, float] = {None: time.monotonic() + _SILENT_AT_START_S}
        needed_s = time.monotonic()
        while time.monotonic() < needed_s + _LINGER_S and not self._stopping.is_set():
            needed_s = time.monotonic() if self._running else needed_s
            for message in child.receive(EVERY_S):
                if isinstance(message, Failed) and message.index is None:
                    self._note(f"The GPUs' use is not known, as NVML fails: {message.why}. {CURE}")
                    return False
                self._take(message, due_s)
            for index in [index for index, time_s in due_s.items() if time.monotonic() > time_s]:
                what = "as it starts" if index is None else f"for GPU {index}"
                self._note(f"NVML has hung {what}. The figures leave out the time in which it gave no answer.", index)
                del due_s[index]
            for index, (since_ns, text) in self._unreadable.items():
                self._note(text, index, since_ns)
        return True

    def _take(self, message: Message, due_s: dict[int | None, float]) -> None:
        match message:
            case Started(gpus=count):
                self._unreadable.clear()
                due_s.clear()
                due_s.update(dict.fromkeys(range(count), time.monotonic() + _SILENT_AT_START_S))
            case Reading(index=index, devices=devices):
                due_s[index] = time.monotonic() + _SILENT_S
                if any(device.contexts is None for device in devices):
                    text = f"NVML does not say which processes use GPU {index}, so it is left out."
                    self._unreadable.setdefault(index, (time.monotonic_ns(), text))
                else:
                    self._unreadable.pop(index, None)
                if any(device.contexts for device in devices):
                    self._add(message)
            case XidEvent():
                with self._lock:
                    self._ledger.add_xid(message)
            case Failed(index=int(index), lost=lost, why=why):
                due_s.pop(index, None)
                with self._lock:
                    if lost:
                        self._ledger.lose(index)
                self._unreadable[index] = time.monotonic_ns(), f"NVML cannot read GPU {index}: {why}."

    def _add(self, reading: Reading) -> None:
        own_pids = None if self._on_host else frozenset(procfs.pids())
        with self._lock:
            self._ledger.add(reading, list(map(self._user, self._running.values())), own_pids, time.monotonic_ns())

    def _user(self, traced: TracedProcess) -> GpuUser:
        pid = traced.handle.pid
        host_pid = pid if self._on_host else self._maps.processes[traced.slot.number].host_pid or None
        return GpuUser(traced.slot.serial, pid, host_pid, tenant_of(traced.identity), traced.began_ns or 0)

    def _note(self, text: str, index: int | None = None, since_ns: int | None = None) -> None:
        """A note on one GPU goes to the jobs that use it, and to those whose GPUs are not known.

        With `since_ns`, it waits until those have had the time to be seen on another GPU.
        """
        with self._lock:
            running = [each for serial, each in self._running.items() if self._ledger.concerns(serial, index)]
        for traced in running:
            if since_ns is None or time.monotonic_ns() > max(since_ns, traced.began_ns or 0) + _SETTLE_NS:
                self._notes.add(text, traced.identity)
