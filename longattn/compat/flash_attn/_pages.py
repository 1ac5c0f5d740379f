"""A cache whose sequences lie in pages. A row that `cache_batch_idx` names is one long page."""

import math
from typing import Any

import torch
from torch import Tensor

from longattn import _checks
from longattn._spec.limits import MAX_LENGTH
from longattn.compat.flash_attn._arguments import (
    is_read_in_place,
    is_readable,
    is_traced,
    layout,
    require,
)
from longattn.compat.flash_attn._scoring import Results, Scoring, Sight


class Pages:
    """Token `t` of sequence `b` is `keys[table[b, t // size], t % size]`."""

    def __init__(self, keys: Tensor, values: Tensor, name: str, table: Any, batch: int) -> None:
        layout(("batch", "pages_per_sequence"), **{name: table})
        _checks.ids(name, table, keys, "(batch, pages_per_sequence)", (batch, table.shape[1]))
        self._keys, self._values, self._name, self._table = keys, values, name, table.long()
        self._size = max(keys.shape[1], 1)
        self.capacity = table.shape[1] * keys.shape[1]

    def check(self, first: Tensor, end: Tensor) -> None:
        """Check the pages of each sequence's tokens from `first` to `end`. Others may be any."""
        table, count = self._table, self._keys.shape[0]
        begins = torch.arange(table.shape[1], device=table.device) * self._size
        spare = (begins + self._size).minimum(end[:, None]) <= begins.maximum(first[:, None])
        rule = f"{self._name} must name entries of the cache's first axis"
        require(spare | ((table >= 0) & (table < count)), rule, table)

    def places(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Return the cache's index of (batch, n) tokens. It is in bounds whatever they are."""
        tokens = tokens.clamp(0, self.capacity - 1)
        pages = self._table.gather(1, tokens // self._size)
        return pages.clamp(0, self._keys.shape[0] - 1), tokens % self._size

    def attend(self, q: Tensor, sight: Sight, scoring: Scoring, longest: int) -> Results:
        """`longest` bounds the keys of a sequence."""
        batch, queries, heads, _ = q.shape
        if not (q.numel() and self.capacity and self._keys.shape[0]):
            k, v = (x.new_empty((batch, 0, *x.shape[2:])) for x in (self._keys, self._values))
            return scoring.attend(q, k, v)
        first, end = sight.start[:, :1], sight.stop.amax(1, keepdim=True)
        if is_readable(end):
            longest = int((end - first).max())
        longest = max(min(longest, self.capacity, scoring.left + queries), 1)
        count = min((longest + 2 * self._size - 2) // self._size, self._table.shape[1])
        # Copy the queries for each page, or the keys in sight: whichever is less work.
        few = count == 1 or 2 * queries * heads <= self._size * self._keys.shape[2]
        if few and (pitch := self._pitch()):
            return self._page_by_page(q, sight, scoring, count, pitch)
        places = self.places(first + torch.arange(longest, device=q.device))
        return scoring.attend(q, self._keys[places], self._values[places], sight.moved(-first))

    def _pitch(self) -> int:
        """Return the rows from page to page, or 0 if the pool is no single axis of rows."""
        strides = [x.stride()[:2] for x in (self._keys, self._values)]
        pitch = strides[0][0] // max(strides[0][1], 1)
        if is_traced():  # A graph may lay the pool out anew, so it must not depend on strides.
            pitch = self._size
        regular = all(page == pitch * row for page, row in strides)
        regular = regular and all(map(is_read_in_place, (self._keys, self._values)))
        return pitch if regular and pitch * self._keys.shape[0] + self._size <= MAX_LENGTH else 0

    def _page_by_page(
        self, q: Tensor, sight: Sight, scoring: Scoring, count: int, pitch: int
    ) -> Results:
        """Make a batch item of each of `count` pages of a sequence. Nothing of them is copied."""
        batch, size = q.shape[0], self._size
        begins = (sight.start[:, :1] // size + torch.arange(count, device=q.device)) * size
        pages, begins = self.places(begins)[0].view(-1, 1), begins[:, :, None]
        position, start, stop = ((x[:, None] - begins).flatten(0, 1) for x in sight)
        sight = Sight(position, start.clamp(min=0), stop.clamp(max=size)).moved(pages * pitch)
        if scoring.slopes is not None and scoring.slopes.dim() == 2:
            scoring = scoring._replace(slopes=_repeated(scoring.slopes, count))
        pools = (_as_rows(x, pitch) for x in (self._keys, self._values))
        keys, values = (x.expand(batch * count, -1, -1, -1) for x in pools)
        out, lse = scoring.attend(_repeated(q, count), keys, values, sight)
        if count == 1:
            return out, lse
        out, lse = out.unflatten(0, (batch, count)), lse.unflatten(0, (batch, count))
        weights = lse.softmax(1).masked_fill(lse == -math.inf, 0).transpose(2, 3)
        return (out * weights[..., None]).sum(1).to(out.dtype).contiguous(), lse.logsumexp(1)


def _as_rows(pool: Tensor, pitch: int) -> Tensor:
    """View pages as (rows, heads, size). Rows between two pages belong to others, and go unseen."""
    if pitch == pool.shape[1]:
        return pool.flatten(0, 1)
    rows = (pool.shape[0] - 1) * pitch + pool.shape[1]
    return pool.as_strided((rows, *pool.shape[2:]), pool.stride()[1:])


def _repeated(tensor: Tensor, count: int) -> Tensor:
    return tensor[:, None].expand(-1, count, *tensor.shape[1:]).flatten(0, 1)
