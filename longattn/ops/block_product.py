"""The block-sparse product as torch operators.

A weight is three tensors: `blocks` (count, height, width), `pointers` (block rows + 1) and
`columns` (count). Block row `r` owns the blocks from `pointers[r]` up to `pointers[r + 1]`.
Kernels read the caller's own indices on every call, so nothing can go stale.
"""

from typing import Any

import torch
from torch import Tensor

from longattn.ops import _backends
from longattn.ops._backends.block_indices import check_indices
from longattn.ops._memo import check_once


def multiply(
    x: Tensor, blocks: Tensor, pointers: Tensor, columns: Tensor, bias: Tensor | None, checked: bool
) -> Tensor:
    """Return `x @ weight.T + bias` for `x` of shape (rows, in), with no autograd.

    Backward passes `checked`, as its indices come from those of the forward pass.
    """
    launcher = _backends.launcher(x.device, "blocks")
    if not (launcher.CHECKS_INDICES or checked):
        check_once(check_indices, (pointers, columns), x.shape[1] // blocks.shape[2])
    return launcher.multiply(x, blocks, pointers, columns, bias)


block_product = torch.library.custom_op("longattn::block_product", multiply, mutates_args=())


@torch.library.custom_op("longattn::block_outer_product", mutates_args=())
def block_outer_product(
    y: Tensor, x: Tensor, pointers: Tensor, columns: Tensor, height: int, width: int
) -> Tensor:
    """Return the stored blocks of `y.T @ x`, for `y` (rows, out) and `x` (rows, in)."""
    launcher = _backends.launcher(x.device, "blocks")
    return launcher.outer_product(y, x, pointers, columns, height, width)


@block_product.register_fake
def _fake_product(
    x: Tensor, blocks: Tensor, pointers: Tensor, columns: Tensor, bias: Tensor | None, checked: bool
) -> Tensor:
    return x.new_empty((x.shape[0], (pointers.shape[0] - 1) * blocks.shape[1]))


@block_outer_product.register_fake
def _fake_outer_product(
    y: Tensor, x: Tensor, pointers: Tensor, columns: Tensor, height: int, width: int
) -> Tensor:
    return x.new_empty((columns.shape[0], height, width))


def _transposed_product(
    y: Tensor, blocks: Tensor, pointers: Tensor, columns: Tensor, in_features: int
) -> Tensor:
    """Return `y @ weight`. Transposing is cheap beside the product, and never waits for a GPU."""
    columns, order = columns.long().sort(stable=True)
    rows = torch.searchsorted(pointers.long().contiguous(), order, right=True) - 1
    edges = torch.arange(in_features // blocks.shape[2] + 1, device=columns.device)
    transposed = blocks.mT.index_select(0, order)
    return block_product(y, transposed, torch.searchsorted(columns, edges), rows, None, True)


def _save_product(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, blocks, pointers, columns, *_ = inputs
    ctx.in_features = x.shape[1]
    ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, blocks, pointers, columns)


def _product_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, blocks, pointers, columns = ctx.saved_tensors
    needs = ctx.needs_input_grad
    grad_x = grad_blocks = grad_bias = None
    if needs[0]:
        grad_x = _transposed_product(grad, blocks, pointers, columns, ctx.in_features)
    if needs[1]:
        grad_blocks = block_outer_product(grad, x, pointers, columns, *blocks.shape[1:])
    if needs[4]:
        grad_bias = grad.sum(0)
    return grad_x, grad_blocks, None, None, grad_bias, None


def _save_outer_product(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:4])


def _outer_product_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    y, x, pointers, columns = ctx.saved_tensors
    grad_y = grad_x = None
    if ctx.needs_input_grad[0]:
        grad_y = block_product(x, grad, pointers, columns, None, True)
    if ctx.needs_input_grad[1]:
        grad_x = _transposed_product(y, grad, pointers, columns, x.shape[1])
    return grad_y, grad_x, None, None, None, None


block_product.register_autograd(_product_backward, setup_context=_save_product)
block_outer_product.register_autograd(_outer_product_backward, setup_context=_save_outer_product)
