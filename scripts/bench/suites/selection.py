"""`Select` on 8192 tokens in float32, with the pattern made inside the clock."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import limits
import peers
import torch
import torch.nn.functional as F
from harness import OURS, Figure, amount, check_agreement, speedup, time_calls
from torch import Tensor

import longattn

#: Query heads, key heads, heads of the table, entries of a row, and keys to an entry.
SHAPES = {
    "256 keys a query and head, 4 heads": (4, 4, 4, 256, 1),
    "MoBA's 4 blocks of 64 a query and head, 4 heads": (4, 4, 4, 4, 64),
    "MoBA's 3 blocks of 512 a query and head, 4 heads": (4, 4, 4, 3, 512),
    "DeepSeek's one row of 256 keys for 16 heads": (16, 1, 1, 256, 1),
}
GATHER, QUERIES_AT_ONCE, SAMPLE = "torch gather", (16, 32, 64), 256
FLASH = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
FLASH_BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default


def run(quick: bool) -> Iterator[Figure]:
    length, (loop, loop_flops) = 512 if quick else 8192, limits.multiply_adds()
    for number, (name, (heads, key_heads, rows, slots, block)) in enumerate(SHAPES.items()):
        block = min(block, length // 8)
        inputs = [torch.randn(1, n, length, 64) for n in (heads, key_heads, key_heads)]
        each = [torch.rand(length, length // block).topk(slots).indices for _ in range(rows)]
        index = torch.stack(each)[None]
        for backward in False, True:
            attentions: dict[str, peers.Attention] = {
                OURS: functools.partial(ours, index=index, block=block),
                GATHER: best_gather(inputs, index, block, backward),
            }
            if block > 1:
                attentions["SDPA block by block"] = functools.partial(by_block, index, block)
            calls = {key: peers.as_call(x, inputs, backward) for key, x in attentions.items()}
            check_agreement(calls)
            causal = functools.partial(F.scaled_dot_product_attention, is_causal=True)
            if number == 0:
                calls["dense causal SDPA"] = peers.as_call(causal, inputs, backward)
            times, case = (
                time_calls(calls | {"": loop}, seconds=4),
                f"{name}, {peers.pass_name(backward)}",
            )
            peak = loop_flops / times.pop("")
            if number == 0:
                dense = {key: time for key, time in times.items() if key != GATHER}
                yield speedup(f"{case}, against dense", dense, at_least=3 if backward else 4)
            yield speedup(case, {key: times[key] for key in attentions})
            reached = (14 if backward else 4) * 64 * heads * length * slots * block / times[OURS]
            detail = f"{reached / 1e9:.0f} of {peak / 1e9:.0f} GFLOP/s"
            yield amount(case, 100 * reached / peak, "% of peak", detail)


def ours(query: Tensor, key: Tensor, value: Tensor, index: Tensor, block: int) -> Tensor:
    return longattn.attention(query, key, value, longattn.Select(index, (1, block)))


def best_gather(inputs: list[Tensor], index: Tensor, block: int, backward: bool) -> peers.Attention:
    """Choose how many queries to take at once, by trying a sample of them."""

    def make(count: int, table: Tensor = index[:, :, :SAMPLE]) -> peers.Attention:
        return functools.partial(gathered, index=table, block=block, count=count)

    sample = [inputs[0][:, :, :SAMPLE], *inputs[1:]]
    return make(peers.best_block(make, QUERIES_AT_ONCE, sample, backward), index)


def gathered(
    query: Tensor, key: Tensor, value: Tensor, index: Tensor, block: int, count: int
) -> Tensor:
    """Copy `count` queries' keys at a time, so that they stay in the caches. No entry repeats."""
    query = query[0].unflatten(0, (key.shape[1], -1)).transpose(1, 2)
    caches = (x.view(x.shape[1], -1, block * 64) for x in (key, value))
    return Gathered.apply(query, *caches, index[0], count).transpose(1, 2).flatten(0, 1)[None]


class Gathered(torch.autograd.Function):
    """Autograd would keep every gathered key, which takes gigabytes. This keeps the weights."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, index: Tensor, count: int
    ) -> Tensor:
        out, ctx.weights, ctx.count = torch.empty_like(query), [], count
        for rows, _, keys, values in pieces(key, value, index, count):
            if any(ctx.needs_input_grad):
                ctx.weights.append((query[rows] / 8 @ keys.mT).softmax(-1))
                out[rows] = ctx.weights[-1] @ values
            else:
                inputs = query[rows][:, None], keys[:, None], values[:, None]
                out[rows] = F.scaled_dot_product_attention(*inputs)[:, 0]
        ctx.save_for_backward(query, key, value, index, out)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, index, out = ctx.saved_tensors
        grad_query, grad_key, grad_value = map(torch.zeros_like, (query, key, value))
        delta = (grad * out).sum(-1, keepdim=True)
        for piece, weights in zip(pieces(key, value, index, ctx.count), ctx.weights, strict=True):
            rows, picked, keys, values = piece
            slopes = (grad[rows] @ values.mT).sub_(delta[rows]).mul_(weights).div_(8)
            grad_query[rows] = slopes @ keys
            for total, left, right in (grad_key, slopes, query), (grad_value, weights, grad):
                product = torch.mul if left.shape[1] == 1 else torch.bmm  # The quicker of the two.
                product(left.mT, right[rows], out=keys)
                total[rows[0]].index_add_(0, picked, keys.view(len(picked), -1))
        return grad_query, grad_key, grad_value, None, None


def pieces(key: Tensor, value: Tensor, index: Tensor, count: int) -> Iterator[tuple[Any, ...]]:
    """Yield the place of a few queries, their entries, and their keys and values."""
    for head, first in itertools.product(range(len(key)), range(0, index.shape[1], count)):
        rows = head, slice(first, first + count)
        picked = index[rows].flatten()
        blocks = (x[head].index_select(0, picked) for x in (key, value))
        yield rows, picked, *(x.view(count, -1, 64) for x in blocks)


def by_block(index: Tensor, block: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Attend to each block with the queries that picked it, and merge. No heads share a key."""
    heads = zip(query[0], key[0], value[0], index[0], strict=True)
    return torch.stack([ByBlock.apply(*head, block) for head in heads])[None]


class ByBlock(torch.autograd.Function):
    """One head. SDPA's log-sum-exp has no gradient, but its backward pass takes a merged one."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, index: Tensor, block: int
    ) -> Tensor:
        picked, order = index.flatten().sort()
        ctx.counts = picked.bincount(minlength=len(key) // block).tolist()
        ctx.rows, ctx.block = order // index.shape[1], block
        parts = [FLASH(*each) for each in blocks(ctx, [query], [key, value])]
        back = torch.empty_like(order).scatter_(0, order, torch.arange(len(order)))
        outs, lses = (
            joined(each).index_select(0, back).unflatten(0, index.shape)
            for each in zip(*parts, strict=True)
        )
        out = (lses.softmax(1)[:, None] @ outs)[:, 0]
        ctx.save_for_backward(query, key, value, out, lses.logsumexp(1))
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, out, lse = ctx.saved_tensors
        parts = [
            FLASH_BACKWARD(grads, queries, keys, values, outs, lses, 0.0, False)
            for grads, queries, outs, lses, keys, values in blocks(
                ctx, [grad, query, out, lse], [key, value]
            )
        ]
        by_pick, grad_key, grad_value = map(joined, zip(*parts, strict=True))
        grad_query = torch.zeros_like(query).index_add_(0, ctx.rows, by_pick)
        return grad_query, grad_key, grad_value, None, None


def blocks(ctx: Any, of_queries: list[Tensor], of_keys: list[Tensor]) -> Iterator[Any]:
    """Yield each block's part of all tensors. Some query picks every block."""
    parts = [x.index_select(0, ctx.rows)[None, None].split(ctx.counts, 2) for x in of_queries]
    return zip(*parts, *(x[None, None].split(ctx.block, 2) for x in of_keys), strict=True)


def joined(parts: Sequence[Tensor]) -> Tensor:
    return torch.cat(tuple(parts), 2)[0, 0]
