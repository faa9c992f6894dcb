"""A grid of colours as an image inside the page. It is far smaller than a shape for each cell."""

import struct
import zlib
from base64 import b64encode
from collections.abc import Sequence

from ebpf_trace.views.html.markup import Markup, tag

CLEAR = "#ffffff"
"""Cells of this colour are transparent."""


def image(rows: Sequence[Sequence[str]], x: float, y: float, width: float, height: float) -> Markup:
    source = f"data:image/png;base64,{b64encode(_png(rows)).decode()}"
    return tag("image", href=source, x=x, y=y, width=width, height=height, preserveAspectRatio="none")


def _png(rows: Sequence[Sequence[str]]) -> bytes:
    """Encodes rows of colours as an 8-bit RGB PNG, with no row filter."""

    def chunk(kind: bytes, data: bytes) -> bytes:
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = struct.pack(">IIBBBBB", len(rows[0]), len(rows), 8, 2, 0, 0, 0)
    clear = struct.pack(">HHH", *bytes.fromhex(CLEAR[1:]))
    pixels = b"".join(b"\0" + bytes.fromhex("".join(row).replace("#", "")) for row in rows)
    chunks = (b"IHDR", header), (b"tRNS", clear), (b"IDAT", zlib.compress(pixels)), (b"IEND", b"")
    return b"\x89PNG\r\n\x1a\n" + b"".join(chunk(*each) for each in chunks)
