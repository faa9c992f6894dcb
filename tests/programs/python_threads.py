"""Calls the function that its arguments name, which prints an empty line and stays where it is."""

import ctypes
import gc
import multiprocessing
import queue
import sys
import threading
import time


def rest():
    print(flush=True) or time.sleep(1000)  # @rest


def outer():
    rest()  # @outer


def consume():
    queue.Queue().get()  # @consume


def größe():
    rest()


def hold():
    ctypes.PyDLL(None).sleep(1000)  # @hold


def starve():
    threading.Timer(0.05, hold).start()
    print(flush=True) or time.sleep(0.5)  # @starve


class Cycle:
    def __init__(self):
        self.me = self

    def __del__(self):
        print(flush=True)
        hold()


def collect():
    Cycle()
    gc.collect()  # @collect


def left():
    for _ in range(30):
        leaf_of_left()


def right():
    for _ in range(30):
        leaf_of_right()


def leaf_of_left():
    return sum(range(20))


def leaf_of_right():
    return sum(range(20))


def alternate():
    print(flush=True)
    while True:
        left()  # @left
        right()  # @right


def work(method):
    worker = multiprocessing.get_context(method).Process(target=outer)
    worker.start()
    worker.join()


def main():
    threading.Thread(target=consume, daemon=True).start()
    globals()[sys.argv[1]](*sys.argv[2:])  # @main


if __name__ == "__main__":
    main()
