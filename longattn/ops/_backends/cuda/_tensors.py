"""Tensors as the CUDA kernels want them.

Nothing here synchronises or copies from the host, so a call can be captured in a CUDA graph.
Nothing here uses `torch.cuda`, so the simulator can run it.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from longattn._spec.signatures import GRAIN_BYTES
from longattn._spec.signatures.attention import MARK_SHIFT
from longattn.ops._backends.interface import bias_rows, mark_words
from longattn.ops._backends.launch import Arguments
from longattn.ops._compressed import spans

GRAD_DTYPE = None  # That of the inputs.
NEEDS_LSE = True
_MAX_ROW_STRIDE_BYTES = 2**32 - 1
_BIAS_CELLS_PER_QUERY, _LEAST_BIAS_CELLS = 320, 2**24


def layout_of(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device


def new_tensor(shape: Any, strides: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)


def waves(arguments: Arguments) -> Iterator[Arguments]:
    """Yield the arguments for as many queries at a time as have room for rows of `grad_bias`."""
    (batch, heads, queries, _), total = arguments["query"].shape, arguments.get("grad_bias")
    count = queries
    if total is not None and total.shape[2] != queries:
        room = max(_BIAS_CELLS_PER_QUERY * queries, _LEAST_BIAS_CELLS // (batch * heads))
        count = min(max(room // total.shape[3], 1), queries)
    for first in range(0, queries, count):
        with bias_rows(arguments, count) as wave:
            yield wave | {"first_query": first}


def tidy(table: Tensor, limit: int) -> tuple[Tensor, Tensor]:
    """Return the `lists` and `indices` of a table's rows. Spare indices are out of range."""
    indices = _distinct(table, limit).sort().values.contiguous()
    return spans((indices < limit).sum(3), table.shape[3]), indices


def mark(table: Tensor, keys: int) -> Tensor:
    """Return the `marks` of a table's rows."""
    picks = _distinct(table, keys)
    marks = picks.new_zeros((*table.shape[:3], mark_words(keys) + 1))
    bits = (picks < keys).int() << (picks & 31)
    return marks.scatter_add_(3, (picks >> MARK_SHIFT).long(), bits)[..., :-1]


def _distinct(table: Tensor, limit: int) -> Tensor:
    """Return the rows as int32, with `limit` in place of empty entries and repeats."""
    indices = table.masked_fill((table < 0) | (table >= limit), limit).int().sort().values
    indices[..., 1:].masked_fill_(indices[..., 1:] == indices[..., :-1], limit)
    return indices


def readable(tensor: Tensor) -> Tensor:
    """Return the tensor with rows made of whole, aligned 16-byte vectors.

    That is the tensor itself if it has them, and otherwise a copy with zeros after each row.
    """
    tensor = tensor.resolve_neg()
    if tensor.data_ptr() % GRAIN_BYTES == 0 and has_whole_grains(tensor):
        return tensor
    lanes, (*outer, size) = GRAIN_BYTES // tensor.element_size(), tensor.shape
    padded = tensor.new_empty((*outer, size + -size % lanes))
    padded[..., :size] = tensor
    if size % lanes:
        padded[..., size:] = 0
    return padded


def has_whole_grains(tensor: Tensor) -> bool:
    """Tell whether the rows are `readable`, if the first one is aligned."""
    (batch, heads, length, size), (*strides, last) = tensor.shape, tensor.stride()
    steps = size | strides[0] * (batch > 1) | strides[1] * (heads > 1) | strides[2] * (length > 1)
    item = tensor.element_size()
    return (
        last == 1 and steps * item % GRAIN_BYTES == 0 and strides[2] * item <= _MAX_ROW_STRIDE_BYTES
    )


def runs(values: Sequence[int], count: int) -> Iterator[tuple[int, int, int]]:
    """Yield (first, length, value) for each run of equal values. One value stands for `count`."""
    if len(values) == 1:
        yield 0, count, values[0]
        return
    first = 0
    for value, run in itertools.groupby(values):
        length = sum(1 for _ in run)
        yield first, length, value
        first += length


def int_table(values: Sequence[int], device: torch.device) -> Tensor:
    """Return a short int32 table, such as the dilation of each head, on a device.

    A copy from the host would synchronise, and a graph would replay it from freed memory. Fills
    carry their value in the launch. Each run of equal values costs one.
    """
    table = torch.empty(len(values), dtype=torch.int32, device=device)
    for first, length, value in runs(values, len(values)):
        table[first : first + length].fill_(value)
    return table
