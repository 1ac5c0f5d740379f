"""The product with a weight that is a torch sparse tensor."""

from typing import Any

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.compiler import is_dynamo_compiling

from longattn._linear import quick
from longattn._linear.product import Parts, check_weight, checked_product
from longattn._linear.weight import LayerWeight, block_places, densified, is_canonical


def block_sparse_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `x @ weight.T + bias`, with gradients for `x`, the stored blocks and `bias`.

    Args:
        x: (..., in), with any strides.
        weight: (out, in) in the layout `torch.sparse_bsr`, with blocks of any shape.
        bias: (out,).
    """
    if is_dynamo_compiling():
        # It cannot trace a sparse tensor, and crashes on the parts of one.
        return torch.compiler.disable(block_sparse_linear)(x, weight, bias)
    if (out := quick.with_sparse_tensor(x, bias, weight)) is not None:
        return out
    if not _are_functorch_transforms_active():
        return checked_product(x, bias, _parts(weight))
    with temporarily_clear_interpreter_stack():  # `torch.func.grad` cannot wrap a sparse tensor.
        parts = _parts(weight)
    return checked_product(x, bias, parts)


def _parts(weight: Tensor) -> Parts:
    if type(weight) is LayerWeight:
        return weight.parts or _parts(weight.plain)
    check_weight(weight)
    blocks = _Blocks.apply(weight) if weight.requires_grad else weight.values()
    return blocks, weight.crow_indices(), weight.col_indices(), weight.shape


class _Blocks(torch.autograd.Function):
    """`weight.values()`, whose own gradient torch would silently not differentiate again.

    A leaf gets a dense one, since torch cannot store a BSR one in `.grad`.
    """

    @staticmethod
    def forward(ctx: Any, weight: Tensor) -> Tensor:
        ctx.save_for_backward(weight)
        ctx.is_leaf = weight.is_leaf  # Hooks on saved tensors may bring back a detached one.
        return weight.values()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (weight,) = ctx.saved_tensors
        pointers, columns = weight.crow_indices().long(), weight.col_indices().long()
        places = block_places(pointers, columns, weight.shape[1] // grad.shape[2])
        if ctx.is_leaf:
            _, which, repeats = places.unique(return_inverse=True, return_counts=True)
            return densified((grad / repeats[which, None, None], pointers, columns, weight.shape))
        if not is_canonical(places):
            raise ValueError(
                "torch would hand the weight's gradient to the wrong blocks, as col_indices are "
                "unsorted or repeat within a row. Sort and merge them, or use BlockSparseLinear."
            )
        parts = weight.crow_indices(), weight.col_indices(), grad
        return torch.sparse_bsr_tensor(*parts, weight.shape, check_invariants=False)
