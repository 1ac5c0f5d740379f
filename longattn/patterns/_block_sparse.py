"""Attention between chosen blocks of queries and keys."""

import math
import random
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from longattn import _checks
from longattn._spec.limits import MAX_LENGTH
from longattn.ops._backends.interface import Traversal
from longattn.ops._tracing import frozen
from longattn.patterns import _adjacency, _entries, _indices
from longattn.patterns._base import storable
from longattn.patterns._indexed import IndexedPattern


@storable
class BlockSparse(IndexedPattern):
    """Query `i` sees key `j` if `layout[i // block_size, j // block_size]` is set.

    Args:
        layout: A bool or 0/1 mask, (q_blocks, k_blocks) or (heads, q_blocks, k_blocks). It may be
            a sparse tensor. It is copied.
        block_size: Tokens per block, from 1 up. The last block of either axis may be shorter.
        causal: Also hide the keys after position `i + q_offset`.

    >>> BlockSparse([[1, 0], [1, 1]], 2, causal=True).to_dense(3, 3).int().tolist()
    [[1, 0, 0], [1, 1, 0], [1, 1, 1]]
    """

    def __init__(self, layout: Any, block_size: int, *, causal: bool = False) -> None:
        layout = _indices.as_tensor("layout", layout)
        if layout.dim() not in (2, 3):
            raise ValueError(
                "layout must have shape (q_blocks, k_blocks) or (heads, q_blocks, k_blocks), got "
                f"{tuple(layout.shape)}. One layout serves every batch item."
            )
        shape = _checked_shape(layout.shape)
        at = _indices.visible("layout", layout)
        rows = at[0] * shape[1] + at[1] if len(shape) == 3 else at[0]
        self._build(rows, at[-1], shape, block_size, causal)

    @classmethod
    def bigbird(
        cls,
        length: int,
        block_size: int = 64,
        *,
        window_blocks: int = 3,
        global_blocks: int = 1,
        random_blocks: int = 3,
        heads: int | None = None,
        causal: bool = False,
        seed: int = 0,
    ) -> "BlockSparse":
        """Make BigBird's layout for `length` queries and keys.

        Args:
            window_blocks: An odd number of blocks, centred on the query's own.
            global_blocks: This many blocks at each end see, and are seen by, every block.
            random_blocks: How many more blocks each other row sees, as far as any are left.
            heads: Draw the random blocks anew for each of this many heads.
            causal: Hide later keys. Only the first blocks are then global, and random blocks are
                drawn from earlier ones.
            seed: The same seed gives the same layout everywhere. No global generator is used.
        """
        block_size = _indices.whole("block_size", block_size, least=1)
        blocks = -(-_indices.whole("length", length) // block_size)
        window_blocks = _indices.whole("window_blocks", window_blocks, least=1)
        if window_blocks % 2 == 0:
            raise ValueError(
                f"window_blocks must be odd, got {window_blocks}. It counts the query's own block "
                "and as many on each side."
            )
        ends = min(_indices.whole("global_blocks", global_blocks), blocks)
        draws = _indices.whole("random_blocks", random_blocks)
        layers = 1 if heads is None else _indices.whole("heads", heads, least=1)
        generator = random.Random(_indices.whole("seed", seed))
        settings = blocks, window_blocks // 2, ends, draws, causal
        _entries.check(layers * _bigbird_entries(*settings))
        rows = [
            _bigbird_row(row, *settings, generator) for _ in range(layers) for row in range(blocks)
        ]
        counts = torch.tensor([len(row) for row in rows], dtype=torch.int64, device="cpu")
        columns = torch.tensor([c for row in rows for c in row], dtype=torch.int64, device="cpu")
        shape = (blocks, blocks) if heads is None else (layers, blocks, blocks)
        return cls.__new__(cls)._build(
            torch.repeat_interleave(counts), columns, shape, block_size, causal
        )

    @property
    def block_size(self) -> int:
        """Tokens per block."""
        return self._block_size

    @property
    def causal(self) -> bool:
        """Whether later keys are hidden."""
        return self._causal

    @property
    def layout(self) -> Tensor:
        """A new bool tensor on the CPU, (q_blocks, k_blocks) or (heads, q_blocks, k_blocks)."""
        layout = torch.zeros(self._shape, dtype=torch.bool, device="cpu")
        layout.flatten(end_dim=-2)[self._pairs()] = True
        return layout

    def to_dense(self, queries: int, keys: int, *, q_offset: int | None = None) -> Tensor:
        """Return a bool mask on the CPU, (queries, keys) or (heads, queries, keys)."""
        queries, keys = _indices.whole("queries", queries), _indices.whole("keys", keys)
        self._check_fits(queries, keys)
        q_offset = _checks.offset(q_offset, queries, keys)
        rows, columns = torch.arange(queries, device="cpu"), torch.arange(keys, device="cpu")
        mask = self.layout[..., rows // self._block_size, :][..., columns // self._block_size]
        if self._causal:
            mask &= columns <= rows[:, None] + q_offset
        return mask

    def __repr__(self) -> str:
        return (
            f"BlockSparse(shape={self._shape}, blocks={len(self._index.indices)}, "
            f"block_size={self._block_size}, causal={self._causal})"
        )

    def _traversal(
        self, heads: int, queries: int, keys: int, q_offset: int, device: torch.device
    ) -> Traversal:
        self._check_fits(queries, keys)
        if self._layers != 1 and self._layers != frozen(heads, "the number of heads"):
            raise ValueError(
                f"A layout must have one head or one per query head, {heads}, got {self._layers}. "
                "Build it for this many heads."
            )
        right = 0 if self._causal else MAX_LENGTH
        index = self._index_on(device)
        return Traversal(MAX_LENGTH, right, (1,), q_offset, self._block_size, index)

    def _check_fits(self, queries: int, keys: int) -> None:
        size = self._block_size
        q_blocks = frozen((queries + size - 1) // size, "the number of query blocks")
        k_blocks = frozen((keys + size - 1) // size, "the number of key blocks")
        if q_blocks != self._shape[-2] or k_blocks != self._shape[-1]:
            raise ValueError(
                f"{queries} queries and {keys} keys in blocks of {size} need a layout of "
                f"{q_blocks} x {k_blocks}, got {self._shape[-2]} x {self._shape[-1]}. "
                "Build one for this length."
            )

    def _build(
        self, rows: Tensor, columns: Tensor, shape: tuple[int, ...], block_size: int, causal: bool
    ) -> "BlockSparse":
        self._block_size = _indices.whole("block_size", block_size, least=1)
        self._layers = _indices.whole("The layout's heads", shape[0], 1) if len(shape) == 3 else 1
        self._shape, self._causal = shape, _checks.flag("causal", causal)
        self._set_index(rows, columns, shape[-2], shape[-1], self._layers)
        return self

    def _settings(self) -> dict[str, Any]:
        return {"shape": self._shape, "block_size": self._block_size, "causal": self._causal}

    def _restore(self, state: dict[str, Any]) -> None:
        shape = tuple(state["shape"])
        if len(shape) not in (2, 3):
            raise ValueError(f"A stored layout has 2 or 3 axes, got {shape}. Build it again.")
        shape = _checked_shape(shape)
        pointers, columns = _indices.compressed_rows(state["pointers"], state["indices"], shape[-1])
        if len(pointers) != torch.Size(shape[:-1]).numel() + 1:
            raise ValueError(
                f"A stored layout of shape {shape} needs one pointer per row and one more, got "
                f"{len(pointers)}. Build it again."
            )
        rows = _adjacency.expand(pointers)
        self._build(rows, columns, shape, state["block_size"], state["causal"])


def _checked_shape(sizes: Sequence[int]) -> tuple[int, ...]:
    """Return a layout's shape, if the index can hold a pointer for each row and each column."""
    shape = tuple(_indices.whole("Each size of the layout", size) for size in sizes)
    _entries.check(math.prod(shape[:-2]) * max(shape[-2:]))
    return shape


def _bigbird_entries(blocks: int, reach: int, ends: int, draws: int, causal: bool) -> int:
    """Count what `_bigbird_row` lists for all rows of one head, without listing it."""
    if causal:
        inner = blocks - ends
        return ends * (ends + 1) // 2 + inner * ends + _entries.ramp(inner, 1, reach + 1 + draws)
    inner = max(blocks - 2 * ends, 0)
    return blocks**2 - inner**2 + _entries.band(inner, reach, draws)


def _bigbird_row(
    row: int, blocks: int, reach: int, ends: int, draws: int, causal: bool, generator: random.Random
) -> list[int]:
    """Return the key blocks of one query block, at a cost that does not grow with `blocks`."""
    end = row + 1 if causal else blocks
    inner_end = end if causal else blocks - ends
    if not ends <= row < inner_end:
        return list(range(end))
    window = range(max(row - reach, ends), min(row + reach + 1, inner_end))
    free = inner_end - ends - len(window)
    drawn: set[int] = set()
    # Floyd's sampling. Of `random`'s methods, only `random()` keeps its sequence across versions.
    for top in range(max(free - draws, 0), free):
        pick = int(generator.random() * (top + 1))
        drawn.add(top if pick in drawn else pick)
    others = (ends + pick + (len(window) if ends + pick >= window.start else 0) for pick in drawn)
    return [*range(ends), *window, *others, *range(inner_end, end)]
