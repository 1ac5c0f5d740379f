"""Attention to a token's neighbours on a grid."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from longattn import _checks
from longattn._spec.limits import MAX_LENGTH
from longattn.ops._backends.interface import Traversal
from longattn.ops._grids import Axis, axes
from longattn.patterns import _indices
from longattn.patterns._base import Pattern, checked_state, storable, stored

_NAMES = "grid", "kernel", "stride", "dilation", "causal"


@storable
class Neighborhood(Pattern):
    """NATTEN's pattern, on a row-major grid of 1 to 3 axes. A key must pass on every axis.

    Each argument after `grid` is one value, or one per axis.

    Args:
        grid: The length of each axis. There are as many queries and keys as their product.
        kernel: How many keys a query sees along an axis, with itself in the middle. An even kernel
            has one more before than after. At an edge, the window shifts to stay whole.
        stride: So many queries in a row share one window.
        dilation: The step between those keys, and between those queries.
        causal: The window ends at the query, and is cut short at the start.

    >>> Neighborhood(4, 3).to_dense(4, 4).int().tolist()
    [[1, 1, 1, 0], [1, 1, 1, 0], [0, 1, 1, 1], [0, 1, 1, 1]]
    """

    def __init__(
        self,
        grid: int | Sequence[int],
        kernel: int | Sequence[int],
        stride: int | Sequence[int] = 1,
        dilation: int | Sequence[int] = 1,
        causal: bool | Sequence[bool] = False,
    ) -> None:
        count = len(grid) if isinstance(grid, Sequence) else 1
        if not 1 <= count <= 3:
            raise ValueError(f"grid must have 1 to 3 axes, got {grid}. Put others in the batch.")
        given = grid, kernel, stride, dilation, causal
        self._fields = tuple(_per_axis(*pair, count) for pair in zip(_NAMES, given, strict=True))
        for number, (length, width, step, gap, _) in enumerate(zip(*self._fields, strict=True)):
            if step > width or width * gap > length:
                raise ValueError(
                    "A Neighborhood needs stride <= kernel and kernel * dilation <= length on each "
                    f"axis, got kernel {width}, stride {step} and dilation {gap} on axis {number}, "
                    f"of length {length}. Lower one of them."
                )
        if math.prod(self._fields[0]) > MAX_LENGTH:
            raise ValueError(f"A grid has {MAX_LENGTH} tokens at most, got {self._fields[0]}.")
        self._numbers = tuple(int(x) for axis in zip(*self._fields, strict=True) for x in axis)

    @property
    def grid(self) -> tuple[int, ...]:
        """The length of each axis."""
        return self._fields[0]

    def to_dense(self, queries: int, keys: int, *, q_offset: int | None = None) -> Tensor:
        """Return a (queries, keys) bool mask on the CPU, in which True is visible."""
        if queries != keys or keys != math.prod(self.grid):
            raise ValueError(
                f"A grid of {self.grid} has {math.prod(self.grid)} queries and keys, got {queries} "
                f"and {keys}."
            )
        mask = torch.ones(1, 1, dtype=torch.bool, device="cpu")
        for axis in axes(self._numbers):
            mask = torch.kron(mask, _dense(axis))
        return mask

    def __repr__(self) -> str:
        pairs = zip(_NAMES, self._fields, strict=True)
        return f"Neighborhood({', '.join(f'{name}={value}' for name, value in pairs)})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Neighborhood) and self._numbers == other._numbers

    def __hash__(self) -> int:
        return hash(self._numbers)

    def __getstate__(self) -> dict[str, Any]:
        return stored(**dict(zip(_NAMES, self._fields, strict=True)))

    def __setstate__(self, state: dict[str, Any]) -> None:
        Neighborhood.__init__(self, *checked_state(self, state, *_NAMES))

    def _traversal(
        self, heads: int, queries: int, keys: int, q_offset: int, device: torch.device
    ) -> Traversal:
        return Traversal(MAX_LENGTH, MAX_LENGTH, (1,), q_offset, grid=self._numbers)


def _per_axis(name: str, value: Any, count: int) -> tuple[Any, ...]:
    each = tuple(value) if isinstance(value, Sequence) else (value,) * count
    if len(each) != count:
        raise ValueError(f"{name} must be one value or one per axis, {count}, got {value!r}.")
    if name == "causal":
        return tuple(_checks.flag(name, x) for x in each)
    return tuple(_indices.whole(name, x, 1, None) for x in each)


def _dense(axis: Axis) -> Tensor:
    (low, high), each = (x[:, None] for x in axis.reach()), torch.arange(axis.length, device="cpu")
    return (low <= each) & (each <= high) & ((each - low) % axis.dilation == 0)
