"""One attention call at batch 1, with the last query at the last key."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Problem:
    query: Tensor
    key: Tensor
    value: Tensor
    left: int | None
    right: int | None

    @property
    def sizes(self) -> tuple[int, int, int, int, int]:
        """Heads, key heads, queries, keys, and the head size."""
        (_, heads, queries, size), (_, key_heads, keys, _) = self.query.shape, self.key.shape
        return heads, key_heads, queries, keys, size

    @property
    def decodes(self) -> bool:
        return self.query.shape[2] < self.key.shape[2]

    def mask(self, rows: slice = slice(None), columns: slice = slice(None)) -> Tensor:
        """Return part of the additive float32 mask."""
        *_, queries, keys, _ = self.sizes
        gap = torch.arange(keys)[columns] - torch.arange(keys - queries, keys)[rows, None]
        left, right = (keys if side is None else side for side in (self.left, self.right))
        return torch.zeros(gap.shape).masked_fill_((gap < -left) | (gap > right), -1e30)

    def chunks(self, size: int) -> Iterator[tuple[slice, slice]]:
        """Yield runs of queries, each with the keys that it reaches."""
        keys = self.key.shape[2]
        for first in range(0, keys, size):
            low = 0 if self.left is None else max(first - self.left, 0)
            high = keys if self.right is None else min(first + size + self.right, keys)
            yield slice(first, first + size), slice(low, high)

    def in_float32(self) -> list[Any]:
        """Return query, key and value as arrays, which have no bfloat16."""
        return [x.float().numpy() for x in (self.query, self.key, self.value)]

    def newest(self, dtype: torch.dtype) -> list[Any]:
        """Return the queries with their own keys and values, as (tokens, heads * size) arrays."""
        tensors = (x[0, :, -self.query.shape[2] :] for x in (self.query, self.key, self.value))
        return [x.to(dtype).transpose(0, 1).flatten(1).contiguous().numpy() for x in tensors]

    def heads_first(self, rows: Any) -> Tensor:
        """View such an array as (1, heads, queries, size)."""
        heads, _, queries, _, size = self.sizes
        return torch.from_numpy(rows).view(1, queries, heads, size).transpose(1, 2)
