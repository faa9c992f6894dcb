"""The names of the system calls in which a thread may sleep, by the numbers that /proc and ptrace show."""

from ebpf_trace.linux.syscall import MACHINE

NUMBERS = {
    "read": (0, 63), "write": (1, 64), "poll": (7, None), "readv": (19, 65), "writev": (20, 66),
    "select": (23, None), "pause": (34, None), "nanosleep": (35, 101), "connect": (42, 203), "accept": (43, 202),
    "sendto": (44, 206), "recvfrom": (45, 207), "sendmsg": (46, 211), "recvmsg": (47, 212), "wait4": (61, 260),
    "semop": (65, 193), "fcntl": (72, 25), "flock": (73, 32), "rt_sigtimedwait": (128, 137),
    "rt_sigsuspend": (130, 133), "futex": (202, 98), "io_getevents": (208, 4), "restart_syscall": (219, 128),
    "semtimedop": (220, 192), "clock_nanosleep": (230, 115), "epoll_wait": (232, None), "waitid": (247, 95),
    "pselect6": (270, 72), "ppoll": (271, 73), "epoll_pwait": (281, 22), "accept4": (288, 242),
    "recvmmsg": (299, 243), "sendmmsg": (307, 269), "io_uring_enter": (426, 426), "epoll_pwait2": (441, 441),
}  # fmt: skip
"""On x86-64, and on aarch64."""
NAMES = {numbers[MACHINE == "aarch64"]: name for name, numbers in NUMBERS.items()}
