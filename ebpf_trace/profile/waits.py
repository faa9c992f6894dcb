"""The words of a `waits_for`: what a process or a thread that is in no known call waits for."""

from enum import StrEnum


class WaitsFor(StrEnum):
    TEAM = "team"
    """It is in a parallel region, and its team waits for it."""
    ITSELF = "itself"
    """A lock that only its own threads could release, and they wait too."""
    LOCK = "lock"
    """A lock, a condition, a queue or another thread's end."""
    SOCKET = "socket"
    PIPE = "pipe"
    CHILD = "child"
    FLAG = "flag"
    """It is in a loop that only tests something, and perhaps naps."""
    SLEEP = "sleep"
    """A sleep of minutes, or until a signal."""
    TIMER = "timer"
    """A shorter sleep."""
    INPUT = "input"
    """A terminal, or its standard input."""
    EVENTS = "events"
    """A connection, or whatever an event loop watches."""


HOPELESS = frozenset({WaitsFor.TEAM, WaitsFor.ITSELF})
"""No other process can end these."""
FOR_OTHERS = frozenset({WaitsFor.LOCK, WaitsFor.SOCKET, WaitsFor.PIPE, WaitsFor.CHILD, WaitsFor.FLAG})
"""Something else has to act. They are a hang if nothing else does."""
FOR_USERS = frozenset({WaitsFor.INPUT, WaitsFor.EVENTS})
"""Somebody outside the job ends these."""
IDLE = FOR_USERS | {WaitsFor.TIMER}
"""A healthy program stays in these, and may go on at any moment."""
