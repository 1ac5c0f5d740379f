"""What all CUDA launch code shares: the checks that the generated launchers do not make.

A generated launcher checks ranks, sizes, dtypes and devices, switches to the tensors' device and
uses torch's current stream. Nothing here synchronises or copies from the host, so a call can be
captured in a CUDA graph. Nothing here uses `torch.cuda`, so the emulator can run it.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from longattn import runtime

MAX_BLOCKS = 2**31 - 1
VECTOR_BYTES = 16


def launch(name: str, blocks: int, *arguments: Tensor | int | float) -> None:
    """Call a kernel whose grid has `blocks` blocks. Its first argument must be a tensor.

    The launcher would turn an empty grid into one block, and wrap an oversized one around.
    """
    if blocks > MAX_BLOCKS:
        raise ValueError(
            f"A CUDA launch has at most {MAX_BLOCKS:,} blocks, got {blocks:,} for {name}. "
            "Split the batch or the heads over several calls."
        )
    if blocks > 0:
        first = arguments[0]
        assert isinstance(first, Tensor)
        runtime.kernel(name, first.device)(*arguments)


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def dtype_name(tensor: Tensor) -> str:
    """Return the dtype as kernel names spell it."""
    return str(tensor.dtype).removeprefix("torch.")


def vector_rows(tensor: Tensor) -> Tensor:
    """Return the tensor with rows made of whole, aligned 16-byte vectors.

    That is the tensor itself if it has them, and otherwise a copy with zeros after each row.
    """
    tensor = tensor.resolve_neg()
    lanes = VECTOR_BYTES // tensor.element_size()
    *outer, size = tensor.shape
    *strides, last = tensor.stride()
    if (
        last == 1
        and size % lanes == 0
        and tensor.data_ptr() % VECTOR_BYTES == 0
        and all(stride % lanes == 0 or n == 1 for n, stride in zip(outer, strides, strict=True))
    ):
        return tensor
    padded = tensor.new_empty((*outer, ceil_div(size, lanes) * lanes))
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


def dropout_arguments(p: float) -> tuple[int, float]:
    """Return the hash's threshold, and the factor for the weights that are kept."""
    return int(p * 2**32), 1 / (1 - p)


def or_empty(tensor: Tensor | None, like: Tensor, dtype: torch.dtype, rank: int) -> Tensor:
    """Stand in for an absent argument with one whose first size is 0, for the kernel to test."""
    return _empty(like.device, dtype, rank) if tensor is None else tensor


@functools.cache
def _empty(device: torch.device, dtype: torch.dtype, rank: int) -> Tensor:
    """It has no memory, so any stream and any graph may share it."""
    return torch.empty((0, *[1] * (rank - 1)), dtype=dtype, device=device)
