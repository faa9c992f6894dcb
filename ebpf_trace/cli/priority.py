"""A job keeps every CPU busy. The tracer must still run at once when a probe costs more than the budget allows."""

import os
from contextlib import suppress

_PRIORITY = -10


def raise_priority() -> None:
    """It applies to the calling thread, and to those that it starts from now on."""
    with suppress(PermissionError):
        os.setpriority(os.PRIO_PROCESS, 0, _PRIORITY)
