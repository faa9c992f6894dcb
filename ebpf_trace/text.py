"""Keeping text from a traced process or a user harmless."""

import os
from contextlib import suppress


def printable(text: str) -> str:
    """Spell out control characters and undecodable bytes, so that a terminal or a label shows them as text."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def decode(raw: bytes) -> str:
    """A name as a process or a file holds it, as printable text."""
    return printable(raw.decode(errors="backslashreplace"))


def say(line: str) -> None:
    """Prints one line of our own on standard error, which may be closed."""
    with suppress(OSError):
        os.write(2, f"ebpf-trace: {printable(line)}\n".encode())
