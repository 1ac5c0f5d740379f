"""`diagonaled_mm` and `graph_mm` with autograd, on this project's own kernels."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ._kernels import kernel  # type: ignore[import-not-found]  # The build writes it.


def diagonaled_mm(
    t1: Tensor,
    t2: Tensor,
    w: int,
    d: int | Tensor,
    is_t1_diagonaled: bool = False,
    padding: float = 0,
    autoregressive: bool = False,
) -> Tensor:
    """Return a band of `t1 @ t2.T`, or multiply such a band by `t2`."""
    dilation = torch.as_tensor(d, device=t2.device).long().expand(t2.shape[2])
    pattern = _Pattern("band", w + 1 if autoregressive else 2 * w + 1, (dilation, w))
    return _Product.apply(t1, t2, pattern, is_t1_diagonaled, padding)


def graph_mm(
    t1: Tensor, t2: Tensor, table: Tensor, is_t1_diagonaled: bool = False, padding: float = 0
) -> Tensor:
    """Return the entries of `t1 @ t2.T` that a table lists, or multiply such entries by `t2`."""
    pattern = _Pattern("graph", table.shape[1], (table.to(t2.device).long(),))
    return _Product.apply(t1, t2, pattern, is_t1_diagonaled, padding)


@dataclass(frozen=True)
class _Pattern:
    family: str
    slots: int
    arguments: tuple[Any, ...]

    def product(self, x: Tensor, y: Tensor, weighted: bool, padding: float = 0) -> Tensor:
        if weighted and x.shape[3] != self.slots:
            raise ValueError(f"t1 must have {self.slots} slots, got {x.shape[3]}.")
        out = y.new_empty(y.shape if weighted else (*y.shape[:3], self.slots))
        name = f"{self.family}_{'sums' if weighted else 'scores'}"
        kernel(name)(x, y, *self.arguments, padding, out)
        return out

    def transposed(self, weights: Tensor, y: Tensor) -> Tensor:
        out = y.new_empty(y.shape)
        arguments = self.arguments if self.family == "band" else (_readers(*self.arguments),)
        kernel(f"{self.family}_transposed")(weights, y, *arguments, out)
        return out


def _readers(table: Tensor) -> Tensor:
    """For each row, list the entries of the flattened table that name it, and then -1."""
    entries = ((table >= 0) & (table < len(table))).flatten().nonzero()[:, 0]
    rows, order = table.flatten()[entries].sort(stable=True)
    places = torch.arange(len(rows), device=table.device) - torch.searchsorted(rows, rows)
    readers = table.new_full((len(table), int(places.max()) + 1 if len(rows) else 0), -1)
    readers[rows, places] = entries[order]
    return readers


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, y: Tensor, pattern: _Pattern, weighted: bool, padding: float
    ) -> Tensor:
        ctx.save_for_backward(x, y)
        ctx.pattern, ctx.weighted = pattern, weighted
        return pattern.product(x, y, weighted, padding)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, y = ctx.saved_tensors
        grad_x = ctx.pattern.product(grad, y, not ctx.weighted)
        grad_y = ctx.pattern.transposed(*((x, grad) if ctx.weighted else (grad, x)))
        return grad_x, grad_y, None, None, None
