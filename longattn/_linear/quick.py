"""The product of CPU tensors, for calls that nothing records, traces or converts.

For a few rows Python takes longer than the kernel, and each attribute of a tensor costs 1% of the
call. So this reads few, and leaves layouts, dtypes and indices to torch and the kernel. Any other
call gets None, and so does a wrong one: `checked_product` then meets the fault, and names it.
"""

from typing import Any

import torch
from torch import Tensor, get_num_threads, int64
from torch._C import _is_any_autocast_enabled

from longattn import runtime
from longattn._spec.signatures.products import BLOCK_PRODUCT
from longattn.ops._backends.launch import name_and_absent
from longattn.ops._dispatch import DIRECT, way_down

_PLAIN = (Tensor, torch.nn.Parameter)
_DTYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
_KERNELS = {dtype: name_and_absent(BLOCK_PRODUCT, dtype, None, "") for dtype in _DTYPES}


def with_sparse_tensor(x: Tensor, bias: Tensor | None, weight: Tensor) -> Tensor | None:
    """The parts are taken anew for each call, as torch does not tell when they are replaced."""
    if way_down(x, bias) != DIRECT or type(weight) not in _PLAIN or weight.requires_grad:
        return None
    try:
        blocks, pointers, columns = weight.values(), weight.crow_indices(), weight.col_indices()
    except RuntimeError:
        return None
    return _multiply(x, bias, blocks, pointers, columns, weight.shape)


def with_parts(x: Tensor, bias: Tensor | None, blocks: Tensor, *rest: Any) -> Tensor | None:
    """Take the arguments of `checked_product`."""
    return _multiply(x, bias, blocks, *rest) if way_down(x, blocks, bias) == DIRECT else None


def _multiply(
    x: Tensor,
    bias: Tensor | None,
    blocks: Tensor,
    pointers: Tensor,
    columns: Tensor,
    weight_shape: tuple[int, ...],
) -> Tensor | None:
    try:
        if not x.is_cpu or _is_any_autocast_enabled():
            return None
        (outputs, inputs), shape, sizes = weight_shape, x.shape, blocks.shape
        if shape[-1] != inputs or inputs % sizes[2] or outputs / sizes[1] != pointers.numel() - 1:
            return None
        name, absent = _KERNELS[x.dtype]
        if bias is None:
            bias = absent["bias"]
        elif bias.shape != (outputs,):
            return None
        if pointers.dtype is not int64:
            pointers, columns = pointers.long(), columns.long()
        if len(shape) == 2:
            out = out_rows = x.new_empty(shape[0], outputs)
        else:
            out = x.new_empty(*shape[:-1], outputs)
            x, out_rows = x.reshape(-1, inputs), out.view(-1, outputs)
        arguments = {
            "x": x.contiguous(),
            "blocks": blocks.contiguous(),
            "pointers": pointers,
            "columns": columns,
            "bias": bias,
            "out": out_rows,
            "threads": get_num_threads(),
        }
        runtime.kernel(name, None)(*BLOCK_PRODUCT.pack(arguments))
    except Exception:
        return None
    return out
