"""Hangs that involve no known library, and healthy programs that look like them. It runs the function that is named.

With several names, each rank takes its own. A comment that starts with @ marks a line for the tests.
"""

import http.server
import multiprocessing
import os
import queue
import signal
import socket
import sys
import threading
import time

RANK = int(os.environ.get("PMI_RANK", 0))
flag = False


def ready():
    os.write(1, f"{RANK} {os.getpid()}\n".encode())


def reads_a_socket():
    with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()) as client:
        ready()
        client.recv(1)  # @socket


def takes_two_locks():
    first, second, both = threading.Lock(), threading.Lock(), threading.Barrier(2)

    def other():
        with second:
            both.wait()
            first.acquire()  # @first

    threading.Thread(target=other).start()
    with first:
        both.wait()
        ready()
        second.acquire()  # @second


def reads_a_queue():
    ready()
    queue.Queue().get()  # @queue


def spins():
    ready()
    while not flag:  # @spins
        pass


def naps_on_a_flag():
    ready()
    while not flag:
        time.sleep(0.02)  # @flag


def _hangs():
    threading.Event().wait()  # @child


def joins_a_hung_child(target=_hangs):
    child = multiprocessing.get_context("fork").Process(target=target, daemon=True)
    child.start()
    ready()
    child.join()  # @join


def joins_a_working_child():
    joins_a_hung_child(lambda: works_in_naps(announce=False))


def computes():
    ready()
    total = 0
    while True:
        total += 1


def works_in_naps(announce=True):
    if announce:
        ready()
    for _ in range(10**6):
        time.sleep(0.05)


def takes_long_naps():
    ready()
    for _ in range(10**6):
        time.sleep(20)


def sleeps():
    ready()
    time.sleep(3600)  # @sleeps


def reads_its_input():
    reader, _ = os.pipe()
    os.dup2(reader, 0)
    ready()
    input()


def serves():
    server = http.server.HTTPServer(("127.0.0.1", 0), http.server.BaseHTTPRequestHandler)
    threading.Thread(target=server.serve_forever).start()
    ready()
    threading.Event().wait()


signal.alarm(170)  # Ends the job if the test does not.
globals()[sys.argv[min(1 + RANK, len(sys.argv) - 1)]]()  # @main
