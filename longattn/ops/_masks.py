"""Turns a user's per-token tensors into what kernels read."""

from typing import NamedTuple

import torch
from torch import Tensor

from longattn.ops._tracing import frozen

#: torch can compare these. It can only convert others, such as uint16 and the 8-bit floats.
_COMPARABLE = (torch.int64, torch.int32, torch.uint8, torch.float32)


def flags(name: str, mask: Tensor, reach: slice | None = None) -> Tensor:
    """Return a bool or 0/1 mask, or some of its columns, as bool, without waiting for a GPU.

    The rest of a long mask is checked only if these columns show that something may be wrong.
    """
    part = mask if reach is None else mask[:, reach]
    if mask.dtype == torch.bool:
        return part
    if mask.is_cpu and mask.dtype in _COMPARABLE and mask.shape[1] > 8 * part.shape[1] + 4096:
        result = part != 0
        if result.any(1).all() and (part == result).all():
            return result
    values = mask if mask.dtype in _COMPARABLE else mask.double()
    result = values != 0
    wrong = values != result
    rule = f"{name} must hold only 0 and 1, or be bool"
    if not mask.is_cpu:
        torch._assert_async(~wrong.any(), rule)
    elif wrong.any():
        place = wrong.nonzero()[0].tolist()
        raise ValueError(
            f"{rule}, but {name}{place} is {mask[tuple(place)].item()}. "
            "For an additive or signed mask, pass a comparison such as mask >= 0."
        )
    return result if reach is None else result[:, reach]


def pack(marked: Tensor) -> tuple[Tensor, Tensor]:
    """List each sample's marked tokens in order, then unmarked ones up to one common count.

    Returns the (batch, count) positions, and which of them are marked. This waits for a GPU. A CUDA
    graph cannot, so it makes room for every token.
    """
    if marked.is_cuda and torch.cuda.is_current_stream_capturing():
        count = marked.shape[1]
    else:
        most = marked.sum(1).max() if marked.numel() else 0
        count = frozen(most, "the most global tokens in a sample")
    positions = marked.to(torch.uint8).argsort(dim=1, descending=True, stable=True)[:, :count]
    return positions, marked.gather(1, positions)


class Tokens(NamedTuple):
    """Which keys are real, and each token's document. Each is (batch, length), or absent."""

    real: Tensor | None
    query_ids: Tensor | None
    key_ids: Tensor | None

    def arguments(self) -> dict[str, Tensor]:
        """Return them as `AttentionLauncher` describes, without waiting for a GPU."""
        real, query_ids, key_ids = self
        found = {} if real is None else {"key_mask": real.contiguous()}
        if query_ids is None or key_ids is None:
            return found
        key_ids = key_ids.long()
        if real is not None:  # Padding joins no document, and so widens no range.
            key_ids = key_ids.masked_fill(~real, torch.iinfo(torch.int64).min)
        return found | _segments(query_ids.long().contiguous(), key_ids.contiguous())


def causal_segments(queries: Tensor, keys: Tensor) -> dict[str, Tensor]:
    """Return the ranges in which no query sees a later key, given ascending positions."""
    end, first = torch.searchsorted(keys, queries, right=True), torch.searchsorted(queries, keys)
    zero, length = end.new_zeros(()), end.new_full((), queries.shape[1])
    return _named((zero, zero, end), (zero, first, length))


def blinded(arguments: dict[str, Tensor], wanted: Tensor, keys: int) -> dict[str, Tensor]:
    """Return the ranges among some arguments, with none left for a query that is not `wanted`."""
    if "query_segments" in arguments:
        return {"query_segments": arguments["query_segments"] * wanted[..., None]}
    zero, counts = wanted.new_zeros((), dtype=torch.int64), wanted.sum(1, keepdim=True)
    return _named((zero, zero, wanted * keys), (zero, zero, counts.expand(-1, keys)))


def _segments(query_ids: Tensor, key_ids: Tensor) -> dict[str, Tensor]:
    """Label the tokens of each document, and find where its tokens lie on the other side."""
    sorted_queries, sorted_keys = query_ids.sort(stable=True), key_ids.sort(stable=True)
    place, first, end = _find(query_ids, *sorted_keys)
    keys = torch.searchsorted(sorted_keys.values, key_ids), *_find(key_ids, *sorted_queries)[1:]
    return _named((place.masked_fill(first >= end, -1), first, end), keys)


def _find(ids: Tensor, others: Tensor, positions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return each id's place among the sorted `others`, and the range of its `positions`."""
    low, high = torch.searchsorted(others, ids), torch.searchsorted(others, ids, right=True)
    first = positions.gather(1, low.clamp(max=others.shape[1] - 1))
    end = positions.gather(1, (high - 1).clamp(min=0)) + 1
    return low, first, end.masked_fill(low == high, 0)


def _named(queries: tuple[Tensor, ...], keys: tuple[Tensor, ...]) -> dict[str, Tensor]:
    sides = {"query_segments": queries, "key_segments": keys}
    return {name: torch.stack(torch.broadcast_tensors(*x), -1).int() for name, x in sides.items()}
