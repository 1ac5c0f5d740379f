"""The block-sparse products on CUDA. The kernels take any strides and alignment.

They cannot raise, so the operator checks the indices. Should a bad one get past it, through an
edit that torch cannot see, a kernel writes NaN and reads nothing out of bounds.
"""

from torch import Tensor

from longattn.ops._backends.block_indices import as_int64
from longattn.ops._backends.cuda._launch import ceil_div, dtype_name, launch, or_empty

CHECKS_INDICES = False
#: The shortest side that a tuning record may give a tile, which makes the most blocks.
_SIDE = 16


def multiply(
    x: Tensor, blocks: Tensor, pointers: Tensor, columns: Tensor, bias: Tensor | None
) -> Tensor:
    """Return `x @ weight.T + bias`."""
    block_rows, height = pointers.numel() - 1, blocks.shape[1]
    out = x.new_empty(x.shape[0], block_rows * height)
    tiles = ceil_div(x.shape[0], _SIDE) * block_rows * ceil_div(height, _SIDE)
    weight = blocks, as_int64(pointers), as_int64(columns)
    launch(f"block_product_{dtype_name(x)}", tiles, x, *weight, or_empty(bias, x, x.dtype, 1), out)
    return out


def outer_product(
    y: Tensor, x: Tensor, pointers: Tensor, columns: Tensor, height: int, width: int
) -> Tensor:
    """Return the stored blocks of `y.T @ x`."""
    out = x.new_empty(columns.numel(), height, width)
    tiles = columns.numel() * ceil_div(height, _SIDE) * ceil_div(width, _SIDE)
    indices = as_int64(pointers), as_int64(columns)
    launch(f"block_outer_product_{dtype_name(x)}", tiles, y, x, *indices, out)
    return out
