"""flash-attn's options, as arguments of `longattn.attention`."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from longattn import Alibi, Ranges, Window, _checks, attention
from longattn._spec.limits import MAX_LENGTH
from longattn._spec.signatures.attention import SLOPE

Results = tuple[Tensor, Tensor]  # (batch, queries, heads, size) and (batch, heads, queries).


class Sight(NamedTuple):
    """For each (batch, queries): a position among the keys, and the keys from start to stop."""

    position: Tensor
    start: Tensor
    stop: Tensor

    def moved(self, distance: Tensor) -> "Sight":
        return Sight(self.position + distance, self.start + distance, self.stop + distance)

    def ranges(self) -> Ranges:
        return Ranges(self.start[:, None, :, None], self.stop[:, None, :, None])


class Scoring(NamedTuple):
    """The options that all functions share. MAX_LENGTH stands for an unbounded side."""

    left: int
    right: int
    scale: float | None
    softcap: float | None
    slopes: Tensor | None
    dropout_p: float

    @classmethod
    def of(
        cls,
        dropout_p: float,
        scale: float | None,
        causal: bool,
        window_size: Any,
        softcap: float = 0.0,
        slopes: Tensor | None = None,
    ) -> "Scoring":
        """Take upstream's arguments, in its order."""
        if not isinstance(window_size, Sequence) or len(window_size) != 2:
            raise TypeError(
                f"window_size must be a pair, (left, right), got {window_size!r}. "
                "Use -1 for an unbounded side."
            )
        sides = (
            -1 if x is None else _checks.integer("A side of window_size", x) for x in window_size
        )
        left, right = (MAX_LENGTH if side < 0 else min(side, MAX_LENGTH) for side in sides)
        cap = None if softcap is None or softcap <= 0 else softcap
        return cls(left, 0 if causal else right, scale, cap, slopes, dropout_p)

    def check_slopes(self, q: Tensor, batch: int) -> None:
        if self.slopes is not None:
            _checks.dense("alibi_slopes", self.slopes)
            shape = (batch, q.shape[-2]) if self.slopes.dim() == 2 else (q.shape[-2],)
            _checks.companion("alibi_slopes", self.slopes, q, "(heads,) or (batch, heads)", shape)

    def check_attend(self, q: Tensor, k: Tensor, v: Tensor) -> None:
        """Raise whatever `attend` would for keys and values like these."""
        query = q.transpose(1, 2)
        sizes = _checks.inputs(query, k.transpose(1, 2), v.transpose(1, 2))
        _checks.scale_and_cap(self.scale, self.softcap)
        if self.slopes is not None:
            _checks.bias(self.slopes, SLOPE, query, sizes)

    def sight(self, position: Tensor, first: Tensor, end: Tensor) -> Sight:
        """Cut each query's window to its sequence, which has the keys from `first` to `end`."""
        start = torch.maximum(position - self.left, first)
        return Sight(position, start, torch.minimum(position + (self.right + 1), end))

    def attend(self, q: Tensor, k: Tensor, v: Tensor, sight: Sight | None = None) -> Results:
        """Take (batch, length, heads, size). With no `sight`, the last query is at the last key."""
        pattern, offsets = Window(self.left, self.right) if sight is None else sight.ranges(), None
        if sight is not None and self.slopes is not None:
            offsets = sight.position - torch.arange(q.shape[1], device=q.device)
        out, lse = attention(
            q.transpose(1, 2),
            k.transpose(1, 2),
            v.transpose(1, 2),
            pattern,
            scale=self.scale,
            q_offset=offsets,
            bias=None if self.slopes is None else Alibi(self.slopes),
            dropout_p=self.dropout_p,
            softcap=self.softcap,
            return_lse=True,
        )
        return out.transpose(1, 2).contiguous(), lse


def upstream_lse(lse: Tensor) -> Tensor:
    """There, a query that sees no key has +inf."""
    return lse.masked_fill(lse == -math.inf, math.inf)
