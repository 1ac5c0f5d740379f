"""Launches attention for a few queries, which spend their time on reading the keys."""

import torch

from longattn._spec.signatures import attention as signatures
from longattn._spec.signatures.attention import DECODE_SPLIT, HIGH, LOW
from longattn.ops._backends.launch import Arguments, launch

FEW_QUERIES = 16  # In a line.


def serves(arguments: Arguments) -> bool:
    """Say whether a call of tiled attention with no lists is one for these kernels."""
    queries = arguments["longest"] or arguments["query"].shape[2]
    return (
        queries <= FEW_QUERIES * min(arguments["dilation"])
        and arguments["key"].stride(3) == 1 == arguments["value"].stride(3)
        and "cells" not in arguments
    )


def forward(arguments: Arguments) -> None:
    query, (_, _, keys, size) = arguments["query"], arguments["value"].shape
    queries, step = arguments["longest"] or query.shape[2], min(arguments["dilation"])
    reach = min(arguments["left"] + arguments["right"] + query.shape[2], -(-keys // step))
    if reach > DECODE_SPLIT and (boxes := arguments.get("boxes")) is not None:
        # This is a guess. A line's last split takes whatever the others leave.
        reach = int((boxes[..., HIGH] - boxes[..., LOW]).max()) + queries
    if reach > DECODE_SPLIT:
        lines = arguments["lines"].shape[1] if "lines" in arguments else 1
        shape = *query.shape[:2], lines * queries, -(-reach // DECODE_SPLIT)
        arguments["split_sums"] = query.new_empty((*shape, size), dtype=torch.float32)
        arguments["split_softmax"] = query.new_empty((*shape, 2), dtype=torch.float32)
    grouped = arguments["fold"] > 1 or queries > step
    signature = signatures.CPU_DECODE_GROUPED if grouped else signatures.CPU_DECODE
    launch(signature, query, arguments)
