"""Reads the files and folders of a command line as one profile."""

import gc
import os
from collections.abc import Iterable
from pathlib import Path

from ebpf_trace.errors import TraceError
from ebpf_trace.profile.file import read
from ebpf_trace.profile.merge import merge
from ebpf_trace.profile.model import Profile
from ebpf_trace.text import printable

MAX_FILES = 50_000
MAX_TOTAL_BYTES = 2 << 30


def profile_files(paths: Iterable[Path]) -> list[Path]:
    """Lists the given files, and the `*.json` files directly in the given folders.

    A file with two names is listed once.
    """
    files: dict[tuple[int, int], Path] = {}
    total_bytes = 0
    try:
        for path in paths:
            for file in _in_folder(path) if path.is_dir() else [path]:
                status = file.stat()
                if (status.st_dev, status.st_ino) not in files:
                    files[status.st_dev, status.st_ino] = file
                    total_bytes += status.st_size
                if len(files) > MAX_FILES or total_bytes > MAX_TOTAL_BYTES:
                    raise TraceError(
                        f"the profiles exceed the limit of {MAX_FILES:,} files or {MAX_TOTAL_BYTES >> 30} GiB in all",
                        "Report on one job, or on some of its nodes, at a time.",
                    )
    except OSError as error:
        raise TraceError(f"cannot read {printable(str(error.filename))}: {error.strerror}") from None
    return list(files.values())


def _in_folder(folder: Path) -> list[Path]:
    with os.scandir(folder) as entries:
        names = [
            entry.name
            for entry in entries
            if entry.name.lower().endswith(".json") and not entry.name.startswith(".") and entry.is_file()
        ]
    if not names:
        raise TraceError(
            f"the folder {printable(str(folder))} holds no *.json file",
            "Name the profiles themselves, or the folder that holds them.",
        )
    return [folder / name for name in sorted(names)]


def load(files: Iterable[Path]) -> Profile:
    # A large profile is millions of objects with no cycles. Collecting garbage meanwhile would double the time.
    gc.disable()
    try:
        return merge([read(file) for file in files])
    finally:
        gc.freeze()
        gc.enable()
