"""What is sent to a parser.

A question is one pickled message, with the file's descriptor. An answer is MessagePack, which runs no code when it is
decoded. It comes in pieces, and a piece that is shorter than PIECE_BYTES is the last. Each piece ends in one more
byte, because an empty message would read as the end of the stream.
"""

from collections.abc import Hashable
from typing import Any, NamedTuple

PIECE_BYTES = 1 << 16
REPEATABLE, UNREPEATABLE = b".", b"?"
"""A piece's last byte. It says whether a later run may use the answer."""
DEMANGLE = "demangle"


class Question(NamedTuple):
    method: str
    """A method of FileAnalysis, or DEMANGLE."""
    arguments: tuple[Any, ...]
    content: Hashable = None
    path: str = ""
