"""Shade a grid of shares, as text or as a PNG. The fullest cell is darkest, and none is lost."""

import struct
import zlib

from torch import Tensor

_BLOCKS, _ASCII = "·░▒▓█", ".:+*#"
_EMPTY, _FAINT, _FULL = (242, 242, 242), (170, 205, 230), (0, 70, 130)
_COLOURS = 64


def text(shares: Tensor, repeat: int, encoding: str) -> str:
    """Return one line per row, with `repeat` characters per cell."""
    shades = _BLOCKS if _BLOCKS.encode(encoding, "replace").count(b"?") == 0 else _ASCII
    rows = _levels(shares, len(shades) - 1).tolist()
    return "\n".join("".join(shades[level] * repeat for level in row) for row in rows)


def png(shares: Tensor, zoom: int) -> bytes:
    """Return a palette image with a square of `zoom` pixels per cell."""
    pixels = _levels(shares, _COLOURS).repeat_interleave(zoom, 0).repeat_interleave(zoom, 1)
    height, width = pixels.shape
    ramp = [
        round(faint + (full - faint) * level / (_COLOURS - 1))
        for level in range(_COLOURS)
        for faint, full in zip(_FAINT, _FULL, strict=True)
    ]
    chunks = {
        b"IHDR": struct.pack(">IIBBBBB", width, height, 8, 3, 0, 0, 0),
        b"PLTE": bytes([*_EMPTY, *ramp]),
        b"IDAT": zlib.compress(b"".join(bytes([0, *row.tolist()]) for row in pixels), 9),
        b"IEND": b"",
    }
    return b"\x89PNG\r\n\x1a\n" + b"".join(_chunk(*item) for item in chunks.items())


def _levels(shares: Tensor, top: int) -> Tensor:
    return (shares / (float(shares.max()) or 1.0) * top).ceil().long()


def _chunk(kind: bytes, data: bytes) -> bytes:
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
