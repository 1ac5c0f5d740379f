"""Attention over sequences that lie end to end, each aligned to its own last key."""

from typing import Any

import torch
from torch import Tensor

from longattn import _checks
from longattn.compat.flash_attn import _arguments
from longattn.compat.flash_attn._arguments import is_read_in_place, layout, per_sequence, require
from longattn.compat.flash_attn._pages import Pages
from longattn.compat.flash_attn._scoring import Results, Scoring, Sight

_FEW_QUERIES = 16  # In a sequence. A tile of several such would visit the keys of them all.


class Sequences:
    """The checked bounds of each sequence. Queries outside all of them see nothing.

    `used`, if any, replaces the keys' lengths. With a `table`, keys and values are pages.
    """

    def __init__(
        self,
        inputs: tuple[Tensor, Tensor, Tensor],
        cu_seqlens_q: Any,
        cu_seqlens_k: Any,
        used: Tensor | None = None,
        table: Tensor | None = None,
    ) -> None:
        q, k, v = self._inputs = inputs
        layout(_arguments.PACKED, q=q)
        layout(_arguments.PACKED if table is None else _arguments.PAGED, k=k, v=v)
        _arguments.together(q, k, v)
        layout(("batch + 1",), cu_seqlens_q=cu_seqlens_q)
        self._batch = batch = max(cu_seqlens_q.shape[0] - 1, 0)
        self._queries = _bounds("cu_seqlens_q", cu_seqlens_q, q, batch, q.shape[0])
        self._pages = None if table is None else Pages(k, v, "block_table", table, batch)
        first = torch.zeros_like(self._queries[1:])
        if not self._pages or used is None:
            total = torch.iinfo(torch.int64).max if self._pages else k.shape[0]
            bounds = _bounds("cu_seqlens_k", cu_seqlens_k, q, batch, total)
            first, lengths = first if self._pages else bounds[:-1], bounds.diff()
        if used is not None:
            lengths = per_sequence("seqused_k", used, q, batch)
        if self._pages or used is not None:
            room = self._pages.capacity if self._pages else k.shape[0] - first
            rule = "The keys of a sequence must fit the cache or its pages"
            require((lengths >= 0) & (lengths <= room), rule, lengths)
        self._first, self._end, self._has_gaps = first, first + lengths, used is not None

    def sight(self, scoring: Scoring) -> Sight:
        """Return what the queries see, as one batch item."""
        own, following = self._following()
        first, end = (torch.nn.functional.pad(x, (1, 1)) for x in (self._first, self._end))
        last = self._queries[following.clamp(max=self._batch)]
        first, end = first[following], end[following]
        return scoring.sight((own + end - last)[None], first[None], end[None])

    def attend(self, scoring: Scoring, max_seqlen_q: Any, max_seqlen_k: Any) -> Results:
        """Return (total, heads, size) and (heads, total)."""
        q, k, v = self._inputs
        scoring.check_slopes(q, self._batch)
        if not (self._batch and q.shape[0] and k.shape[0]):
            k, v, scoring = (
                k.flatten(0, -3)[:0],
                v.flatten(0, -3)[:0],
                scoring._replace(slopes=None),
            )
            out, lse = scoring.attend(q[None], k[None], v[None])
        elif self._needs_batch(scoring, max_seqlen_q):
            return self._padded(scoring, max_seqlen_q, max_seqlen_k)
        else:
            out, lse = scoring.attend(q[None], k[None], v[None], self.sight(scoring))
        return out.squeeze(0), lse.squeeze(0)

    def _needs_batch(self, scoring: Scoring, max_seqlen_q: Any) -> bool:
        """A gap between sequences may hold NaN, so no tile may span one."""
        if self._pages or self._has_gaps:
            return True
        if scoring.slopes is not None and scoring.slopes.dim() == 2:
            return True
        q, k, _ = self._inputs
        few = type(max_seqlen_q) is int and max_seqlen_q <= _FEW_QUERIES
        return few and k.shape[0] > q.shape[0] and self._shares_keys(scoring)

    def _shares_keys(self, scoring: Scoring) -> bool:
        """Say whether batch items can read one tensor. Each would get a whole gradient of it."""
        _, k, v = self._inputs
        learns = torch.is_grad_enabled() and any(
            x is not None and x.requires_grad for x in (*self._inputs, scoring.slopes)
        )
        copied = torch._C._is_any_autocast_enabled() or not all(map(is_read_in_place, (k, v)))
        return not (learns or scoring.dropout_p or copied)

    def _following(self) -> tuple[Tensor, Tensor]:
        """Return each query's index, and that of the bound after it."""
        own = torch.arange(self._inputs[0].shape[0], device=self._queries.device)
        return own, torch.searchsorted(self._queries, own, right=True)

    def _padded(self, scoring: Scoring, max_seqlen_q: Any, max_seqlen_k: Any) -> Results:
        """Make a batch item of each sequence."""
        (q, k, v), counts, lengths = self._inputs, self._queries.diff(), self._end - self._first
        queries = min(_longest("max_seqlen_q", max_seqlen_q, counts), q.shape[0])
        rows, ends = torch.arange(queries, device=q.device), lengths[:, None]
        position, visible = rows + ends - counts[:, None], ends * (rows < counts[:, None])
        sight = scoring.sight(position, torch.zeros_like(ends), visible)
        q = _rows(q, self._queries[:-1], counts, queries)
        if self._pages:
            self._pages.check(sight.start[:, 0], sight.stop.amax(1))
            with torch.no_grad(), _arguments.without_autocast(q):
                keys = _longest("max_seqlen_k", max_seqlen_k, lengths)
                out, lse = self._pages.attend(q, sight, scoring, keys)
        elif self._shares_keys(scoring):
            k, v = (x.expand(self._batch, -1, -1, -1) for x in (k, v))
            out, lse = scoring.attend(q, k, v, sight.moved(self._first[:, None]))
        else:
            keys = _longest("max_seqlen_k", max_seqlen_k, lengths)
            k, v = (_rows(x, self._first, lengths, min(keys, x.shape[0])) for x in (k, v))
            out, lse = scoring.attend(q, k, v, sight)
        own, following = self._following()
        sequence = (following - 1).clamp(0, self._batch - 1)
        outside, row = (
            sequence != following - 1,
            (own - self._queries[sequence]).clamp(0, queries - 1),
        )
        out = out[sequence, row].masked_fill(outside[:, None, None], 0)
        return out, lse[sequence, :, row].T.masked_fill(outside, -torch.inf).contiguous()


def _bounds(name: str, bounds: Any, q: Tensor, batch: int, total: int) -> Tensor:
    _checks.ids(name, bounds, q, "(batch + 1,)", (batch + 1,))
    bounds = bounds.long().contiguous()
    ascend = bounds >= torch.nn.functional.pad(bounds[:-1], (1, 0))
    require(ascend & (bounds <= total), f"{name} must ascend from 0 to the tokens' count", bounds)
    return bounds


def _longest(name: str, value: Any, lengths: Tensor) -> int:
    value = _checks.integer(name, value)
    require(lengths <= value, f"No sequence may be longer than {name}", lengths)
    return max(value, 1)


def _rows(tokens: Tensor, first: Tensor, counts: Tensor, length: int) -> Tensor:
    """Return each sequence's tokens, and after them copies of its last."""
    own = torch.arange(length, device=tokens.device).minimum(counts[:, None] - 1)
    return tokens[(first[:, None] + own).clamp(0, tokens.shape[0] - 1)]
