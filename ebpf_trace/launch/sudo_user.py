"""The user who ran ebpf-trace through sudo, and acting with no more than that user's rights."""

import ctypes
import os
import pwd
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from ebpf_trace.errors import TraceError

T = TypeVar("T")

# setgroups, setresgid and setresuid. The C library's wrappers change every thread; the system calls change one.
_SYSTEM_CALLS = {"x86_64": (116, 119, 117), "aarch64": (159, 149, 147)}


class User(NamedTuple):
    uid: int
    gid: int
    groups: tuple[int, ...]

    def become(self) -> None:
        """Give this whole process the user's IDs. It cannot become root again."""
        os.setgroups(self.groups)
        os.setresgid(self.gid, self.gid, self.gid)
        os.setresuid(self.uid, self.uid, self.uid)

    def run(self, action: Callable[[], T]) -> T:
        """Call `action` on a short-lived thread that has the user's rights, while the other threads keep root's."""
        from concurrent.futures import ThreadPoolExecutor  # A supervisor would start its tracer 3 ms later for it.

        with ThreadPoolExecutor(1) as thread:
            thread.submit(self._lend_to_thread).result()
            return thread.submit(action).result()

    def _lend_to_thread(self) -> None:
        # Only the effective IDs change. If the real ones did, the user could signal root's process through this thread.
        setgroups, setresgid, setresuid = _SYSTEM_CALLS[os.uname().machine]
        syscall = ctypes.CDLL(None, use_errno=True).syscall
        groups = (ctypes.c_uint * len(self.groups))(*self.groups)
        if (
            syscall(setgroups, len(groups), groups)
            or syscall(setresgid, -1, self.gid, -1)
            or syscall(setresuid, -1, self.uid, -1)
        ):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def sudo_user() -> User | None:
    """The ordinary user who ran sudo, or None when this process is to act as itself."""
    if os.geteuid() != 0 or os.environ.get("SUDO_UID", "0") == "0":
        return None
    try:
        uid, gid = int(os.environ["SUDO_UID"]), int(os.environ["SUDO_GID"])
        if not (0 < uid < 2**32 - 1 and 0 <= gid < 2**32 - 1):
            raise ValueError
    except (KeyError, ValueError):
        raise TraceError("SUDO_UID and SUDO_GID do not name a user", "Unset them to run as root.") from None
    try:
        groups = os.getgrouplist(pwd.getpwuid(uid).pw_name, gid)
    except KeyError:
        groups = [gid]
    return User(uid, gid, tuple(groups))
