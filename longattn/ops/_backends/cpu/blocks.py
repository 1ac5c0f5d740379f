"""The block-sparse products on the CPU.

The kernels check the indices before they start any task. We only explain what they found.
"""

import torch
from torch import Tensor

from longattn._spec.signatures.products import BLOCK_OUTER_PRODUCT, BLOCK_PRODUCT
from longattn.ops._backends.block_indices import as_arguments, check_indices
from longattn.ops._backends.launch import launch

CHECKS_INDICES = True


def multiply(
    x: Tensor, blocks: Tensor, pointers: Tensor, columns: Tensor, bias: Tensor | None
) -> Tensor:
    """Return `x @ weight.T + bias`."""
    out = x.new_empty(x.shape[0], (pointers.numel() - 1) * blocks.shape[1])
    arguments = {"x": x.contiguous(), "blocks": blocks.contiguous(), "out": out}
    arguments |= as_arguments(pointers, columns, bias)
    try:
        launch(BLOCK_PRODUCT, x.dtype, None, arguments | {"threads": torch.get_num_threads()})
    except ValueError:
        check_indices(pointers, columns, x.shape[1] // blocks.shape[2])
        raise
    return out


def outer_product(
    y: Tensor, x: Tensor, pointers: Tensor, columns: Tensor, height: int, width: int
) -> Tensor:
    """Return the stored blocks of `y.T @ x`."""
    out = x.new_empty(columns.numel(), height, width)
    arguments = {"y": y.T.contiguous(), "x": x.T.contiguous(), "out": out}
    try:
        launch(BLOCK_OUTER_PRODUCT, x.dtype, None, arguments | as_arguments(pointers, columns))
    except ValueError:
        check_indices(pointers, columns, x.shape[1] // width)
        raise
    return out
