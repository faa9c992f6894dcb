"""The jobs of tests/programs/tenant.c, and the files with which one of them misbehaves."""

import shutil

from tests.binaries.tiny_elf import defining

QUERIES = [
    *("omp_get_num_threads", "omp_get_max_threads", "omp_get_num_procs", "omp_get_dynamic"),
    *("omp_get_level", "omp_get_active_level", "omp_get_thread_limit", "omp_get_num_places"),
]
"""Functions that take no arguments. Each that a job calls takes a row."""


def crowded_library(folder, functions, tag=""):
    """It passes for NCCL, and has this many functions besides."""
    path = folder / f"libnccl{tag}{functions}.so"
    names = (f"pncclX{tag}{n}" for n in range(functions))
    path.write_bytes(defining(["pncclGetUniqueId", "pncclCommInitRank", *names]))
    return path


def large_library(folder, symbols=300_000):
    """It takes about a second to parse, and has nothing to trace."""
    path = folder / "liblarge.so"
    path.write_bytes(defining([f"function_{n}" for n in range(symbols)]))
    return path


def plugins(folder, plugin, count):
    return [shutil.copy(plugin, folder / f"libplugin{n}.so") for n in range(count)]
