"""Launches attention for a few queries, which spend their time on reading the keys."""

import torch

from longattn._spec.signatures import attention as signatures
from longattn._spec.signatures.attention import DECODE_SPLIT, HIGH, LOW
from longattn.ops._backends.interface import KEY_STEP, band_keys
from longattn.ops._backends.launch import Arguments, launch

FEW_QUERIES = 16  # In a line.
_VECTOR, _COPY = 16, 10  # In rows: the widest vector, and what the copy of the keys costs.


def serves(arguments: Arguments) -> bool:
    """Say whether a call of tiled attention with no lists is one for these kernels."""
    queries = arguments["longest"] or arguments["query"].shape[2]
    return (
        queries <= FEW_QUERIES * min(arguments["dilation"])
        and arguments["key"].stride(3) == 1 == arguments["value"].stride(3)
        and "cells" not in arguments
    )


def fills_tiles(arguments: Arguments, packed: bool) -> bool:
    """Say whether so many rows share so many keys that the tiled kernels are the faster.

    A row takes them three quarters of the time, or three eighths with `packed` products. But they
    compute whole vectors of rows, and first copy the keys.
    """
    query, key = arguments["query"], arguments["key"]
    rows = -(-query.shape[2] // max(arguments["dilation"])) * arguments["fold"]
    if rows < _VECTOR or "lines" in arguments or band_keys(arguments, query, key) < KEY_STEP:
        return False
    return packed or 3 * (rows + -rows % _VECTOR + _COPY) <= 4 * rows


def split(arguments: Arguments) -> bool:
    """Make room for the sums of each split of the keys, if there are several."""
    query, key, size = arguments["query"], arguments["key"], arguments["value"].shape[3]
    queries, keys = arguments["longest"] or query.shape[2], band_keys(arguments, query, key)
    if keys > DECODE_SPLIT and (boxes := arguments.get("boxes")) is not None:
        # This is a guess. A line's last split takes whatever the others leave.
        keys = int((boxes[..., HIGH] - boxes[..., LOW]).max()) + queries
    if keys > DECODE_SPLIT:
        lines = arguments["lines"].shape[1] if "lines" in arguments else 1
        shape = *query.shape[:2], lines * queries, -(-keys // DECODE_SPLIT)
        arguments["split_sums"] = query.new_empty((*shape, size), dtype=torch.float32)
        arguments["split_softmax"] = query.new_empty((*shape, 2), dtype=torch.float32)
    return keys > DECODE_SPLIT


def forward(arguments: Arguments) -> None:
    split(arguments)
    query = arguments["query"]
    queries, step = arguments["longest"] or query.shape[2], min(arguments["dilation"])
    grouped = arguments["fold"] > 1 or queries > step
    signature = signatures.CPU_DECODE_GROUPED if grouped else signatures.CPU_DECODE
    launch(signature, query, arguments)
