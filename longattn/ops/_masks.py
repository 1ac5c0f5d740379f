"""Turns a user's per-token tensors into what kernels read, without waiting for a GPU."""

import torch
from torch import Tensor

from longattn.ops._backends.interface import Segments


def flags(name: str, mask: Tensor) -> Tensor:
    """Return a bool or 0/1 mask as contiguous bool."""
    if mask.dtype == torch.bool:
        return mask.contiguous()
    result = (mask != 0).contiguous()
    wrong = mask != result
    rule = f"{name} must hold only 0 and 1, or be bool"
    if not mask.is_cpu:
        torch._assert_async(~wrong.any(), rule)
    elif wrong.any():
        place = wrong.nonzero()[0].tolist()
        raise ValueError(
            f"{rule}, but {name}{place} is {mask[tuple(place)].item()}. "
            "For an additive or signed mask, pass a comparison such as mask >= 0."
        )
    return result


def segments(query_ids: Tensor, key_ids: Tensor) -> Segments:
    """Label the tokens of each document, and find where its tokens lie on the other side."""
    query_ids, key_ids = query_ids.long().contiguous(), key_ids.long().contiguous()
    sorted_queries, sorted_keys = query_ids.sort(stable=True), key_ids.sort(stable=True)
    place, first, end = _find(query_ids, *sorted_keys)
    queries = torch.stack([place.masked_fill(first >= end, -1), first, end], dim=-1)
    _, first, end = _find(key_ids, *sorted_queries)
    keys = torch.stack([torch.searchsorted(sorted_keys.values, key_ids), first, end], dim=-1)
    return Segments(queries.int(), keys.int())


def _find(ids: Tensor, others: Tensor, positions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return each id's place among the sorted `others`, and the range of its `positions`."""
    low, high = torch.searchsorted(others, ids), torch.searchsorted(others, ids, right=True)
    first = positions.gather(1, low.clamp(max=others.shape[1] - 1))
    end = positions.gather(1, (high - 1).clamp(min=0)) + 1
    return low, first, end.masked_fill(low == high, 0)
