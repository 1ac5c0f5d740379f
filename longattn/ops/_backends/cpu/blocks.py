"""The block-sparse products on the CPU.

The kernels check the indices before they start any task. We only explain what they found.
"""

import torch
from torch import Tensor

from longattn import runtime
from longattn.ops._backends.block_indices import as_int64, check_indices
from longattn.ops._backends.cpu.arguments import SUFFIX, constant

CHECKS_INDICES = True
_PRODUCT = {dtype: f"block_product_{name}" for dtype, name in SUFFIX.items()}
_NO_BIAS = {dtype: constant([], dtype) for dtype in SUFFIX}


def multiply(
    x: Tensor, blocks: Tensor, pointers: Tensor, columns: Tensor, bias: Tensor | None
) -> Tensor:
    """Return `x @ weight.T + bias`."""
    dtype = x.dtype
    out = x.new_empty(x.shape[0], (pointers.numel() - 1) * blocks.shape[1])
    try:
        runtime.kernel(_PRODUCT[dtype])(
            x.contiguous(),
            blocks.contiguous(),
            as_int64(pointers),
            as_int64(columns),
            _NO_BIAS[dtype] if bias is None else bias,
            out,
            torch.get_num_threads(),
        )
    except ValueError:
        check_indices(pointers, columns, x.shape[1] // blocks.shape[2])
        raise
    return out


def outer_product(
    y: Tensor, x: Tensor, pointers: Tensor, columns: Tensor, height: int, width: int
) -> Tensor:
    """Return the stored blocks of `y.T @ x`."""
    out = x.new_empty(columns.numel(), height, width)
    indices = as_int64(pointers), as_int64(columns)
    kernel = runtime.kernel(f"block_outer_product_{SUFFIX[x.dtype]}")
    try:
        kernel(y.T.contiguous(), x.T.contiguous(), *indices, out)
    except ValueError:
        check_indices(pointers, columns, x.shape[1] // width)
        raise
    return out
