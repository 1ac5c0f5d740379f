"""The tables of a neighbourhood on a grid, which follow from its numbers and are kept.

A line is a strip: one residue class of the first axis, and a few neighbours in a class of each
other axis. It lists the keys that its queries reach, so a tile, a small patch of the grid, meets
few others. A query's box bounds the first axis by position, and the other two as fields of a cell.
"""

import functools
import itertools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from longattn._spec.signatures.attention import CELL_HIGH, CELL_LOW, HIGH, LOW
from longattn.ops import _memo
from longattn.ops._backends.launch import Arguments

_SIDES = {1: 0, 2: 8, 3: 4}  # Of a strip, by the number of axes.


class Axis(NamedTuple):
    length: int
    kernel: int
    stride: int
    dilation: int
    causal: int

    def reach(self) -> tuple[Tensor, Tensor]:
        """Return the first and the last coordinate that each sees, in steps of the dilation."""
        length, kernel, stride, dilation, causal = self
        own = torch.arange(length, device="cpu")
        residue, step = own % dilation, own // dilation
        count, first = (length - residue + dilation - 1) // dilation, step // stride * stride
        if causal:
            low, high = ((first + stride).minimum(count) - kernel).clamp(min=0), step
        else:
            centre = (first + stride // 2).minimum(count - 1)
            low = (centre - kernel // 2).clamp(min=0).minimum(count - kernel)
            high = low + kernel - 1
        return residue + low * dilation, residue + high * dilation


def axes(grid: tuple[int, ...]) -> list[Axis]:
    """Read `Traversal.grid`."""
    count = len(Axis._fields)
    return [Axis(*grid[at : at + count]) for at in range(0, len(grid), count)]


def settings(grid: tuple[int, ...], batch: int, device: torch.device) -> Arguments:
    """The first call for a grid on a GPU copies its tables there."""
    found, by_key = (dict(side) for side in _memo.kept_if_captured(_tables(grid, device)))
    found["lines"] = found["lines"].expand(batch, -1, -1)
    by_key |= {"lines": found["lines"], "order": found["order"]}
    by_key["lists"] = by_key["lists"].expand(batch, -1, -1, -1)
    return found | {"by_key": lambda: by_key}


@functools.lru_cache(maxsize=32)
def _tables(grid: tuple[int, ...], device: torch.device) -> tuple[Arguments, Arguments]:
    every = axes(grid)
    every = [axis for axis in every if axis.length > 1] or every[:1]
    sides = [every[0].length, *[_SIDES[len(every)]] * (len(every) - 1)]
    strips = list(itertools.product(*map(_groups, every, sides)))
    strides = [math.prod(axis.length for axis in every[n + 1 :]) for n in range(len(every))]

    def table(field: int) -> tuple[Tensor, Tensor]:
        each = [_outer([group[field] for group in strip], strides) for strip in strips]
        ends = torch.tensor([0, *itertools.accumulate(map(len, each))], device="cpu")
        return ends.unfold(0, 2, 1)[None], torch.cat(each)

    (lines, order), (lists, indices), (by_key_lists, by_key_indices) = map(table, range(3))
    found: Arguments = {"lines": lines, "order": order, "lists": lists[None], "indices": indices}
    found |= _boxes(every, strides[0]) | {"longest": int(lines.diff().max()), "listed_size": 1}
    by_key: Arguments = {"lists": by_key_lists[None], "indices": by_key_indices}
    with torch.inference_mode(False):
        for side in found, by_key:
            tensors = {name: x for name, x in side.items() if isinstance(x, Tensor)}
            side |= {name: x.to(device, torch.int32).contiguous() for name, x in tensors.items()}
    return found, by_key


def _groups(axis: Axis, side: int) -> list[tuple[Tensor, Tensor, Tensor]]:
    """Cut an axis into groups: their coordinates, those that they see, and those that see them."""
    (low, high), found = axis.reach(), []
    side = axis.length if side >= axis.length else max(side // axis.stride, 1) * axis.stride
    for residue in range(axis.dilation):
        own = torch.arange(residue, axis.length, axis.dilation, device="cpu")
        lows, highs = low[own], high[own]  # Both ascend.
        for group in own.split(side):
            seen = own[low[group[0]] // axis.dilation : high[group[-1]] // axis.dilation + 1]
            first = torch.searchsorted(highs, group[0])
            found.append(
                (group, seen, own[first : torch.searchsorted(lows, group[-1], right=True)])
            )
    return found


def _boxes(every: list[Axis], plane: int) -> Arguments:
    lengths, reaches = [axis.length for axis in every], [axis.reach() for axis in every]
    width = (lengths[-1] - 1).bit_length() + 1  # Of the last axis's field, with its guard bit.
    factors = [[0], [0, 1], [0, 1 << width, 1]][len(every) - 1]
    boxes = torch.empty(math.prod(lengths), 4, dtype=torch.int32, device="cpu")
    boxes[:, LOW] = (reaches[0][0] * plane).repeat_interleave(plane)
    boxes[:, HIGH] = ((reaches[0][1] + 1) * plane - 1).repeat_interleave(plane)
    for field, ends in zip((CELL_LOW, CELL_HIGH), zip(*reaches, strict=True), strict=True):
        boxes[:, field] = _outer(list(ends), factors)
    found: Arguments = {"boxes": boxes[None, None, :, None]}
    if len(every) > 1:
        cells = _outer([torch.arange(length, device="cpu") for length in lengths], factors)
        found |= {"cells": cells[None], "guards": -(2**31) | 1 << (width - 1)}
    return found


def _outer(coordinates: list[Tensor], factors: list[int]) -> Tensor:
    """Return the weighted sum of every combination of coordinates, in row-major order."""
    terms = (each * factor for each, factor in zip(coordinates, factors, strict=True))
    return functools.reduce(lambda a, b: (a[:, None] + b).flatten(), terms)
