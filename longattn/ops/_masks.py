"""Turns a user's per-token tensors into what kernels read."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from longattn.ops._compressed import spans

NO_DOCUMENT = torch.iinfo(torch.int64).min
#: A padded token that is marked is seen by none, but sees all. So many in a sample may: a token
#: that only reads is one thing, and padding that was marked in bulk must not take quadratic time.
MOST_PADDED = 64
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


class Listed(NamedTuple):
    """The marked tokens of each sample, as a launcher's `lines` and `order`."""

    marked: Tensor
    lines: Tensor
    order: Tensor
    longest: int  # On a GPU, where counting would wait, this makes room for every token.

    @classmethod
    def of(cls, marked: Tensor) -> "Listed":
        counts, length = marked.sum(1, keepdim=True), marked.shape[1]
        longest = int(counts.max()) if marked.is_cpu else length
        order = marked_first(marked).int().flatten()
        return cls(marked, spans(counts, length), order, longest)

    def of_items(self, items: slice) -> "Listed":
        return self._replace(marked=self.marked[items], lines=self.lines[items])


def marked_first(marked: Tensor) -> Tensor:
    """List each sample's marked tokens in order, and then the others."""
    return marked.to(torch.uint8).argsort(dim=1, descending=True, stable=True)


#: What the masks mean for any pattern: settings, as `AttentionLauncher` describes them, and with
#: global tokens, `globals`: the other real keys, the global keys and the global queries.
Prepared = dict[str, Any]


def prepare(
    real: Tensor | None,
    global_mask: Tensor | None,
    query_ids: Tensor | None,
    key_ids: Tensor | None,
    own: slice | Tensor,
) -> Prepared:
    """Take a checked key mask and the other masks. `own` is the queries' positions.

    This never waits for a GPU.
    """
    arguments: Prepared = {} if real is None else {"key_mask": real.contiguous()}
    if query_ids is not None and key_ids is not None:
        alike, key_ids = _view(query_ids) == _view(key_ids), key_ids.long().contiguous()
        query_ids = key_ids if alike else query_ids.long().contiguous()
        if real is not None:  # Padding joins no document, and so widens no range.
            key_ids = key_ids.masked_fill(~real, NO_DOCUMENT)
        arguments |= _segments(query_ids, key_ids)
    if global_mask is None:
        return arguments
    marked = seen = flags("global_mask", global_mask)
    ordinary = ~marked
    if real is not None:
        seen, ordinary = marked & real, ordinary & real
        marked = seen | (marked & ((marked ^ seen).cumsum(1) <= MOST_PADDED))
    keys = Listed.of(seen)
    alike = real is None and isinstance(own, slice) and own == slice(0, marked.shape[1])
    queries = keys if alike else Listed.of(of_queries(marked, own, False))
    return arguments | {"globals": (ordinary.contiguous(), keys, queries)}


def _view(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def of_queries(tokens: Tensor, own: slice | Tensor, outside: int) -> Tensor:
    """Return the queries' entries of a (batch, keys) tensor, or `outside` where they are no key."""
    if isinstance(own, slice):
        return tokens[:, own]
    edge = tokens.new_full((tokens.shape[0], 1), outside)
    tokens = torch.cat([edge, tokens, edge], 1)
    return tokens.gather(1, (own + 1).clamp(0, tokens.shape[1] - 1))


def _segments(query_ids: Tensor, key_ids: Tensor) -> dict[str, Tensor]:
    """Label the tokens of each document, and find where its tokens lie on the other side."""
    if query_ids is key_ids:
        ordered, positions = key_ids.sort(stable=True)
        low, high = (torch.searchsorted(ordered, key_ids, right=right) for right in (False, True))
        both = torch.stack([low, positions.gather(1, low), positions.gather(1, high - 1) + 1], -1)
        return dict.fromkeys(("query_segments", "key_segments"), both.int())
    sorted_queries, sorted_keys = query_ids.sort(stable=True), key_ids.sort(stable=True)
    place, first, end = _find(query_ids, *sorted_keys)
    keys = torch.searchsorted(sorted_keys.values, key_ids), *_find(key_ids, *sorted_queries)[1:]
    sides = {"query_segments": (place.masked_fill(first >= end, -1), first, end)}
    return {name: torch.stack(x, -1).int() for name, x in (sides | {"key_segments": keys}).items()}


def _find(ids: Tensor, others: Tensor, positions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return each id's place among the sorted `others`, and the range of its `positions`."""
    low, high = torch.searchsorted(others, ids), torch.searchsorted(others, ids, right=True)
    first = positions.gather(1, low.clamp(max=others.shape[1] - 1))
    end = positions.gather(1, (high - 1).clamp(min=0)) + 1
    return low, first, end.masked_fill(low == high, 0)
