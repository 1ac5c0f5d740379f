"""Finds the short sequences among packed ones, whose queries would share a tile but no key."""

import torch
from torch import Tensor

from longattn._spec.signatures.attention import HIGH, LOW
from longattn.ops._backends.launch import Arguments

_FEWEST_KEYS = 128  # With fewer, a task of its own costs a sequence more than it saves.


def apart(arguments: Arguments, most_queries: int) -> list[Arguments]:
    """Return arguments for the short sequences and for the others, or else these alone."""
    boxes = arguments["boxes"]
    batch, heads, queries, laps, _ = boxes.shape
    if queries == 1 or heads > 1 or laps > 1 or (batch > 1 and boxes.stride(0)):
        return [arguments]
    low, high = boxes[0, 0, :, 0, LOW], boxes[0, 0, :, 0, HIGH]
    cuts = ((low[1:] > high[:-1]) | (high[1:] < low[:-1])).nonzero()[:, 0] + 1
    if not len(cuts):
        return [arguments]
    lines = torch.cat([cuts.new_zeros(1), cuts, cuts.new_full((1,), queries)]).unfold(0, 2, 1)
    first, end = lines.unbind(1)
    short = (end - first <= most_queries) & (high[first] - low[first] >= _FEWEST_KEYS)
    if not short.any():
        return [arguments]
    between = torch.cat([first[:1], lines[short].flatten(), end[-1:]]).view(-1, 2)
    parts = lines[short], between[between[:, 0] < between[:, 1]]
    order = torch.arange(queries, dtype=torch.int32, device="cpu")
    return [arguments | _ordered(part, batch) | {"order": order} for part in parts if len(part)]


def _ordered(lines: Tensor, batch: int) -> Arguments:
    return {"lines": lines.int().expand(batch, -1, -1), "longest": int(lines.diff().max())}
