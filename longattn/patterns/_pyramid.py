"""The index table of a pyramid: a sequence with ever coarser summaries of it."""

from collections.abc import Iterable
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from longattn.patterns import _entries
from longattn.patterns._indices import whole


def checked_strides(name: str, strides: Any) -> list[int]:
    """Return one positive stride per level above the first."""
    if isinstance(strides, str) or not isinstance(strides, Iterable):
        raise TypeError(
            f"{name} must list one stride per coarser level, got {strides!r}. "
            "For four levels, pass three strides, as in [4, 4, 4]."
        )
    return [whole(f"{name}[{at}]", stride, least=1) for at, stride in enumerate(strides)]


def level_sizes(length: int, strides: list[int]) -> list[int]:
    """Return the number of nodes in each level, finest first. Top levels may be empty."""
    return list(accumulate(strides, lambda size, stride: size // stride, initial=length))


def families(length: int, strides: list[int]) -> tuple[Tensor, Tensor]:
    """Return each node that has a parent, and that parent. Both are ascending.

    The last parent of a level adopts the children that are left over.
    """
    sizes = level_sizes(length, strides)
    parents = [torch.empty(0, dtype=torch.int64, device="cpu")]
    for end, size, above, stride in zip(accumulate(sizes), sizes, sizes[1:], strides, strict=False):
        if above:
            parents.append(end + (torch.arange(size, device="cpu") // stride).clamp(max=above - 1))
    parent = torch.cat(parents)
    return torch.arange(len(parent), device="cpu"), parent


def neighbours(length: int, strides: list[int], reach: int) -> Tensor:
    """Return (nodes, 2 * reach + 1) nodes of the same level, left to right, with -1 for none.

    A pyramid that no pattern could hold is refused here, so call this first.
    """
    sizes = level_sizes(length, strides)
    whole("The pyramid's number of nodes", sum(sizes))
    children = sum(size for size, above in pairwise(sizes) if above)
    _entries.check(sum(_entries.band(size, reach) for size in sizes) + 2 * children)
    offsets = torch.arange(-reach, reach + 1, device="cpu")
    levels = []
    for end, size in zip(accumulate(sizes), sizes, strict=True):
        near = torch.arange(end - size, end, device="cpu")[:, None] + offsets
        levels.append(near.where((near >= end - size) & (near < end), -1))
    return torch.cat(levels)
