import os
from collections.abc import Callable, Iterator
from pathlib import Path

import pytest

from ebpf_trace.binaries.elf.file import ElfFile
from tests.paths import system_library


@pytest.fixture
def load() -> Iterator[Callable[[Path], ElfFile]]:
    """Opens an ELF file for the length of the test."""
    descriptors = []

    def open_elf(path: Path) -> ElfFile:
        descriptors.append(os.open(path, os.O_RDONLY | os.O_NONBLOCK))
        return ElfFile(descriptors[-1])

    yield open_elf
    for fd in descriptors:
        os.close(fd)


@pytest.fixture
def library(request) -> Callable[[str], Path]:
    """The real file of an installed library, by its soname."""

    def find(soname: str) -> Path:
        if soname == "libcuda.so.1":
            return request.getfixturevalue("libcuda").resolve()
        path = system_library(soname)
        if not path.exists():
            pytest.skip(f"{soname} is not installed: run `make setup`")
        return path

    return find
