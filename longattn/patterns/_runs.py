"""List the visible pairs of any pattern, a few queries at a time and with no dense mask."""

from typing import NamedTuple

import torch
from torch import Tensor

from longattn.ops._backends.interface import Traversal


class Runs(NamedTuple):
    """Query `query[r]` sees the keys `first[r] + n * step` for `0 <= n < size[r]`. None repeats."""

    query: Tensor
    first: Tensor
    size: Tensor
    step: int = 1


def distinct_heads(traversal: Traversal, queries: int) -> int:
    """Return 1 if all heads see the same keys, and else the number of heads."""
    if traversal.adjacency is None or not traversal.block_size or not queries:
        return len(traversal.dilation)
    return (len(traversal.adjacency.pointers) - 1) // -(-queries // traversal.block_size)


def runs(traversal: Traversal, head: int, rows: range, queries: int, keys: int) -> Runs:
    """Return the non-empty runs of the queries in `rows`, as int64 on the CPU."""
    head %= distinct_heads(traversal, queries)
    query = torch.arange(rows.start, rows.stop)
    step = traversal.dilation[head % len(traversal.dilation)]
    if traversal.adjacency is None:
        centre = query + traversal.q_offset
        back = (centre // step).clamp(max=traversal.left)
        ahead = ((keys - 1 - centre) // step).clamp(max=traversal.right)
        first, size = centre - back * step, back + ahead + 1
    else:
        block = traversal.block_size or 1
        pointers, indices = traversal.adjacency[:2]
        row = head * -(-queries // block) + query // block
        owner, offset = spread((pointers[row + 1] - pointers[row]).long())
        query, first = query[owner], indices[pointers[row][owner] + offset].long() * block
        size = (keys - first).clamp(max=block)
        if traversal.block_size:
            size = size.minimum(query + traversal.q_offset + traversal.right + 1 - first)
    return Runs(query[size > 0], first[size > 0], size[size > 0], step)


def spread(sizes: Tensor) -> tuple[Tensor, Tensor]:
    """Return each pair (r, n) with `0 <= n < sizes[r]`."""
    owner = torch.repeat_interleave(sizes)
    return owner, torch.arange(len(owner)) - (sizes.cumsum(0) - sizes)[owner]
