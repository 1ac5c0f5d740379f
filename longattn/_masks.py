"""The per-token masks of `attention`, and a way to prepare them once for all layers."""

from typing import Any

import torch
from torch import Tensor

from longattn import _checks
from longattn.ops import _masks
from longattn.ops._call import positions
from longattn.ops._dispatch import DISPATCHED, way_down
from longattn.ops._sharding import gathered
from longattn.patterns._base import checked_state, storable, stored

SegmentIds = Tensor | tuple[Tensor, Tensor]


@storable
class Masks:
    """A copy of `key_mask`, `global_mask` and `segment_ids`, in the form that kernels read.

    Make one for each batch, and pass it to every layer's `attention` as `masks`. It is prepared
    for `queries` and `q_offset`, by default all tokens. Other calls prepare the masks again.
    """

    def __init__(
        self,
        key_mask: Tensor | None = None,
        global_mask: Tensor | None = None,
        segment_ids: SegmentIds | None = None,
        *,
        queries: int | None = None,
        q_offset: int | None = None,
    ) -> None:
        pair = isinstance(segment_ids, tuple) and len(segment_ids) == 2
        ids: Any = segment_ids if pair else (None, segment_ids)
        names = "key_mask", "global_mask", "segment_ids[0]", "segment_ids"
        real, marked, query_ids, key_ids = map(_copy, names, (key_mask, global_mask, *ids))
        self._tensors = real, marked, (query_ids, key_ids) if pair else key_ids
        self._prepared: tuple[int, int, _masks.Prepared] | None = None
        by_key = [x for x in (real, marked, key_ids) if x is not None]
        if not by_key or way_down(*by_key, query_ids) == DISPATCHED:
            return
        (batch, keys), first = by_key[0].shape, by_key[0]
        if queries is None:
            queries = keys if query_ids is None else query_ids.shape[1]
        queries = _checks.integer("queries", queries)
        q_offset = _checks.offset(q_offset, queries, keys)
        for name, mask in ("key_mask", real), ("global_mask", marked):
            if mask is not None:
                _checks.companion(name, mask, first, "(batch, keys)", (batch, keys))
        if marked is not None:
            _checks.queries_among_keys("global_mask", q_offset, queries, keys)
        if key_ids is not None:
            like = first.new_empty((batch, 0, queries, 0))
            query_ids, key_ids = split_ids(self._tensors[2], like, keys, q_offset, None)
        real = None if real is None else _masks.flags("key_mask", real)
        if batch and queries and keys:
            own = slice(q_offset, q_offset + queries)
            self._prepared = (
                queries,
                q_offset,
                _masks.prepare(real, marked, query_ids, key_ids, own),
            )

    def __getstate__(self) -> dict[str, Any]:
        queries, q_offset, _ = self._prepared or (None,) * 3
        return stored(tensors=self._tensors, queries=queries, q_offset=q_offset)

    def __setstate__(self, state: dict[str, Any]) -> None:
        tensors, queries, q_offset = checked_state(self, state, "tensors", "queries", "q_offset")
        Masks.__init__(self, *tensors, queries=queries, q_offset=q_offset)

    def _prepared_for(self, queries: int, q_offset: int) -> _masks.Prepared | None:
        if way_down() == DISPATCHED or self._prepared is None:
            return None
        return self._prepared[2] if self._prepared[:2] == (queries, q_offset) else None

    @staticmethod
    def _unpack(masks: Any, *others: Any) -> tuple[Any, ...]:
        if not isinstance(masks, Masks):
            raise TypeError(
                f"masks must be a longattn.Masks, got {type(masks).__name__}. "
                "Pass a tensor as key_mask, global_mask or segment_ids."
            )
        if any(other is not None for other in others):
            raise ValueError(
                "masks stands for key_mask, global_mask and segment_ids, got one of those too. "
                "Pass it to Masks instead."
            )
        return masks._tensors


def _copy(name: str, mask: Any) -> Any:
    if mask is None:
        return None
    _checks.dense(name, mask)
    if mask.dim() != 2:
        raise ValueError(
            f"{name} must have shape (batch, length), got {tuple(mask.shape)}. Reshape it."
        )
    with torch.inference_mode(False):  # Or autograd could not save it.
        return mask.clone()


def split_ids(
    ids: Any, query: Tensor, keys: int, q_offset: int, offsets: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Return the checked ids of the queries and of the keys."""
    batch, _, queries, _ = query.shape
    if isinstance(ids, tuple) and len(ids) == 2:
        _checks.ids("segment_ids[0]", ids[0], query, "(batch, queries)", (batch, queries))
        _checks.ids("segment_ids[1]", ids[1], query, "(batch, keys)", (batch, keys))
        return ids
    _checks.ids("segment_ids", ids, query, "(batch, keys)", (batch, keys))
    if offsets is not None:
        own = positions(gathered(offsets), queries, keys)
        return _masks.of_queries(gathered(ids).long(), own, _masks.NO_DOCUMENT), ids
    _checks.queries_among_keys("segment_ids", q_offset, queries, keys)
    return ids.narrow(1, q_offset, queries), ids
