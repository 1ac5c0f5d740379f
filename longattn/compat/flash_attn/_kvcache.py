"""`flash_attn_with_kvcache`: turns new tokens, appends them to a cache, and attends to it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from longattn import _checks
from longattn._spec.limits import MAX_LENGTH
from longattn.compat.flash_attn import _arguments
from longattn.compat.flash_attn._arguments import layout, per_sequence, require
from longattn.compat.flash_attn._pages import Pages
from longattn.compat.flash_attn._scoring import Results, Scoring, upstream_lse

_ROOM = "cache_seqlens must be at least 0, and leave room in the cache for the new keys"
_TURNS = "rotary_cos and rotary_sin must have a row for each new position from cache_seqlens on"


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Write any `k` and `v` to the caches in place, and attend to them. It has no gradient.

    Args:
        q: (batch, queries, heads, size).
        k_cache: (rows, capacity, key_heads, size), or with `block_table`, (pages, page_size,
            key_heads, size). `v_cache` is alike.
        k: (batch, new, key_heads, size), written from `cache_seqlens` on. `v` is alike.
        rotary_cos: (positions, pairs), as is `rotary_sin`. New key `t` turns at `cache_seqlens +
            t`. So does query `t` if causal or windowed, and otherwise at `cache_seqlens`.
        cache_seqlens: Where each sequence ends: a number, or (batch,). By default, all is in use.
        cache_batch_idx: (batch,), each sequence's row of the cache.
        cache_leftpad: (batch,), where each sequence starts.
        block_table: (batch, pages_per_sequence), each sequence's pages.
        rotary_interleaved: A pair is two neighbours, and not one element of each half.
        num_splits: Has no effect.
        return_softmax_lse: Also return the log-sum-exp, (batch, heads, queries).

    The other options are those of `flash_attn_func`.
    """
    layout(_arguments.BATCHED, q=q, k_cache=k_cache, v_cache=v_cache)
    scoring = Scoring.of(0.0, softmax_scale, causal, window_size, softcap, alibi_slopes)
    scoring.check_slopes(q, q.shape[0])
    with torch.no_grad(), _arguments.without_autocast(q):
        _arguments.together(q, k_cache, v_cache)
        _check_new(q, k_cache, v_cache, k, v, cache_seqlens)
        if k is not None and v is not None:
            scoring.check_attend(q, k, v)  # A call that is refused must leave the cache as it was.
        rotary = None
        if rotary_cos is not None or rotary_sin is not None:
            in_order = min(scoring.left, scoring.right) < MAX_LENGTH
            rotary = _Rotary.of(rotary_cos, rotary_sin, rotary_interleaved, in_order, q, k)
        step = _Step(q, k_cache, v_cache, k, v, rotary, scoring)
        tables = cache_batch_idx, cache_leftpad, block_table
        if isinstance(cache_seqlens, Tensor) or any(x is not None for x in tables):
            out, lse = step.ragged(cache_seqlens, *tables)
        else:
            out, lse = step.level(cache_seqlens)
    return (out, upstream_lse(lse)) if return_softmax_lse else out


def _check_new(q: Tensor, k_cache: Tensor, v_cache: Tensor, k: Any, v: Any, lengths: Any) -> None:
    if k is None and v is None:
        return
    if k is None or v is None or lengths is None:
        raise ValueError("To append to the cache, pass all of k, v and cache_seqlens.")
    layout(_arguments.BATCHED, k=k, v=v)
    for name, new, cache in ("k", k, k_cache), ("v", v, v_cache):
        shape = q.shape[0], k.shape[1], *cache.shape[2:]
        _checks.companion(name, new, cache, "(batch, new, key_heads, size)", shape)
        if new.dtype != cache.dtype:
            raise TypeError(
                f"{name} must have the cache's dtype, {cache.dtype}, got {new.dtype}. Use .to()."
            )


class _Rotary(NamedTuple):
    cos: Tensor
    sin: Tensor
    interleaved: bool
    in_order: bool  # Whether queries have successive positions, and not all the first one.

    @classmethod
    def of(cls, cos: Any, sin: Any, interleaved: bool, in_order: bool, q: Tensor, k: Any) -> Any:
        if cos is None or sin is None or k is None:
            raise ValueError(
                "To turn queries and new keys, pass all of rotary_cos, rotary_sin, k and v."
            )
        layout(("positions", "pairs"), rotary_cos=cos)
        shape = cos.shape[0], min(cos.shape[1], q.shape[3] // 2)
        for name, table in ("rotary_cos", cos), ("rotary_sin", sin):
            _checks.companion(name, table, q, "(positions, at most size / 2)", shape)
        return cls(cos, sin, interleaved, in_order)

    def apply(self, q: Tensor, k: Tensor, first: int | Tensor) -> tuple[Tensor, Tensor]:
        """Turn both from the `first` position on: a number, or (batch, 1)."""
        queries, keys = q.shape[1] if self.in_order else 1, k.shape[1]
        count = max(queries, keys)
        if isinstance(first, Tensor):
            require(first[:, 0] + count <= self.cos.shape[0], _TURNS, first[:, 0])
        elif first + count > self.cos.shape[0]:
            raise ValueError(f"{_TURNS}, {first + count} in all, got {self.cos.shape[0]}.")
        rows = first + torch.arange(count, device=q.device)[None]
        cos, sin = (table[rows][:, :, None].float() for table in (self.cos, self.sin))
        q = self._turned(q, cos[:, :queries], sin[:, :queries])
        return q, self._turned(k, cos[:, :keys], sin[:, :keys])

    def _turned(self, tensor: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        pairs = cos.shape[3]
        shape, axis = ((pairs, 2), 4) if self.interleaved else ((2, pairs), 3)
        x, y = tensor[..., : 2 * pairs].unflatten(3, shape).unbind(axis)
        turned = torch.stack([x * cos - y * sin, x * sin + y * cos], axis).flatten(3)
        return torch.cat([turned.to(tensor.dtype), tensor[..., 2 * pairs :]], 3)


class _Step(NamedTuple):
    q: Tensor
    k_cache: Tensor
    v_cache: Tensor
    k: Any  # None if nothing is new, as is `v`.
    v: Any
    rotary: _Rotary | None
    scoring: Scoring

    def level(self, length: Any) -> Results:
        """All sequences have one length, which the host knows."""
        keys, values = self._first_rows()
        length = keys.shape[1] if length is None else _checks.integer("cache_seqlens", length)
        end = length + self._new()
        if length < 0 or end > keys.shape[1]:
            raise ValueError(f"{_ROOM}, got {length} and {self._new()} for {keys.shape[1]}.")
        q, k = self.rotary.apply(self.q, self.k, length) if self.rotary else (self.q, self.k)
        if k is not None:
            keys[:, length:end], values[:, length:end] = k, self.v
        return self.scoring.attend(q, keys[:, :end], values[:, :end])

    def ragged(self, lengths: Any, rows: Any, leftpad: Any, table: Any) -> Results:
        q, k, (batch, queries) = self.q, self.k, self.q.shape[:2]
        pages = self._pages(rows, table)
        capacity = pages.capacity if pages else self.k_cache.shape[1]
        if not isinstance(lengths, Tensor):
            length = capacity if lengths is None else _checks.integer("cache_seqlens", lengths)
            lengths = torch.full((batch,), length, device=q.device)
        lengths = per_sequence("cache_seqlens", lengths, q, batch)
        require((lengths >= 0) & (lengths <= capacity - self._new()), _ROOM, lengths)
        end, first = lengths + self._new(), torch.zeros_like(lengths)
        if leftpad is not None:
            first = per_sequence("cache_leftpad", leftpad, q, batch)
            rule = "cache_leftpad must be from 0 to cache_seqlens, which counts the padding too"
            require((first >= 0) & (first <= lengths), rule, first)
        if pages:
            oldest = (end - (queries + self.scoring.left)).maximum(first)
            pages.check(oldest.minimum(lengths), end)

        keys, values = (self.k_cache, self.v_cache) if pages else self._first_rows()
        q, k = self.rotary.apply(q, k, lengths[:, None]) if self.rotary else (q, k)
        if self._new():
            tokens = lengths[:, None] + torch.arange(k.shape[1], device=q.device)
            own = torch.arange(batch, device=q.device)[:, None]
            places = pages.places(tokens) if pages else (own, tokens)
            self.k_cache[places], self.v_cache[places] = k, self.v
        position = end[:, None] + torch.arange(-queries, 0, device=q.device)
        sight = self.scoring.sight(position, first[:, None], end[:, None])
        if pages:
            return pages.attend(q, sight, self.scoring, capacity)
        return self.scoring.attend(q, keys, values, sight)

    def _new(self) -> int:
        return 0 if self.k is None else self.k.shape[1]

    def _pages(self, rows: Any, table: Any) -> Pages | None:
        batch = self.q.shape[0]
        if rows is None and table is None:
            return None
        if rows is None:
            return Pages(self.k_cache, self.v_cache, "block_table", table, batch)
        if table is not None:
            raise ValueError(
                "A paged cache has no rows for cache_batch_idx to name. "
                "Pass block_table[cache_batch_idx] alone."
            )
        table = per_sequence("cache_batch_idx", rows, self.q, batch)[:, None]
        return Pages(self.k_cache, self.v_cache, "cache_batch_idx", table, batch)

    def _first_rows(self) -> tuple[Tensor, Tensor]:
        batch, rows = self.q.shape[0], self.k_cache.shape[0]
        if rows < batch:
            raise ValueError(
                f"The cache must have a row for each of the {batch} sequences, got {rows}. "
                "To share rows, pass cache_batch_idx."
            )
        return self.k_cache[:batch], self.v_cache[:batch]
