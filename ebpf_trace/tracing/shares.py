"""Fair shares of a table on a shared node, so that no job and no user can take all of it.

A job may hold at most a multiple of what is still free, and so may all of one user's jobs together. With a multiple
of 3, a job that is alone gets 75% of the table, and the next gets 75% of the rest. probes/accounts.h applies the same
rule to the tables that the probes allocate from.
"""

import threading
from collections import Counter
from collections.abc import Hashable
from typing import NamedTuple


class Tenant(NamedTuple):
    """Whose share an entry counts against."""

    uid: int
    job: Hashable


class Multiples(NamedTuple):
    job: int
    user: int


PROCESS_SLOTS = Multiples(3, 4)
KERNEL_TABLES = Multiples(3, 8)
"""For threads, rows and details."""
WHOLE_FILES = Multiples(1, 2)
"""For function numbers and probe points. A library needs hundreds at once, so more is kept free."""
DESCRIPTORS = Multiples(1, 2)


class Shares:
    """Counts who holds how much of one table. Any thread may use it."""

    def __init__(self, capacity: int, multiples: Multiples | None) -> None:
        """Without `multiples`, the table is first come, first served."""
        self._free = capacity
        self._multiples = multiples
        self._held: Counter[Hashable] = Counter()
        self._lock = threading.RLock()  # A finalizer may give entries back in the middle of another method.

    def fits(self, tenant: Tenant, entries: int = 1) -> bool:
        if entries > self._free:
            return False
        if not (self._multiples and entries):
            return True
        # The rule is applied to the last of the entries, as if they were taken one by one.
        before = entries - 1
        holders = zip((tenant, tenant.uid), self._multiples, strict=True)
        return all(self._held[holder] + before < multiple * (self._free - before) for holder, multiple in holders)

    def take(self, tenant: Tenant, entries: int = 1) -> bool:
        with self._lock:
            if not self.fits(tenant, entries):
                return False
            self._add(tenant, entries)
            return True

    def give_back(self, tenant: Tenant, entries: int = 1) -> None:
        with self._lock:
            self._add(tenant, -entries)

    def _add(self, tenant: Tenant, entries: int) -> None:
        self._free -= entries
        for holder in (tenant, tenant.uid):
            self._held[holder] += entries
            if not self._held[holder]:
                del self._held[holder]
