"""List the visible pairs of any pattern, a few queries at a time and with no dense mask."""

from typing import NamedTuple

import torch
from torch import Tensor

from longattn.ops._backends.interface import Traversal
from longattn.ops._grids import Axis, axes
from longattn.ops._traversal import disjoint_boxes


class Runs(NamedTuple):
    """Query `query[r]` sees the keys `first[r] + n * step` for `0 <= n < size[r]`. None repeats."""

    query: Tensor
    first: Tensor
    size: Tensor
    step: int = 1


def distinct_heads(traversal: Traversal, queries: int) -> int:
    """Return 1 if all heads see the same keys, and else the number of groups that differ."""
    if traversal.table is not None:
        return (1, *traversal.table.shape)[-3]
    if traversal.adjacency is None or not traversal.block_size or not queries:
        return len(traversal.dilation)
    return (len(traversal.adjacency.pointers) - 1) // -(-queries // traversal.block_size)


def runs(traversal: Traversal, group: int, rows: range, queries: int, keys: int) -> Runs:
    """Return the non-empty runs of the queries in `rows`, as int64 on the CPU.

    `group` counts the `distinct_heads`. A table with a batch gives its first item.
    """
    group %= distinct_heads(traversal, queries)
    query = torch.arange(rows.start, rows.stop)
    if traversal.grid:
        found = _on_grid(axes(traversal.grid), query)
    elif traversal.adjacency is None and traversal.table is None:
        step, centre = traversal.dilation[group], query + traversal.q_offset
        back = (centre // step).clamp(max=traversal.left)
        ahead = ((keys - 1 - centre) // step).clamp(max=traversal.right)
        found = Runs(query, centre - back * step, back + ahead + 1, step)
    else:
        owner, first, size = _listed(traversal, group, query, queries, keys)
        end = (query[owner] + traversal.q_offset + traversal.right + 1).clamp(max=keys)
        found = Runs(query[owner], first, (end - first).minimum(size))
    kept = found.size > 0
    return Runs(found.query[kept], found.first[kept], found.size[kept], found.step)


def _listed(
    traversal: Traversal, group: int, query: Tensor, queries: int, keys: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Return which of the queries owns each run, its first key, and the most keys that it has."""
    block = traversal.block_size or 1
    if traversal.adjacency is not None:
        pointers, indices = traversal.adjacency[:2]
        row = group * -(-queries // block) + query // block
        owner, offset = spread((pointers[row + 1] - pointers[row]).long())
        return owner, indices[pointers[row][owner] + offset].long() * block, torch.tensor(block)
    start, stop = (
        None if x is None else (x if x.dim() == 2 else x[0, group])[query // block].long()
        for x in (traversal.table, traversal.stops)
    )
    assert start is not None
    if stop is None:
        start = start.clamp(-1, keys) * traversal.key_block
        stop = start + traversal.key_block
    low, high = disjoint_boxes(start, stop, keys)[0, 0, :, :, :2].long().unbind(2)
    owner = torch.arange(len(query)).repeat_interleave(low.shape[1])
    return owner, low.flatten(), (high + 1 - low).flatten()


def _on_grid(grid: list[Axis], query: Tensor) -> Runs:
    """Runs lie along the last axis."""
    own = torch.unravel_index(query, [axis.length for axis in grid])
    owner, first, size = torch.arange(len(query)), torch.zeros_like(query), torch.ones_like(query)
    step = 0
    for axis, coordinates in zip(grid, own, strict=True):
        run, offset = spread(size)
        owner, first, step = owner[run], first[run] + offset * step, axis.dilation
        low, high = (end[coordinates[owner]] for end in axis.reach())
        first, size = first * axis.length + low, (high - low) // step + 1
    return Runs(query[owner], first, size, step)


def spread(sizes: Tensor) -> tuple[Tensor, Tensor]:
    """Return each pair (r, n) with `0 <= n < sizes[r]`."""
    owner = torch.repeat_interleave(sizes)
    return owner, torch.arange(len(owner)) - (sizes.cumsum(0) - sizes)[owner]
