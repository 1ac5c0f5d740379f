"""Attention to a token's neighbours."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from longattn import _checks
from longattn._spec.limits import MAX_LENGTH
from longattn.ops._backends.interface import Traversal
from longattn.ops._tracing import frozen
from longattn.patterns import _indices
from longattn.patterns._base import Pattern, checked_state, storable, stored


@storable
class Window(Pattern):
    """The query at position `i` sees the keys at `i + s * dilation`, for `-left <= s <= right`.

    Args:
        left: How many steps back a query sees. None is unbounded.
        right: How many steps ahead. 0 is causal, and None is unbounded.
        dilation: The size of a step: one integer, or one per query head.

    >>> Window(1, 0).to_dense(3, 3).int().tolist()
    [[1, 0, 0], [1, 1, 0], [0, 1, 1]]
    """

    _plans: dict[Any, Any] = {}  # noqa: RUF012

    def __init__(
        self, left: int | None, right: int | None, dilation: int | Sequence[int] | Tensor = 1
    ) -> None:
        self._left, self._right = _side("left", left), _side("right", right)
        self._dilation = _dilation(dilation)
        each = self._dilation if isinstance(self._dilation, tuple) else (self._dilation,)
        # No two positions are MAX_LENGTH apart, so larger numbers change nothing.
        self._steps = tuple(min(step, MAX_LENGTH) for step in each)
        self._before = MAX_LENGTH if self._left is None else min(self._left, MAX_LENGTH)
        self._after = MAX_LENGTH if self._right is None else min(self._right, MAX_LENGTH)
        self._band: tuple[int, int, tuple[int, ...]] = self._before, self._after, self._steps

    @property
    def left(self) -> int | None:
        """How many steps back a query sees."""
        return self._left

    @property
    def right(self) -> int | None:
        """How many steps ahead a query sees."""
        return self._right

    @property
    def dilation(self) -> int | tuple[int, ...]:
        """The size of a step, for all heads or for each."""
        return self._dilation

    def to_dense(self, queries: int, keys: int, *, q_offset: int | None = None) -> Tensor:
        """Return a bool mask on the CPU, in which True is visible.

        Its shape is (queries, keys), or (heads, queries, keys) with a dilation per head.
        """
        queries, keys = _indices.whole("queries", queries), _indices.whole("keys", keys)
        q_offset = _checks.offset(q_offset, queries, keys)
        positions = torch.arange(queries, device="cpu")[:, None] + q_offset
        gap = torch.arange(keys, device="cpu") - positions
        masks = [
            (gap % step == 0) & (gap >= -self._before * step) & (gap <= self._after * step)
            for step in self._steps
        ]
        return torch.stack(masks) if isinstance(self._dilation, tuple) else masks[0]

    def __repr__(self) -> str:
        dilation = "" if self._dilation == 1 else f", dilation={self._dilation}"
        return f"Window({self._left}, {self._right}{dilation})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Window) and self.__getstate__() == other.__getstate__()

    def __hash__(self) -> int:
        return hash((self._left, self._right, self._dilation))

    def __getstate__(self) -> dict[str, Any]:
        return stored(left=self._left, right=self._right, dilation=self._dilation)

    def __setstate__(self, state: dict[str, Any]) -> None:
        Window.__init__(self, *checked_state(self, state, "left", "right", "dilation"))

    def _traversal(
        self, heads: int, queries: int, keys: int, q_offset: int, device: torch.device
    ) -> Traversal:
        if len(self._steps) != 1 and len(self._steps) != frozen(heads, "the number of heads"):
            raise ValueError(
                f"dilation must be one integer or one per query head, {heads}, got "
                f"{len(self._steps)}. Build the Window for this many heads."
            )
        return Traversal(*self._band, q_offset)


def _integer(name: str, value: Any) -> int:
    number = _checks.integer(name, value)
    frozen(value, f"the window's {name}")
    return number


def _side(name: str, value: Any) -> int | None:
    if value is None:
        return None
    value = _integer(name, value)
    if value < 0:
        raise ValueError(f"{name} must not be negative, got {value}. Use None for no bound.")
    return value


def _dilation(value: Any) -> int | tuple[int, ...]:
    if isinstance(value, Tensor) and torch.jit.is_tracing():  # `tolist` would go unrecorded.
        value = value.unbind() if value.dim() else value
    elif not isinstance(value, int) and hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Sequence) and not isinstance(value, str):
        if not value:
            raise ValueError("dilation must have an entry per head, got none. Use 1 for no gaps.")
        return tuple(_step(f"dilation[{head}]", step) for head, step in enumerate(value))
    return _step("dilation", value)


def _step(name: str, value: Any) -> int:
    value = _integer(name, value)
    if value < 1:
        raise ValueError(f"{name} must be at least 1, got {value}. Use 1 for no gaps.")
    return value
