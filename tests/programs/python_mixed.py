"""Spends CPU time in Python, and as much in the library that the argument names. A second thread sleeps."""

import ctypes
import sys
import threading
import time


def interpret(until):
    while time.thread_time() < until:
        sum(range(100_000))  # @interpret


def heartbeat():
    time.sleep(1000)  # @heartbeat


ctypes.CDLL("libgomp.so.1").omp_get_max_threads()
threading.Thread(target=heartbeat, daemon=True).start()
library = ctypes.CDLL(sys.argv[1])
for _ in range(10):
    interpret(time.thread_time() + 0.1)
    library.smooth(ctypes.c_double(0.1))  # @native
    time.sleep(0.1)  # @sleep
