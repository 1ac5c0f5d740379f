"""Tensors as the CUDA kernels want them.

Nothing here synchronises or copies from the host, so a call can be captured in a CUDA graph.
Nothing here uses `torch.cuda`, so the simulator can run it.
"""

import itertools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from longattn._spec.signatures import GRAIN_BYTES
from longattn.ops._backends.interface import Inputs, empty_output
from longattn.ops._backends.launch import Arguments

_MAX_ROW_STRIDE_BYTES = 2**32 - 1


def for_forward(inputs: Inputs, settings: Arguments) -> Arguments:
    """Return all that both forward kernels take, with new results."""
    query, key, value = map(vector_rows, inputs)
    out = empty_output(inputs[0], value.shape[3])
    lse = query.new_empty(query.shape[:3], dtype=torch.float32)
    return settings | {"query": query, "key": key, "value": value, "out": out, "lse": lse}


def for_backward(inputs: Inputs, settings: Arguments) -> Arguments:
    """Return all that the backward kernels share, with new gradients."""
    arguments = settings | {name: vector_rows(settings[name]) for name in ("out", "grad_out")}
    for name, tensor in zip(("query", "key", "value"), inputs, strict=True):
        arguments[name] = vector_rows(tensor)
        arguments[f"grad_{name}"] = empty_output(tensor, arguments[name].shape[3])
    return arguments


def trimmed(result: Tensor, like: Tensor, size: int) -> Tensor:
    """Drop the padding that made rows whole vectors, and sum surplus heads into `like`'s."""
    heads = like.shape[1]
    if result.shape[1] != heads:
        result = result.unflatten(1, (heads, -1)).sum(2, dtype=torch.float32)
    elif result.shape[3] == size:
        return result
    return empty_output(like, size).copy_(result[..., :size])


def vector_rows(tensor: Tensor) -> Tensor:
    """Return the tensor with rows made of whole, aligned 16-byte vectors.

    That is the tensor itself if it has them, and otherwise a copy with zeros after each row.
    """
    tensor = tensor.resolve_neg()
    lanes = GRAIN_BYTES // tensor.element_size()
    *outer, size = tensor.shape
    *strides, last = tensor.stride()
    if (
        last == 1
        and size % lanes == 0
        and strides[-1] * tensor.element_size() <= _MAX_ROW_STRIDE_BYTES
        and tensor.data_ptr() % GRAIN_BYTES == 0
        and all(stride % lanes == 0 or n == 1 for n, stride in zip(outer, strides, strict=True))
    ):
        return tensor
    padded = tensor.new_empty((*outer, size + -size % lanes))
    padded[..., :size] = tensor
    if size % lanes:
        padded[..., size:] = 0
    return padded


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
