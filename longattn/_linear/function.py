"""The product with a weight that is a torch sparse tensor."""

from typing import Any

import torch
from torch import Tensor

from longattn._linear.product import check_weight, checked_product
from longattn._linear.weight import LayerWeight


def block_sparse_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `x @ weight.T + bias`, with gradients for `x`, the stored blocks and `bias`.

    Args:
        x: (..., in), with any strides.
        weight: (out, in) in the layout `torch.sparse_bsr`, with blocks of any shape.
        bias: (out,).
    """
    if torch.compiler.is_dynamo_compiling():
        # It cannot trace a sparse tensor, and crashes on the parts of one.
        return torch.compiler.disable(block_sparse_linear)(x, weight, bias)
    if type(weight) is LayerWeight:
        return checked_product(x, bias, *weight.parts)
    check_weight(weight)
    is_trained_leaf = weight.requires_grad and weight.is_leaf
    blocks = _LeafBlocks.apply(weight) if is_trained_leaf else weight.values()
    return checked_product(
        x, bias, blocks, weight.crow_indices(), weight.col_indices(), weight.shape
    )


class _LeafBlocks(torch.autograd.Function):
    """`weight.values()` with a dense gradient, since torch cannot store a BSR one in `.grad`."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor) -> Tensor:
        ctx.save_for_backward(weight)
        return weight.values()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (weight,) = ctx.saved_tensors
        parts = weight.crow_indices(), weight.col_indices(), grad
        return torch.sparse_bsr_tensor(*parts, weight.shape, check_invariants=False).to_dense()
