"""Every product as a function of its two operands, beside the same in dense torch."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from support.blocks import densify, sparse_weight
from support.products import band_table, dense_product, random
from torch.nn.functional import linear

from longattn import BlockSparseLinear
from longattn.compat import longformer
from longattn.compat.pyraformer import graph_mm

BATCH, LENGTH, HEADS, SIZE, W = 2, 5, 3, 2, 1
DILATION = torch.tensor([1, 2, 3])
TABLE = torch.tensor([[0, 4, -1], [-1, -1, -1], [1, 1, 3], [2, 0, 4], [3, -2, 0]])
SLOTS = 3


class Pair(NamedTuple):
    ours: Callable
    dense: Callable
    shapes: tuple[tuple[int, ...], tuple[int, ...]]
    terms: tuple[int, ...]  # Their product is the number of multiplications.

    def operands(self, dtype=torch.float64, device="cpu"):
        return tuple(
            random(*shape, dtype=dtype, device=device, seed=n)
            for n, shape in enumerate(self.shapes)
        )


def _slots(ours, table, is_sum, padding=0, finish=lambda out, first: out):
    def dense(first, second):
        return finish(dense_product(first, second, table, is_sum, padding), first)

    rows = (BATCH, LENGTH, HEADS)
    shapes = (*rows, SLOTS if is_sum else SIZE), (*rows, SIZE)
    return Pair(ours, dense, shapes, (*rows, SLOTS, SIZE))


def _masked_scores(first, second):
    scores = longformer.diagonaled_mm(first, second, W, DILATION)
    longformer.mask_invalid_locations(scores, W, DILATION, False)
    return scores.tanh()


def _blocks():
    layer = BlockSparseLinear(sparse_weight())
    buffers, shape = dict(layer.named_buffers()), (layer.out_features, layer.in_features)

    def ours(x, blocks):
        state = {name: buffer.to(x.device) for name, buffer in buffers.items()}
        return torch.func.functional_call(layer, {**state, "blocks": blocks}, x)

    def dense(x, blocks):
        return linear(x, densify(buffers["crow_indices"], buffers["col_indices"], blocks, shape))

    sizes = layer.blocks.shape
    return Pair(ours, dense, ((BATCH, LENGTH, shape[1]), sizes), (BATCH, LENGTH, *sizes))


_DILATED, _PLAIN = (band_table(LENGTH, HEADS, W, d) for d in (DILATION, 1))

PAIRS = {
    "blocks": _blocks(),
    "band scores": _slots(_masked_scores, _DILATED, False, -torch.inf, lambda out, _: out.tanh()),
    "band sum": _slots(
        lambda a, b: longformer.diagonaled_mm(a, b, W, DILATION, True, 2), _DILATED, True, 2
    ),
    "chunk scores": _slots(
        lambda a, b: longformer.sliding_chunks_matmul_qk(a, b, W, 0).tanh(),
        _PLAIN,
        False,
        -torch.inf,
        lambda out, _: out.tanh(),
    ),
    "chunk sum": _slots(
        lambda a, b: longformer.sliding_chunks_matmul_pv(a, b, W),
        _PLAIN,
        True,
        finish=lambda out, weights: out - (weights * (_PLAIN < 0)).sum(3, keepdim=True),
    ),
    "table scores": _slots(
        lambda a, b: graph_mm(a, b, TABLE, None, False, 2), TABLE[:, None], False, 2
    ),
    "table sum": _slots(lambda a, b: graph_mm(a, b, TABLE, None, True), TABLE[:, None], True),
}
