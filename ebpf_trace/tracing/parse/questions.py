"""What is sent to a parser.

A question is one pickled message, with the file's descriptor. An answer is MessagePack, which runs no code when it is
decoded. It comes in pieces, and a piece that is shorter than PIECE_BYTES is the last. Each piece ends in one more
byte, because an empty message would read as the end of the stream.
"""

from collections.abc import Hashable
from typing import Annotated, Any, NamedTuple

import msgspec

PIECE_BYTES = 1 << 16
DEMANGLE = "demangle"


class Question(NamedTuple):
    method: str
    """A method of FileAnalysis, or DEMANGLE."""
    arguments: tuple[Any, ...]
    content: Hashable = None
    path: str = ""


class Answer(msgspec.Struct, frozen=True, array_like=True):
    encoded: bytes
    sources: list[Annotated[int, msgspec.Meta(ge=0, le=1 << 32)]] | None
    """The chunks of the file that it was made from. None if a later run may not use it."""
