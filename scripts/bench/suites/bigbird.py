"""BlockSparse attention on BigBird's layout: 12 heads, 4096 tokens, blocks of 64, float32."""

import functools
from collections.abc import Iterator
from typing import Any

import peers
import torch
import torch.nn.functional as F
from harness import OURS, Figure, fastest, race, speedup
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

import longattn

BLOCK = 64


def run(quick: bool) -> Iterator[Figure]:
    inputs = peers.random_inputs(768, heads=2) if quick else peers.random_inputs(4096)
    length = inputs[0].shape[2]
    pattern = longattn.BlockSparse.bigbird(length, BLOCK)
    ours = functools.partial(longattn.attention, pattern=pattern)
    if not quick:  # FlexAttention needs a C++ compiler, and has no backward on the CPU.
        ways = {
            way: peers.as_call(flex(pattern.layout, way), inputs, False)
            for way in ("full", "partial")
        }
        calls = {OURS: peers.as_call(ours, inputs, False), "FlexAttention": ways[fastest(ways)]}
        yield speedup(
            "BigBird, forward, beside FlexAttention", race(calls, seconds=5), at_least=1.3
        )

    bias = pattern.to_dense(length, length).float().log()
    attentions: dict[str, peers.Attention] = {
        OURS: ours,
        "SDPA on gathered blocks": gathered_blocks(pattern.layout),
        "dense SDPA": functools.partial(F.scaled_dot_product_attention, attn_mask=bias),
    }
    for backward in (False, True):
        calls = {name: peers.as_call(each, inputs, backward) for name, each in attentions.items()}
        case = f"BigBird, {'forward and backward' if backward else 'forward'}, beside SDPA"
        yield speedup(case, race(calls, seconds=5))


def flex(layout: Tensor, way: str, **options: Any) -> peers.Attention:
    """List the live blocks as full ones, which skip the mask function, or as partial ones."""
    counts = layout.sum(-1).int()[None, None]
    order = layout.int().argsort(dim=-1, descending=True, stable=True).int()[None, None]
    if way == "partial":
        return peers.compiled_flex(
            BlockMask.from_kv_blocks(counts, order, BLOCK_SIZE=BLOCK), **options
        )
    none = torch.zeros_like(counts), torch.zeros_like(order)
    return peers.compiled_flex(
        BlockMask.from_kv_blocks(*none, counts, order, BLOCK_SIZE=BLOCK), **options
    )


def gathered_blocks(layout: Tensor) -> peers.Attention:
    """One SDPA call for all the rows of blocks that see equally many."""
    counts = layout.sum(1)
    groups = [(counts == count).nonzero()[:, 0] for count in counts.unique()]
    columns = [layout[rows].nonzero()[:, 1] for rows in groups]
    back = torch.cat(groups).argsort()

    def attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        blocks = [t.flatten(0, 1).unflatten(1, (-1, BLOCK)) for t in (query, key, value)]
        parts = []
        for rows, seen in zip(groups, columns, strict=True):
            shape = (len(blocks[0]), len(rows), -1, query.shape[3])
            keys, values = (t.index_select(1, seen).view(shape) for t in blocks[1:])
            parts.append(F.scaled_dot_product_attention(blocks[0][:, rows], keys, values))
        return torch.cat(parts, 1).index_select(1, back).view(query.shape)

    return attention
