"""The block-sparse product as torch operators.

A weight is three tensors: `blocks` (count, height, width), `pointers` (block rows + 1) and
`columns` (count). Block row `r` owns the blocks from `pointers[r]` up to `pointers[r + 1]`.
Kernels read the caller's own indices on every call, so nothing can go stale.

`x` is (..., in) and `y` is (..., out). Each product's gradients are the other two, so they can be
differentiated any number of times.
"""

import functools
import math
from typing import Any

from torch import Tensor

from longattn._spec.signatures.products import BLOCK_OUTER_PRODUCT, BLOCK_PRODUCT
from longattn.ops._backends.blocks import check_indices, run
from longattn.ops._compressed import transpose
from longattn.ops._memo import check_once
from longattn.ops._operator import Operator
from longattn.ops._sharding import PARTIAL, Split


def _multiply(
    x: Tensor, blocks: Tensor, pointers: Tensor, columns: Tensor, bias: Tensor | None, checked: bool
) -> Tensor:
    """Return `x @ weight.T + bias`. Backward passes `checked`: the forward pass saw its indices."""
    (_, height, width), flat = blocks.shape, x.dim() == 2
    if not (x.is_cpu or checked):
        check_once(check_indices, (pointers, columns), x.shape[-1] // width)
    rows = x if flat else _rows(x)
    out = x.new_empty(rows.shape[0], (pointers.numel() - 1) * height)
    tensors = {"x": rows, "blocks": blocks, "out": out} | ({} if bias is None else {"bias": bias})
    run(BLOCK_PRODUCT, tensors, pointers, columns, x.shape[-1] // width)
    # Autograd would not let the next layer edit a view in place.
    return out if flat else out.resize_(*x.shape[:-1], out.shape[1])


def _multiply_transposed(
    y: Tensor, blocks: Tensor, pointers: Tensor, columns: Tensor, in_features: int
) -> Tensor:
    """Return `y @ weight`. Transposing is cheap beside the product, and never waits for a GPU."""
    pointers, rows, order = transpose(pointers, columns, in_features // blocks.shape[2])
    return _multiply(y, blocks.mT.index_select(0, order), pointers, rows, None, True)


def _multiply_outer(
    y: Tensor, x: Tensor, pointers: Tensor, columns: Tensor, height: int, width: int
) -> Tensor:
    """Return the stored blocks of `y.T @ x`, with all leading axes as rows."""
    tensors = {"y": _rows(y).T, "x": _rows(x).T, "out": x.new_empty(columns.numel(), height, width)}
    return run(BLOCK_OUTER_PRODUCT, tensors, pointers, columns, x.shape[-1] // width)


def _rows(tensor: Tensor) -> Tensor:
    *leading, features = tensor.shape
    return tensor.reshape(math.prod(leading), features)


def _forward(x: Tensor, blocks: Tensor, *indices: Tensor) -> Tensor:
    return block_product.way(x, blocks, *indices)(x, blocks, *indices, None, True)


def _transposed(y: Tensor, blocks: Tensor, *indices: Tensor, features: int) -> Tensor:
    return _transposed_product.way(y, blocks, *indices)(y, blocks, *indices, features)


def _outer(y: Tensor, x: Tensor, *indices: Tensor, blocks: Tensor) -> Tensor:
    return _outer_product.way(y, x, *indices)(y, x, *indices, *blocks.shape[1:])


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    """Only the second operand's gradient needs the first, which a frozen weight thus lets go."""
    first, second, pointers, columns = inputs[:4]
    ctx.features = first.shape[-1]
    ctx.save_for_backward(first if ctx.needs_input_grad[1] else None, second, pointers, columns)


def _product_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, blocks, *indices = ctx.saved_tensors
    needs = ctx.needs_input_grad
    return (
        _transposed(grad, blocks, *indices, features=ctx.features) if needs[0] else None,
        _outer(grad, x, *indices, blocks=blocks) if needs[1] else None,
        None,
        None,
        grad.sum_to_size(grad.shape[-1]) if needs[4] else None,
    )


def _transposed_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    y, blocks, *indices = ctx.saved_tensors
    return (
        _forward(grad, blocks, *indices) if ctx.needs_input_grad[0] else None,
        _outer(y, grad, *indices, blocks=blocks) if ctx.needs_input_grad[1] else None,
    )


def _outer_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    y, x, *indices = ctx.saved_tensors
    return (
        _forward(x, grad, *indices) if ctx.needs_input_grad[0] else None,
        _transposed(y, grad, *indices, features=x.shape[-1]) if ctx.needs_input_grad[1] else None,
    )


def _fake_product(x: Tensor, blocks: Tensor, pointers: Tensor, *_: Any) -> Tensor:
    return x.new_empty((*x.shape[:-1], (pointers.shape[0] - 1) * blocks.shape[1]))


def _fake_transposed(y: Tensor, *rest: Any) -> Tensor:
    return y.new_empty((*y.shape[:-1], rest[-1]))


def _fake_outer(y: Tensor, x: Tensor, pointers: Tensor, columns: Tensor, *block: int) -> Tensor:
    return x.new_empty((columns.shape[0], *block))


def _flops(first: Tensor, blocks: Tensor, *_: Any) -> int:
    return 2 * math.prod(first.shape[:-1]) * blocks.numel()


def _outer_flops(y: Tensor, x: Tensor, pointers: Tensor, columns: Tensor, *block: int) -> int:
    return 2 * math.prod((*x.shape[:-1], columns.shape[0], *block))


def _vmap(
    is_transposed: bool, size: int, axes: tuple[int | None, ...], first: Tensor, *rest: Any
) -> Tensor | None:
    """Samples that share a weight are more rows."""
    if axes[0] is None or any(axis is not None for axis in axes[1:]):
        return None
    operator = _transposed_product if is_transposed else block_product
    return operator.overload(first.movedim(axes[0], 0), *rest)


def _splits(name: str, first: Any, *_: Any) -> list[Split]:
    return [Split((axis,), {name: axis}) for axis in range(first.ndim - 1)]


def _outer_splits(y: Any, *_: Any) -> list[Split]:
    return [Split((PARTIAL,), {"y": axis, "x": axis}) for axis in range(y.ndim - 1)]


_INDICES = "Tensor pointers, Tensor columns"

block_product: Operator = Operator(
    f"block_product(Tensor x, Tensor blocks, {_INDICES}, Tensor? bias, bool checked) -> Tensor",
    _multiply,
    _fake_product,
    save=_save,
    backward=_product_backward,
    cast=("x", "blocks", "bias"),
    flops=_flops,
    vmap=functools.partial(_vmap, False),
    splits=functools.partial(_splits, "x"),
)
_transposed_product: Operator = Operator(
    f"block_transposed_product(Tensor y, Tensor blocks, {_INDICES}, SymInt in_features) -> Tensor",
    _multiply_transposed,
    _fake_transposed,
    save=_save,
    backward=_transposed_backward,
    cast=("y", "blocks"),
    flops=_flops,
    vmap=functools.partial(_vmap, True),
    splits=functools.partial(_splits, "y"),
)
_outer_product: Operator = Operator(
    f"block_outer_product(Tensor y, Tensor x, {_INDICES}, SymInt height, SymInt width) -> Tensor",
    _multiply_outer,
    _fake_outer,
    save=_save,
    backward=_outer_backward,
    cast=("y", "x"),
    flops=_outer_flops,
    splits=_outer_splits,
)
