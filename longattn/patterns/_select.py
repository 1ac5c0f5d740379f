"""Attention to keys or blocks of keys that a model picks."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from longattn import _checks
from longattn._spec.limits import MAX_LENGTH
from longattn.ops._backends.interface import Traversal
from longattn.patterns import _indices, _tables
from longattn.patterns._base import Pattern, checked_state, storable, stored


@storable
class Select(Pattern):
    """Each `block[0]` queries have a row of `index`, whose entry `e` names `block[1]` keys.

    Those are the keys from `e * block[1]` on. Entries outside the keys are empty, their order is
    free, and a repeat counts once.

    Args:
        index: Integers, (rows, n) or (batch or 1, heads, rows, n), on the inputs' device. Heads
            divide the query heads, as key heads do. It is not copied, and nothing waits for it.
        block: The queries to a row, and the keys to an entry.
        causal: Also hide the keys after each query's position.

    >>> Select([[1, -1], [0, 0]], block=(1, 2)).to_dense(2, 4).int().tolist()
    [[0, 0, 1, 1], [1, 1, 0, 0]]
    """

    def __init__(self, index: Tensor, block: Sequence[int] = (1, 1), causal: bool = False) -> None:
        self._index, self._causal = _tables.checked("index", index), _checks.flag("causal", causal)
        if not isinstance(block, Sequence) or len(block) != 2:
            raise TypeError(
                f"block must be a pair, (queries to a row, keys to an entry), got {block!r}."
            )
        rows, columns = (_indices.whole("A block's side", x, 1, None) for x in block)
        self._block = min(rows, MAX_LENGTH), min(columns, MAX_LENGTH)

    @property
    def index(self) -> Tensor:
        """The table."""
        return self._index

    @property
    def block(self) -> tuple[int, int]:
        """The queries to a row, and the keys to an entry."""
        return self._block

    @property
    def causal(self) -> bool:
        """Whether keys after a query's position are hidden."""
        return self._causal

    def to(self, device: torch.device | str | int) -> "Select":
        """Return this pattern with its table on a device."""
        return Select(self._index.to(device), self._block, self._causal)

    def to_dense(self, queries: int, keys: int, *, q_offset: int | None = None) -> Tensor:
        """Return a bool mask on the CPU, with the table's batch and heads if it has them."""
        (rows, columns), index = self._block, self._index.cpu().long()
        _checks.table_rows("Select", index, queries, rows)
        q_offset = _checks.offset(q_offset, queries, keys)
        own, each = (torch.arange(n, device="cpu") for n in (queries, keys))
        limit = -(-keys // columns)
        blocks = index.new_zeros((*index.shape[:-1], limit + 1), dtype=torch.bool)
        blocks.scatter_(-1, index.where((index >= 0) & (index < limit), limit), True)
        mask = blocks[..., own // rows, :][..., each // columns]
        return mask & (each <= own[:, None] + q_offset) if self._causal else mask

    def __repr__(self) -> str:
        table = f"a table of shape {tuple(self._index.shape)}"
        return f"Select({table}, block={self._block}, causal={self._causal})"

    def __getstate__(self) -> dict[str, Any]:
        return stored(index=self._index, block=self._block, causal=self._causal)

    def __setstate__(self, state: dict[str, Any]) -> None:
        Select.__init__(self, *checked_state(self, state, "index", "block", "causal"))

    def _traversal(
        self, heads: int, queries: int, keys: int, q_offset: int, device: torch.device
    ) -> Traversal:
        band, (rows, columns) = (MAX_LENGTH, 0 if self._causal else MAX_LENGTH, (1,)), self._block
        return Traversal(*band, q_offset, rows, None, self._index, None, columns)
