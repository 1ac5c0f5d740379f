"""Window attention by us and by our peers, each at its best. Masks are built beforehand.

Each function returns an `Attention` for one length, with `window` keys on each side.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.nn.functional as F
from harness import OURS, Call, fastest, race, with_gradients
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

import longattn

#: Takes query, key and value as (batch, heads, length, size).
Attention = Callable[[Tensor, Tensor, Tensor], Tensor]

DENSE = "dense SDPA"
CHUNKED_BLOCKS: tuple[int, ...] = (16, 32, 64, 128, 256)
FLEX_BLOCKS: tuple[int, ...] = (16, 32, 64, 128)


def random_inputs(length: int, heads: int = 12, size: int = 64) -> list[Tensor]:
    """Query, key and value at batch 1."""
    return [torch.randn(1, heads, length, size) for _ in range(3)]


def as_call(attention: Attention, inputs: list[Tensor], backward: bool) -> Call:
    return with_gradients(attention, *inputs) if backward else functools.partial(attention, *inputs)


def pass_name(backward: bool) -> str:
    return "forward and backward" if backward else "forward"


def best_block(
    make: Callable[[int], Attention],
    blocks: Iterable[int],
    inputs: list[Tensor],
    backward: bool,
    tolerance: float = 1e-4,
) -> int:
    """Search for the block size at which `make(block)` is fastest on these inputs."""
    variants = {block: as_call(make(block), inputs, backward) for block in blocks}
    return fastest(variants, device=inputs[0].device, tolerance=tolerance)


def race_dense(length: int, window: int, backward: bool, heads: int = 12) -> dict[str, float]:
    """Return our time and that of dense SDPA."""
    inputs = random_inputs(length, heads)
    attentions = {OURS: ours(window), DENSE: dense_sdpa(length, window, inputs[0])}
    calls = {name: as_call(attention, inputs, backward) for name, attention in attentions.items()}
    return race(calls, seconds=0.6)


def ours(window: int, dilation: int = 1) -> Attention:
    return functools.partial(longattn.attention, pattern=longattn.Window(window, window, dilation))


def dense_sdpa(length: int, window: int, like: Tensor) -> Attention:
    if window >= length - 1:  # Every key is visible, and SDPA is faster with no mask.
        return F.scaled_dot_product_attention
    positions = torch.arange(length, device=like.device)
    mask = _additive(_in_window(positions[:, None], positions, window), like)
    return functools.partial(F.scaled_dot_product_attention, attn_mask=mask)


def chunked_sdpa(length: int, window: int, like: Tensor, block: int) -> Attention:
    """One SDPA call in which each block of queries meets an overlapping view of the keys."""
    blocks, span = length // block, block + 2 * window
    starts = torch.arange(0, length, block, device=like.device)[:, None, None]
    queries = starts + torch.arange(block, device=like.device)[:, None]
    keys = starts - window + torch.arange(span, device=like.device)
    mask = _additive(_in_window(queries, keys, window) & (keys >= 0) & (keys < length), like)[None]

    def spans(tensor: Tensor) -> Tensor:
        return F.pad(tensor.flatten(0, 1), (0, 0, window, window)).unfold(1, span, block).mT

    def attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        rows = query.reshape(-1, blocks, block, query.shape[-1])
        out = F.scaled_dot_product_attention(rows, spans(key), spans(value), attn_mask=mask)
        return out.reshape(*query.shape[:3], -1)

    return attention


def compiled_flex(mask: BlockMask, **options: Any) -> Attention:
    """FlexAttention under torch.compile. On the CPU it needs a C++ compiler.

    It has no CPU backward. Do not try: after the error, later calls take seconds each.
    """
    # Past its limit, torch.compile would leave the peer to run uncompiled.
    torch._dynamo.config.recompile_limit = 256
    compiled = torch.compile(flex_attention, dynamic=False, fullgraph=True)
    return functools.partial(compiled, block_mask=mask, **options)


def flex(length: int, window: int, like: Tensor, block: int, **options: Any) -> Attention:
    """The block mask is made from the blocks' distances, as the stock builder is quadratic."""
    index = torch.arange(length // block, device=like.device)
    distance = (index[:, None] - index).abs() * block
    full = distance + (block - 1) <= window
    partial = (distance - (block - 1) <= window) & ~full

    def listed(live: Tensor) -> tuple[Tensor, Tensor]:
        order = live.int().argsort(dim=-1, descending=True, stable=True)
        return live.sum(-1).int()[None, None], order.int()[None, None]

    mask = BlockMask.from_kv_blocks(
        *listed(partial),
        *listed(full),
        BLOCK_SIZE=block,
        mask_mod=lambda batch, head, query, key: _in_window(query, key, window),
    )
    return compiled_flex(mask, **options)


def sliding_chunks(window: int) -> Attention:
    """The products of transformers' Longformer. The length must be a multiple of 2 * window."""
    from transformers import LongformerConfig
    from transformers.models.longformer.modeling_longformer import LongformerSelfAttention

    config = LongformerConfig(hidden_size=1, num_attention_heads=1, attention_window=[2 * window])
    layer = LongformerSelfAttention(config, layer_id=0)

    def attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        query, key, value = (tensor.transpose(1, 2) for tensor in (query, key, value))
        query = query * query.shape[-1] ** -0.5
        weights = layer._sliding_chunks_query_key_matmul(query, key, window).softmax(-1)
        return layer._sliding_chunks_matmul_attn_probs_value(weights, value, window).transpose(1, 2)

    return attention


def _in_window(queries: Tensor, keys: Tensor, window: int) -> Tensor:
    return (keys >= queries - window) & (keys <= queries + window)


def _additive(visible: Tensor, like: Tensor) -> Tensor:
    """SDPA would otherwise convert a bool mask on every call."""
    return like.new_zeros(visible.shape).masked_fill_(~visible, -torch.inf)
