"""`Neighborhood` on 4096 tokens, made inside the clock, beside a window and FlexAttention."""

import functools
import math
from collections.abc import Iterator

import peers
import torch
import torch.nn.functional as F
from harness import OURS, Call, Figure, cost, fastest, race, speedup, time_calls
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask

import longattn

#: The grid, the kernel, and the patch of the grid that FlexAttention gets as one block.
CASES = ((64, 64), 13, (8, 8)), ((16, 16, 16), 7, (4, 4, 4))


def run(quick: bool) -> Iterator[Figure]:
    for grid, kernel, patch in (((16, 16), 5, (8, 8)),) if quick else CASES:
        inputs, keys = peers.random_inputs(math.prod(grid)), kernel ** len(grid)
        attention = functools.partial(ours, grid=grid, kernel=kernel)
        name = f"{'x'.join([str(kernel)] * len(grid))} on {'x'.join(map(str, grid))}"
        for backward in False, True:
            both: dict[str, peers.Attention] = {"ours": attention, "window": peers.ours(keys // 2)}
            times = time_calls({key: peers.as_call(x, inputs, backward) for key, x in both.items()})
            case = f"{name} against a window of {keys} keys, {peers.pass_name(backward)}"
            yield cost(case, *times.values(), at_most=1.7 if len(grid) == 2 else None)

        mask = longattn.Neighborhood(grid, kernel).to_dense(*[math.prod(grid)] * 2)
        dense = functools.partial(F.scaled_dot_product_attention, attn_mask=mask.float().log())
        calls: dict[str, Call] = {
            OURS: functools.partial(attention, *inputs),
            peers.DENSE: peers.as_call(dense, inputs, False),
        }
        if not quick:
            orders = {"row-major": (1,) * len(grid), "in patches": patch}
            ways = {
                f"FlexAttention ({way})": flex(mask, grid, x, inputs) for way, x in orders.items()
            }
            best = fastest(ways)
            calls[best] = ways[best]
        yield speedup(f"{name}, forward", race(calls))


def ours(query: Tensor, key: Tensor, value: Tensor, grid: tuple[int, ...], kernel: int) -> Tensor:
    return longattn.attention(query, key, value, longattn.Neighborhood(grid, kernel))


def flex(mask: Tensor, grid: tuple[int, ...], patch: tuple[int, ...], inputs: list[Tensor]) -> Call:
    """The tokens are put in the order of their patches, and the mask is made, beforehand."""
    shape = [
        size for length, side in zip(grid, patch, strict=True) for size in (length // side, side)
    ]
    axes = [*range(0, len(shape), 2), *range(1, len(shape), 2)]
    order = torch.arange(len(mask)).view(shape).permute(axes).flatten()
    moved, back = mask[order][:, order], order.argsort()
    blocks = create_block_mask(
        lambda b, h, i, j: moved[i, j], 1, 1, len(mask), len(mask), "cpu", 64
    )
    attention, ordered = peers.compiled_flex(blocks), [x[:, :, order] for x in inputs]
    return lambda: attention(*ordered).index_select(2, back)
