"""Attention to a few ranges of keys for each query."""

from typing import Any

import torch
from torch import Tensor

from longattn import _checks
from longattn._spec.limits import MAX_LENGTH
from longattn.ops._backends.interface import Traversal
from longattn.ops._call import positions
from longattn.ops._dispatch import DISPATCHED, way_down
from longattn.ops._sharding import gathered
from longattn.patterns import _indices, _tables
from longattn.patterns._base import Pattern, checked_state, storable, stored

_Device = torch.device | str | None


@storable
class Ranges(Pattern):
    """Query `i` sees the keys from `start[..., i, r]` to below `stop[..., i, r]`, for every `r`.

    Both are integers, (queries, n) or (batch or 1, heads, queries, n), on the inputs' device. Heads
    divide the query heads, as key heads do. Ranges may overlap, be empty, come in any order, and
    pass either end. The tensors are not copied, and nothing waits for their values.

    It is fastest if neighbouring queries have nearly the same ranges. For scattered
    keys, use `Select`.

    >>> Ranges([[0], [0], [1]], [[1], [3], [2]]).to_dense(3, 3).int().tolist()
    [[1, 0, 0], [1, 1, 1], [0, 1, 0]]
    """

    def __init__(self, start: Tensor, stop: Tensor) -> None:
        self._start, self._stop = _tables.checked("start", start), _tables.checked("stop", stop)
        if self._start.shape != self._stop.shape:
            raise ValueError(
                f"start and stop must have one shape, got {tuple(self._start.shape)} and "
                f"{tuple(self._stop.shape)}. Use torch.broadcast_tensors."
            )

    @classmethod
    def first_and_window(
        cls,
        first: int,
        left: int,
        queries: int,
        keys: int,
        *,
        right: int = 0,
        q_offset: int | Tensor | None = None,
        device: _Device = None,
    ) -> "Ranges":
        """`Window(left, right)`, and those of the `first` keys that come before it.

        Here and in the next two, `q_offset` is as in `attention`. A tensor chooses the device.
        """
        own = _positions(queries, keys, q_offset, device)
        stop = own + _bound("right", right) + 1
        starts = torch.zeros_like(own), own - _bound("left", left)
        stops = stop.clamp(max=_bound("first", first)), stop
        return cls(torch.cat(starts, -1), torch.cat(stops, -1))

    @classmethod
    def prefix_lm(
        cls,
        prefix: int | Tensor,
        queries: int,
        keys: int,
        *,
        q_offset: int | Tensor | None = None,
        device: _Device = None,
    ) -> "Ranges":
        """Causal attention in which all see the first `prefix` keys: one number, or (batch,)."""
        prefix = gathered(prefix)
        if isinstance(prefix, Tensor) and prefix.dim():
            _check_axes("prefix", prefix, "(batch,)", 1)
            own = _positions(queries, keys, q_offset, prefix.device)
            if own.dim() == 4 and own.shape[0] != 1 and prefix.shape[0] not in (1, own.shape[0]):
                raise ValueError(
                    f"prefix and q_offset must have one batch size, got {prefix.shape[0]} and "
                    f"{own.shape[0]}."
                )
            stop = torch.maximum(own + 1, prefix.long()[:, None, None, None])
        elif isinstance(prefix, Tensor) and way_down(prefix) == DISPATCHED:  # It may have no value.
            _check_axes("prefix", prefix[None], "(batch,)", 1)
            own = _positions(queries, keys, q_offset, device)
            stop = torch.maximum(own + 1, prefix.to(own))
        else:
            stop = (_positions(queries, keys, q_offset, device) + 1).clamp(
                min=_bound("prefix", prefix)
            )
        return cls(torch.zeros_like(stop), stop)

    @classmethod
    def chunks(
        cls,
        size: int,
        queries: int,
        keys: int,
        *,
        causal: bool = False,
        q_offset: int | Tensor | None = None,
        device: _Device = None,
    ) -> "Ranges":
        """Each query sees its own chunk of `size` keys, or if `causal`, as far as itself."""
        own, size = _positions(queries, keys, q_offset, device), _bound("size", size, 1)
        start = own // size * size
        return cls(start, own + 1 if _checks.flag("causal", causal) else start + size)

    @classmethod
    def packed(
        cls,
        cu_seqlens: Tensor,
        queries: int,
        *,
        cu_seqlens_k: Tensor | None = None,
        left: int | None = None,
        right: int | None = None,
    ) -> "Ranges":
        """Sequences that lie end to end, each under `Window(left, right)`.

        Sequence `s` has the queries from `cu_seqlens[s]` to below `cu_seqlens[s + 1]`, and its keys
        likewise by `cu_seqlens_k`, which is the same by default. Its last query has the position
        of its last key. Queries outside all sequences see nothing.
        """
        cu_seqlens = gathered(cu_seqlens)
        by_key = cu_seqlens if cu_seqlens_k is None else gathered(cu_seqlens_k)
        for name, bounds in ("cu_seqlens", cu_seqlens), ("cu_seqlens_k", by_key):
            _check_axes(name, bounds, "(sequences + 1,)", 1)
            if (
                bounds.is_cpu
                and way_down(bounds) != DISPATCHED
                and (bounds.long().diff() < 0).any()
            ):
                raise ValueError(
                    f"{name} must not decrease, got {bounds}. For lengths, pass a 0 and then their "
                    "cumsum."
                )
        if by_key.shape != cu_seqlens.shape or cu_seqlens.shape[0] < 1:
            raise ValueError(
                "cu_seqlens and cu_seqlens_k must each hold a 0 and then every sequence's end, "
                f"got {cu_seqlens.shape[0]} and {by_key.shape[0]} entries."
            )
        own, last = _positions(queries, queries, 0, cu_seqlens.device), cu_seqlens.shape[0] - 1
        following = torch.searchsorted(cu_seqlens.long().contiguous(), own, right=True)
        before, after = (following - 1).clamp(min=0), following.clamp(max=last)
        start, stop = by_key.long()[before], by_key.long()[after]
        own = own + stop - cu_seqlens.long()[after]
        start = start if left is None else torch.maximum(start, own - _bound("left", left))
        stop = stop if right is None else torch.minimum(stop, own + _bound("right", right) + 1)
        return cls(start, stop)

    @property
    def start(self) -> Tensor:
        """Each range's first key."""
        return self._start

    @property
    def stop(self) -> Tensor:
        """The key after each range's last."""
        return self._stop

    def to(self, device: torch.device | str | int) -> "Ranges":
        """Return this pattern with its tables on a device."""
        return Ranges(self._start.to(device), self._stop.to(device))

    def to_dense(self, queries: int, keys: int, *, q_offset: int | None = None) -> Tensor:
        """Return a bool mask on the CPU, with the table's batch and heads if it has them."""
        _checks.table_rows("Ranges", self._start, queries, 1)
        start, stop = (x.cpu().double()[..., None] for x in (self._start, self._stop))
        each = torch.arange(keys, device="cpu")
        return ((start <= each) & (each < stop)).any(-2)

    def __repr__(self) -> str:
        return f"Ranges(a table of shape {tuple(self._start.shape)})"

    def __getstate__(self) -> dict[str, Any]:
        return stored(start=self._start, stop=self._stop)

    def __setstate__(self, state: dict[str, Any]) -> None:
        Ranges.__init__(self, *checked_state(self, state, "start", "stop"))

    def _traversal(
        self, heads: int, queries: int, keys: int, q_offset: int, device: torch.device
    ) -> Traversal:
        return Traversal(MAX_LENGTH, MAX_LENGTH, (1,), q_offset, 0, None, self._start, self._stop)


def _positions(queries: int, keys: int, q_offset: int | Tensor | None, device: _Device) -> Tensor:
    """Return (queries, 1), or (batch, 1, queries, 1) for a tensor."""
    queries, keys = (
        _indices.whole("queries", queries, 0, None),
        _indices.whole("keys", keys, 0, None),
    )
    q_offset = gathered(q_offset)
    if isinstance(q_offset, Tensor) and q_offset.dim():
        _checks.offsets(q_offset, q_offset.new_empty((q_offset.shape[0], 0, queries, 0)))
        return positions(q_offset, queries, keys)[:, None, :, None]
    if not isinstance(q_offset, Tensor):
        q_offset = _checks.offset(q_offset, queries, keys)
    return (torch.arange(queries, device=device) + q_offset)[:, None]


def _bound(name: str, value: Any, least: int = 0) -> int:
    return min(_indices.whole(name, value, least, None), 2 * MAX_LENGTH)


def _check_axes(name: str, tensor: Any, axes: str, count: int) -> None:
    _checks.dense(name, tensor)
    _checks.ids(name, tensor, tensor, axes, (tensor.numel(),) * count)
