"""A cache that is bounded by the size of its values, for values whose size a user controls."""

import threading
from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")


class Lru(Generic[K, V]):
    """Drops the least recently used values once their sizes add up to more than `capacity`. Any thread may use it."""

    def __init__(self, capacity: int) -> None:
        self._free = capacity
        self._entries: OrderedDict[K, tuple[V, int]] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: K) -> V | None:
        with self._lock:
            if key not in self._entries:
                return None
            self._entries.move_to_end(key)
            return self._entries[key][0]

    def put(self, key: K, value: V, size: int = 1) -> None:
        with self._lock:
            if key in self._entries:
                self._free += self._entries.pop(key)[1]
            self._entries[key] = value, size
            self._free -= size
            while self._free < 0:
                self._free += self._entries.popitem(last=False)[1][1]
