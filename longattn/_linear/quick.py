"""The product of CPU tensors, for calls that nothing records, traces or converts.

For a few rows Python takes longer than the kernel, and each attribute of a tensor costs 1% of the
call. So this reads few, and leaves layouts, dtypes and indices to torch and the kernel. Any other
call gets None, and so does a wrong one: `checked_product` then meets the fault, and names it.
"""

import functools
import operator
from typing import Any

import torch
from torch import Tensor, get_num_threads, int64
from torch._C import _is_any_autocast_enabled

from longattn import runtime
from longattn._linear.product import Parts
from longattn._spec.signatures.products import BLOCK_PRODUCT
from longattn.ops._backends.cpu._tensors import new_tensor
from longattn.ops._backends.launch import name_and_absent, stand_in
from longattn.ops._dispatch import DIRECT, PLAIN, way_down

_GIVEN = "x", "blocks", "pointers", "columns", "bias", "out", "threads"
_pack = operator.itemgetter(*BLOCK_PRODUCT.pack({name: at for at, name in enumerate(_GIVEN)}))


def with_sparse_tensor(x: Tensor, bias: Tensor | None, weight: Tensor) -> Tensor | None:
    """The parts are taken anew for each call, as torch does not tell when they are replaced."""
    if way_down(x, bias) != DIRECT or type(weight) not in PLAIN or weight.requires_grad:
        return None
    try:
        parts = weight.values(), weight.crow_indices(), weight.col_indices(), weight.shape
    except RuntimeError:
        return None
    return _multiply(x, bias, parts)


def with_parts(x: Tensor, bias: Tensor | None, weight: Parts) -> Tensor | None:
    """Take the arguments of `checked_product`."""
    return _multiply(x, bias, weight) if way_down(x, weight[0], bias) == DIRECT else None


def _multiply(x: Tensor, bias: Any, weight: Parts) -> Tensor | None:
    blocks, pointers, columns, weight_shape = weight
    try:
        if not x.is_cpu or _is_any_autocast_enabled():
            return None
        (outputs, inputs), shape, (_, height, width) = weight_shape, x.shape, blocks.shape
        # Empty blocks divide by zero here, and so never reach the kernel.
        if shape[-1] != inputs or inputs % width or outputs / height != pointers.numel() - 1:
            return None
        name, absent = _kernel(dtype := x.dtype)
        if bias is None:
            bias = absent
        elif bias.shape != (outputs,):
            return None
        if pointers.dtype is not int64:
            pointers, columns = pointers.long(), columns.long()
        if len(shape) == 2:
            out = rows = new_tensor((shape[0], outputs), (outputs, 1), dtype)
        else:
            out = x.new_empty(*shape[:-1], outputs)
            x, rows = x.reshape(-1, inputs), out.view(-1, outputs)
        x, blocks = x.contiguous(), blocks.contiguous()
        given = x, blocks, pointers, columns, bias, rows, get_num_threads()
        runtime.kernel(name, None)(*_pack(given))
    except Exception:
        return None
    return out


@functools.cache
def _kernel(dtype: torch.dtype) -> tuple[str, Any]:
    """Return its name, and the stand-in for a bias."""
    name, absent = name_and_absent(BLOCK_PRODUCT, dtype, None, "")
    return name, stand_in(absent["bias"])
