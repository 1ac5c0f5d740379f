"""The block-sparse product as torch operators.

A weight is three tensors: `blocks` (count, height, width), `pointers` (block rows + 1) and
`columns` (count). Block row `r` owns the blocks from `pointers[r]` up to `pointers[r + 1]`.
Kernels read the caller's own indices on every call, so nothing can go stale.

`x` is (..., in) and `y` is (..., out). Each product's gradients are the other two, so they can be
differentiated any number of times.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

from torch import Size, Tensor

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


def _from_the_others(name: str, shape: Size, known: dict[str, Tensor], *indices: Tensor) -> Tensor:
    """Return the gradient of "y", "x" or "blocks", which has this shape."""
    if name == "y":
        return block_product(known["x"], known["blocks"], *indices, None, True)
    if name == "x":
        return _transposed_product(known["y"], known["blocks"], *indices, shape[-1])
    return _outer_product(known["y"], known["x"], *indices, *shape[1:])


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    """Each operand's gradient needs only the other, so a frozen weight lets go of its input."""
    (first, second, *indices), needs = inputs[:4], ctx.needs_input_grad
    ctx.shapes = first.shape, second.shape
    ctx.save_for_backward(first if needs[1] else None, second if needs[0] else None, *indices)


def _backward(names: tuple[str, ...], ctx: Any, grad: Tensor) -> list[Tensor | None]:
    (first, second, *indices), needs = ctx.saved_tensors, ctx.needs_input_grad
    known = dict(zip(names, (first, second, grad), strict=True))
    grads = [
        _from_the_others(name, shape, known, *indices) if needed else None
        for name, shape, needed in zip(names, ctx.shapes, needs, strict=False)
    ]
    return [*grads, None, None, grad.sum_to_size(grad.shape[-1]) if needs[4] else None]


def _define(
    schema: str, names: tuple[str, ...], compute: Callable[..., Tensor], shape: Callable[..., Any]
) -> Operator:
    """`names` are those of the two operands and of the result. `shape` gives the result's."""
    is_outer = names[2] == "blocks"

    def flops(first: Tensor, second: Tensor, *rest: Any) -> int:
        blocks = shape(first, second, *rest) if is_outer else second.shape
        return 2 * math.prod((*first.shape[:-1], *blocks))

    def vmap(size: int, axes: tuple[int | None, ...], first: Tensor, *rest: Any) -> Tensor | None:
        """Samples that share a weight are more rows."""
        if is_outer or axes[0] is None or any(axis is not None for axis in axes[1:]):
            return None
        return operator.overload(first.movedim(axes[0], 0), *rest)

    def splits(first: Any, *_: Any) -> list[Split]:
        return [
            Split((PARTIAL if is_outer else axis,), {"x": axis, "y": axis})
            for axis in range(first.ndim - 1)
        ]

    operands = f"Tensor {names[0]}, Tensor {names[1]}, Tensor pointers, Tensor columns"
    operator = Operator(
        f"{schema.format(operands)} -> Tensor",
        compute,
        lambda first, second, *rest: first.new_empty(shape(first, second, *rest)),
        save=_save,
        backward=functools.partial(_backward, names),
        cast=(*names, "bias"),
        flops=flops,
        vmap=vmap,
        splits=splits,
    )
    return operator


block_product = _define(
    "block_product({}, Tensor? bias, bool checked)",
    ("x", "blocks", "y"),
    _multiply,
    lambda x, blocks, pointers, *_: (*x.shape[:-1], (pointers.shape[0] - 1) * blocks.shape[1]),
)
_transposed_product = _define(
    "block_transposed_product({}, SymInt in_features)",
    ("y", "blocks", "x"),
    _multiply_transposed,
    lambda y, blocks, pointers, columns, in_features: (*y.shape[:-1], in_features),
)
_outer_product = _define(
    "block_outer_product({}, SymInt height, SymInt width)",
    ("y", "x", "blocks"),
    _multiply_outer,
    lambda y, x, pointers, columns, *block: (columns.shape[0], *block),
)
