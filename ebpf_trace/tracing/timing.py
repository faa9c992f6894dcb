"""A process's timing: which of its functions must keep their return addresses, and are timed at their exits instead.

A timing is a set of `ProcessFlag` bits. AT_EXITS covers every function. CANCELS and THROWS cover only the functions
that a cancelled thread or an exception may unwind through. HAS_FRAMEWORK leaves some functions without probes.
"""

from ebpf_trace.catalog.model import Api
from ebpf_trace.catalog.roles import Role, with_role
from ebpf_trace.kernel.constants import ProcessFlag


def is_thread_query(api: Api) -> bool:
    """A framework asks its threading runtime about the team dozens of times in a step. That is only noise and cost."""
    return api.worth == 0 and api.category == "other" and api.lib in with_role(Role.THREADS)


def concerns(api: Api) -> int:
    """The flags that cover this function. If a process has any of them, the function is timed at its exits."""
    return ProcessFlag.AT_EXITS | ProcessFlag.CANCELS * (api.cancellable or api.own) | ProcessFlag.THROWS * api.own
