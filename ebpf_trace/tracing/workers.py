"""Threads for the work that a user's process or file can hold up for any length of time.

Each user has a queue. One thread serves it, since more would only compete for Python's lock. Another is started
whenever the queue stalls, so one slow file delays neither other users nor the same user's other jobs. Once the
queue moves again, the extra threads end.
"""

import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

_STALLED_NS = 30_000_000
_MOST_THREADS = 32
"""For one user."""
_LINGER_S = 0.2


@dataclass(slots=True)
class _Queue:
    ready: threading.Condition
    tasks: deque[Callable[[], None]] = field(default_factory=deque)
    threads: int = 0
    idle: int = 0
    moved_ns: int = 0
    """When a task was last begun, or put in the empty queue."""
    newest: int | None = None
    """The ID of the thread that last began a task, while it is at work on it."""


class Workers:
    """A task must catch its own exceptions."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._queues: dict[int, _Queue] = {}

    def submit(self, uid: int, task: Callable[[], None]) -> None:
        with self._lock:
            queue = self._queues.get(uid) or self._queues.setdefault(uid, _Queue(threading.Condition(self._lock)))
            if not queue.tasks:
                queue.moved_ns = time.monotonic_ns()
            queue.tasks.append(task)
            if queue.idle:
                queue.ready.notify()
            elif not queue.threads:
                self._add_thread(uid, queue)

    def unblock(self) -> int | None:
        """Gives each stalled queue one more thread. Returns when to call it again."""
        now_ns = time.monotonic_ns()
        with self._lock:
            waiting = {uid: each for uid, each in self._queues.items() if each.tasks}
            for uid, queue in waiting.items():
                if now_ns >= queue.moved_ns + _STALLED_NS:
                    queue.moved_ns = now_ns
                    if queue.threads < _MOST_THREADS:
                        self._add_thread(uid, queue)
            return min((queue.moved_ns + _STALLED_NS for queue in waiting.values()), default=None)

    def _add_thread(self, uid: int, queue: _Queue) -> None:
        queue.threads += 1
        threading.Thread(target=self._serve, args=(uid, queue), name=f"worker {uid}", daemon=True).start()

    def _serve(self, uid: int, queue: _Queue) -> None:
        task = self._next(uid, queue, summoned=True)
        while task:
            task()
            del task  # It refers to a process and its files, which must not stay open while we wait.
            task = self._next(uid, queue)

    def _next(self, uid: int, queue: _Queue, summoned: bool = False) -> Callable[[], None] | None:
        with self._lock:
            if queue.newest == threading.get_ident():
                queue.newest = None
            if not queue.tasks and not queue.idle:
                queue.idle += 1
                queue.ready.wait(_LINGER_S)
                queue.idle -= 1
                summoned = True  # `submit` counts on the thread that it wakes.
            now_ns = time.monotonic_ns()
            if queue.tasks and (summoned or queue.newest is None or now_ns >= queue.moved_ns + _STALLED_NS):
                queue.moved_ns, queue.newest = now_ns, threading.get_ident()
                return queue.tasks.popleft()
            queue.threads -= 1
            if not queue.threads:
                del self._queues[uid]
            return None
