"""Turns each kind of bias into the one table that kernels read, and its gradient back."""

from collections.abc import Callable
from typing import cast

import torch
from torch import Tensor

from longattn._spec.signatures.attention import BIAS_MARGIN, BY_DISTANCE, BY_KEY, SLOPE
from longattn.ops._backends.interface import Sizes
from longattn.ops._backends.launch import Arguments
from longattn.ops._parcels import parcels
from longattn.ops._strides import unexpanded
from longattn.ops._sums import ordered_sum


class BiasTable:
    """`source` is a tensor bias, a `RelativeBias`'s table or an `Alibi`'s slopes, by `kind`."""

    def __init__(
        self, source: Tensor, kind: int, origin: int, sizes: Sizes, reach: tuple[int, int] | None
    ) -> None:
        """`reach` is the least and the greatest distance from a query to a key that it may see."""
        self._shape, self._dtype, self._sizes = source.shape, source.dtype, sizes
        (*self._leading, self._count), self._used = _four_axes(source, kind).shape, slice(None)
        if kind == BY_DISTANCE and reach is not None:  # The rest of a long table costs nothing.
            first, last = (min(max(origin + x, 0), self._count - 1) for x in reach)
            self._used, origin = slice(first, last + 1), origin - first
        self._source_kind = kind
        if kind == BY_KEY and self._count != sizes[3]:  # It is the same for all keys.
            kind = BY_DISTANCE
        self._kind, self._margin = kind, 0 if kind == BY_KEY else BIAS_MARGIN
        self._origin = origin + self._margin

    def settings(self, source: Tensor, dtype: torch.dtype) -> Arguments:
        """A tensor that is neither float32 nor of the inputs' `dtype` is converted in each pass."""
        table = _four_axes(source.detach().resolve_neg(), self._source_kind)[..., self._used]
        numbers = {"bias_kind": self._kind, "origin": self._origin}
        if self._kind == BY_KEY and table.dtype == dtype != torch.float32:
            blank = table.new_zeros((), dtype=torch.float32).expand(self._sizes)
            return numbers | {"bias": blank, "half_bias": table.expand(self._sizes)}
        distinct = table[unexpanded(table.stride())]
        table = distinct.float().expand(*distinct.shape[:3], table.shape[3])
        if self._margin and table.shape[3] == 1:
            table = table.expand(-1, -1, -1, 1 + 2 * self._margin)
        elif self._margin:
            first, last = (x.expand(-1, -1, -1, self._margin) for x in _ends(table, 1))
            table = torch.cat([first, table, last], 3)
        return numbers | {"bias": table.expand(*self._sizes[:3], -1)}

    def gradient(self, arguments: Arguments, backward: Callable[[Arguments], None]) -> Tensor:
        """Run the launchers' `backward`, and return the gradient of the source."""
        grad = self._summed(arguments, backward)
        if self._margin:
            first, last = (ordered_sum(x, 3) for x in _ends(grad, self._margin))
            inner = grad[..., self._margin : -self._margin]
            inner[..., :1] += first
            inner[..., -1:] += last
            grad = grad.new_zeros((*self._leading, self._count))
            grad[..., self._used] = inner
        return grad.reshape(self._shape).to(self._dtype, copy=grad._base is not None).contiguous()

    def _summed(self, arguments: Arguments, backward: Callable[[Arguments], None]) -> Tensor:
        """Return the table's gradient, summed over the batch items and heads that share it."""
        table, total = arguments["bias"], None
        rows, columns = self._leading[2], table.shape[3]
        shared = [axis for axis in (0, 1) if self._leading[axis] < table.shape[axis]]
        for *place, parcel in parcels(arguments, rows * columns if shared else 0):
            grad = table.new_zeros((*parcel["bias"].shape[:2], rows, columns))
            backward(parcel | {"grad_bias": grad})
            for axis in shared:
                grad, place[axis] = ordered_sum(grad, axis), slice(None)
            if parcel is arguments:
                return grad
            total = table.new_zeros((*self._leading, columns)) if total is None else total
            total[tuple(place)].add_(grad)
            del grad
        return cast(Tensor, total)


def _four_axes(source: Tensor, kind: int) -> Tensor:
    if kind == SLOPE:
        source = source[..., None, None]
    elif kind == BY_DISTANCE:
        source = source[:, None]
    return source[(None,) * (4 - source.dim())]


def _ends(table: Tensor, count: int) -> tuple[Tensor, Tensor]:
    return table[..., :count], table[..., -count:]
