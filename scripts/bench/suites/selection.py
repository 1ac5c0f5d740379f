"""`Select` on 8192 tokens in float32, with the pattern made inside the clock."""

import functools
from collections.abc import Iterator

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
    "DeepSeek's one row of 256 keys for 16 heads": (16, 1, 1, 256, 1),
}
GATHER, QUERIES_AT_ONCE = "torch gather", 64


def run(quick: bool) -> Iterator[Figure]:
    length, (loop, loop_flops) = 512 if quick else 8192, limits.multiply_adds()
    for number, (name, (heads, key_heads, rows, slots, block)) in enumerate(SHAPES.items()):
        inputs = [torch.randn(1, n, length, 64) for n in (heads, key_heads, key_heads)]
        each = [torch.rand(length, length // block).topk(slots).indices for _ in range(rows)]
        index = torch.stack(each)[None]
        attentions = {
            OURS: functools.partial(ours, index=index, block=block),
            GATHER: functools.partial(gathered, index=index, block=block),
        }
        for backward in False, True:
            calls = {key: peers.as_call(x, inputs, backward) for key, x in attentions.items()}
            if backward:  # Autograd would keep every gathered key: gigabytes.
                del calls[GATHER]
            else:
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
            if not backward:
                yield speedup(case, {key: times[key] for key in attentions})
            reached = (14 if backward else 4) * 64 * heads * length * slots * block / times[OURS]
            detail = f"{reached / 1e9:.0f} of {peak / 1e9:.0f} GFLOP/s"
            yield amount(case, 100 * reached / peak, "% of peak", detail)


def ours(query: Tensor, key: Tensor, value: Tensor, index: Tensor, block: int) -> Tensor:
    return longattn.attention(query, key, value, longattn.Select(index, (1, block)))


def gathered(query: Tensor, key: Tensor, value: Tensor, index: Tensor, block: int) -> Tensor:
    """Copy a few queries' keys at a time, so that they stay in the caches. No entry repeats."""
    query = query[0].unflatten(0, (key.shape[1], -1)).transpose(1, 2)
    heads = []
    for own, entries, *cache in zip(query, index[0], key[0], value[0], strict=True):
        parts = []
        for rows, picked in zip(*(x.split(QUERIES_AT_ONCE) for x in (own, entries)), strict=True):
            blocks = (x.view(-1, block * 64).index_select(0, picked.flatten()) for x in cache)
            keys, values = (x.view(len(rows), 1, -1, 64) for x in blocks)
            parts.append(F.scaled_dot_product_attention(rows[:, None], keys, values)[:, 0])
        heads.append(torch.cat(parts).transpose(0, 1))
    return torch.cat(heads)[None]
