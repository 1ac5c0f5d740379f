"""What torch's tools ask of the attention operators: their cost, and how ranks may share them."""

import math
from typing import Any

import torch
from torch import Tensor

from longattn.ops._backends.interface import Traversal
from longattn.ops._call import Options
from longattn.ops._grids import axes
from longattn.ops._parcels import advanced
from longattn.ops._sharding import PARTIAL, Split, agreed, beside

_PER_HEAD = ("query", "out", "lse", "grad_out", "grad_lse", "seed")
_PER_TOKEN = ("key_mask", "global_mask", "query_ids", "key_ids", "offsets")


def pairs(query: Any, key: Any, traversal: Traversal, options: Options) -> int:
    """Count the pattern's pairs of a query and a key. Masks and ranges hold data, and hide none."""
    (batch, heads, queries, _), keys = query.shape, key.shape[2]
    left, right, dilation, offset, block_size, adjacency, table, _, key_block, grid = traversal
    if key_block and table is not None:
        return batch * heads * queries * table.shape[-1] * key_block
    if grid:
        return batch * heads * queries * math.prod(axis.kernel for axis in axes(grid))
    if adjacency is not None:
        copies = heads if _serves_all_heads(query, traversal) else 1
        return batch * copies * adjacency.indices.shape[0] * (block_size or 1) ** 2
    offset += keys - queries if options.from_end or options.offsets is not None else 0

    def up_to(side: int, step: int) -> int:
        """Count the pairs whose key lies at most `side` steps after its query."""
        ends = offset + side * step, offset + side * step - keys
        first, past = (_triangle(end + queries, step) - _triangle(end, step) for end in ends)
        return first - past

    each = [up_to(right, step) - up_to(-left - 1, step) for step in dilation]
    return batch * (heads // len(dilation)) * sum(each)


def splits(
    query: Any, key: Any, traversal: Traversal, options: Options, backward: bool
) -> list[Split]:
    """Share by batch, or by head where all heads have one pattern and groups stay whole."""
    if traversal.table is not None or options.bias is not None:
        return []
    results, key_heads = 3 if backward else 2, key.shape[1]
    found = [Split((0,) * results, dict.fromkeys((*_PER_HEAD, "key", "value", *_PER_TOKEN), 0))]
    if len(traversal.dilation) > 1 or not _serves_all_heads(query, traversal):
        return found
    by_head = dict.fromkeys(_PER_HEAD, 1) | {"sinks": 0}
    if key_heads == query.shape[1] or key_heads % query.mesh.size() == 0:
        found.append(Split((1,) * results, by_head | {"key": 1, "value": 1}))
    elif key_heads == 1:
        found.append(Split((1, PARTIAL, PARTIAL) if backward else (1, 1), by_head))
    return found


def head_seeds(query: Tensor, seed: Tensor | None) -> Tensor | None:
    """Return a seed for each batch item and head, which is split with them.

    DTensor splits the two passes each in its own way, and a kernel counts heads from its rank's
    first. With these, any rank drops what a plain call would.
    """
    if seed is None or seed.dim() == 2:
        return seed
    batch, heads = query.shape[:2]
    numbers = torch.arange(batch * heads, device=seed.device).view(batch, heads)
    return beside(seed, advanced(agreed(seed), numbers))


def _serves_all_heads(query: Any, traversal: Traversal) -> bool:
    adjacency, size = traversal.adjacency, traversal.block_size or 1
    return adjacency is None or adjacency.pointers.shape[0] == -(-query.shape[2] // size) + 1


def _triangle(count: int, step: int) -> int:
    """Return the sum of `x // step + 1` over `0 <= x < count`."""
    count = torch.sym_max(count, 0)
    whole = count // step
    return whole * (whole + 1) // 2 * step + (whole + 1) * (count % step)
