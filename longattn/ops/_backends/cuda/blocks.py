"""The block-sparse products on CUDA. The kernels take any strides and alignment.

They cannot raise, so the operator checks the indices. Should a bad one get past it, through an
edit that torch cannot see, a kernel writes NaN and reads nothing out of bounds.
"""

from torch import Tensor

from longattn._spec.signatures.products import BLOCK_OUTER_PRODUCT, BLOCK_PRODUCT
from longattn.ops._backends.block_indices import as_arguments
from longattn.ops._backends.launch import launch

CHECKS_INDICES = False


def multiply(
    x: Tensor, blocks: Tensor, pointers: Tensor, columns: Tensor, bias: Tensor | None
) -> Tensor:
    """Return `x @ weight.T + bias`."""
    out = x.new_empty(x.shape[0], (pointers.numel() - 1) * blocks.shape[1])
    arguments = {"x": x, "blocks": blocks, "out": out, "threads": 0}
    launch(BLOCK_PRODUCT, x.dtype, x.device, arguments | as_arguments(pointers, columns, bias))
    return out


def outer_product(
    y: Tensor, x: Tensor, pointers: Tensor, columns: Tensor, height: int, width: int
) -> Tensor:
    """Return the stored blocks of `y.T @ x`."""
    out = x.new_empty(columns.numel(), height, width)
    arguments = {"y": y.T, "x": x.T, "out": out}
    launch(BLOCK_OUTER_PRODUCT, x.dtype, x.device, arguments | as_arguments(pointers, columns))
    return out
