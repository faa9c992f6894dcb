"""The kernel's table of files that are of no interest, which root's cache carries from one run to the next.

A started command is not held when it loads one of them. The table is only a shortcut: each file is still inspected a
moment later, and one that does not belong there is taken out.
"""

import time

from ebpf_trace.cache import Shelf
from ebpf_trace.kernel.hold_records import DULL_SLOTS, DullTable
from ebpf_trace.process.files import ContentId

SETTLED_NS = 2_000_000_000
"""Some file systems keep whole seconds, so a file that is younger could change again under the same ctime."""
_SHELF = Shelf("dull", 1 << 20)


def fingerprint(content: ContentId) -> int:
    """The same as in probes/holds.c. The device is left out, as a file server's has another number at each mount."""
    total = 0
    for word in (content.inode, content.size, *divmod(content.changed_ns, 10**9)):
        total = (total ^ word) * 0x9E3779B97F4A7C15 % 2**64
    return total | 1


class DullFiles:
    def __init__(self, table: DullTable, scope: bytes) -> None:
        """`scope` stands for our code and the run's options, on which a file's dullness depends."""
        self._slots = memoryview(table).cast("B").cast("Q")
        self._scope = scope
        self._changes: dict[int, int] = {}
        self._slots[:] = self._stored()

    def note(self, content: ContentId, is_dull: bool) -> bool:
        """Records what a file has turned out to be. Returns whether the table had it as dull."""
        mark = fingerprint(content)
        slot = (mark >> 48) % DULL_SLOTS
        was_dull = self._slots[slot] == mark
        if was_dull != is_dull and (was_dull or time.time_ns() - content.changed_ns > SETTLED_NS):
            self._slots[slot] = self._changes[slot] = mark * is_dull
        return was_dull

    def save(self) -> None:
        if self._changes:
            slots = self._stored()  # Another run may have added to it meanwhile.
            for slot, mark in self._changes.items():
                slots[slot] = mark
            _SHELF.store(self._scope, slots.tobytes())

    def _stored(self) -> memoryview:
        return memoryview(bytearray(_SHELF.find(self._scope) or self._slots.nbytes)).cast("Q")
