"""Turn the extents of a mask function into patterns that share no key."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

import longattn
from longattn.hf._mask_rule import FAR, Extent, Tables, Tokens, is_among
from longattn.ops._dispatch import DISPATCHED, way_down


class Part(NamedTuple):
    """What one call of `longattn.attention` covers: a window, or else `ranges`."""

    left: int | None = None
    right: int | None = None
    q_offset: int = 0
    #: The first keys and those after the last, each (batch or 1, queries, n).
    ranges: tuple[Tensor, Tensor] | None = None
    #: The segment ids of the queries and of the keys, each (batch or 1, length).
    ids: tuple[Tensor, Tensor] | None = None
    #: The queries' positions, if the ranges depend on where those start, as chunks do.
    positions: Tensor | None = None

    def hides_nothing(self) -> bool:
        return all(x is None for x in (self.left, self.right, self.ranges, self.ids))

    def pattern(self, device: torch.device) -> Any:
        if self.ranges is None:
            return longattn.Window(self.left, self.right)
        return longattn.Ranges(*[x.to(device)[:, None] for x in self.ranges])

    def as_ranges(self, queries: int, device: Any) -> tuple[Tensor, Tensor]:
        if self.ranges is not None:
            return self.ranges[0].to(device), self.ranges[1].to(device)
        own = (torch.arange(queries, device=device) + self.q_offset)[None, :, None]
        left, right = (FAR if x is None else x for x in (self.left, self.right))
        return own - left, own + right + 1

    def visible(self, queries: int, keys: int, device: Any) -> Tensor:
        """Return bool (batch or 1, queries, keys)."""
        start, stop = (x[..., None] for x in self.as_ranges(queries, device))
        each = torch.arange(keys, device=device)
        seen = ((start <= each) & (each < stop)).any(2)
        if self.ids is None:
            return seen
        return seen & (self.ids[0].to(device)[:, :, None] == self.ids[1].to(device)[:, None])

    def from_query(self, first: int) -> "Part":
        ranges, ids = self.ranges, self.ids
        ranges = None if ranges is None else (ranges[0][:, first:], ranges[1][:, first:])
        ids = None if ids is None else (ids[0][:, first:], ids[1])
        return self._replace(q_offset=self.q_offset + first, ranges=ranges, ids=ids)


def parts_of(extents: list[Extent], tokens: Tokens, q_offset: Any) -> tuple[Part, ...] | None:
    """Return None if the extents do not fit. `q_offset` counts from the first key.

    Those that only compare ids which all of them compare, as of documents, make the first part.
    Those that compare more, as of images, make a second.
    """
    if not extents:
        return None
    common = [x for x in extents[0].same if all(is_among(x, extent.same) for extent in extents)]
    plain = [extent for extent in extents if len(extent.same) == len(common)]
    others = [extent for extent in extents if len(extent.same) > len(common)]
    if not plain or len(others) > 1 or any(len(extent.same) > 2 for extent in extents):
        return None
    if not all(_rises(tables, common, tokens, q_offset) for tables in tokens.rising):
        return None

    ids, (first, last, _) = _ids(common, tokens), plain[0]
    is_window = len(plain) == 1 and plain[0].is_fixed() and first <= 0 <= last
    if is_window and first <= -FAR // 2 and last >= FAR // 2:
        main = Part(ids=ids)
    elif is_window and not isinstance(q_offset, Tensor):
        left, right = (x if x < FAR // 2 else None for x in (-first, last))
        main = Part(left, right, q_offset, ids=ids)
    else:
        positions = _positions(plain, tokens, has_blocks=len(others) > 0)
        main = Part(ranges=_ranges(plain, tokens, q_offset), ids=ids, positions=positions)
    if not others:
        return (main,)

    ids = _ids(others[0].same, tokens)
    assert ids is not None
    start, stop = _within_segments(*_ranges(others, tokens, q_offset), ids)
    for extent in plain:
        low, high = _ranges([extent], tokens, q_offset)
        before, after = torch.minimum(stop, low), torch.maximum(start, torch.maximum(low, high))
        start, stop = _joined([start, after]), _joined([before, stop])
    if _can_read(start) and not (start < stop).any():  # An image model was given text alone.
        return (main,)
    return main, Part(ranges=(start, stop), ids=ids)


def side_by_side(parts: list[Part], widths: list[int], queries: int, device: Any) -> Part:
    """Join parts without ids, each of which has its own keys."""
    starts, stops, first = [], [], 0
    for part, width in zip(parts, widths, strict=True):
        start, stop = (x.clamp(0, width) + first for x in part.as_ranges(queries, device))
        starts.append(start)
        stops.append(stop)
        first += width
    return Part(ranges=(_joined(starts), _joined(stops)))


def _can_read(tensor: Tensor) -> bool:
    return tensor.is_cpu and way_down(tensor) != DISPATCHED


def _joined(tables: list[Tensor]) -> Tensor:
    batch = max([table.shape[0] for table in tables])
    return torch.cat([table.expand(batch, -1, -1) for table in tables], 2)


def _ranges(extents: list[Extent], tokens: Tokens, q_offset: Any) -> tuple[Tensor, Tensor]:
    own = torch.arange(tokens.of_queries().shape[1], device=tokens.device)[None] + q_offset
    start = _joined([(own + extent.first)[..., None] for extent in extents])
    stop = _joined([(own + extent.last + 1)[..., None] for extent in extents])
    start, stop = torch.broadcast_tensors(start, stop)
    return start, stop


def _positions(extents: list[Extent], tokens: Tokens, has_blocks: bool) -> Tensor | None:
    """Return None for windows, which are alike everywhere, and for ranges that a table gives."""
    tables = tokens.rising[0] if tokens.rising else ()
    # Blocks read a table of their own.
    by_position = has_blocks or all(is_among(x, [tables]) for x in tokens.read)
    if not by_position or all(extent.is_fixed() for extent in extents):
        return None
    return tokens.of_queries(tables)


def _ids(same: Any, tokens: Tokens) -> tuple[Tensor, Tensor] | None:
    ids = None
    for tables in same:
        ids = both_ids(ids, (tokens.of_queries(tables), tokens.of_keys(tables)))
    return ids


def both_ids(a: tuple[Tensor, Tensor] | None, b: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    """Return ids that are equal where those of `a` are, and those of `b`."""
    return b if a is None else (a[0] * 2**31 + b[0], a[1] * 2**31 + b[1])


def _within_segments(
    start: Tensor, stop: Tensor, ids: tuple[Tensor, Tensor]
) -> tuple[Tensor, Tensor]:
    """Cut ranges to between the first and the last key of the query's id, to save work."""
    ordered, places = ids[1].sort(stable=True)
    low = torch.searchsorted(ordered, ids[0].contiguous()).clamp(max=ordered.shape[1] - 1)
    high = (torch.searchsorted(ordered, ids[0].contiguous(), right=True) - 1).clamp(min=0)
    first, last = (places.gather(1, x)[..., None] for x in (low, high))
    return torch.maximum(start, first), torch.minimum(stop, last + 1)


def _rises(tables: Tables, documents: list[Tables], tokens: Tokens, q_offset: Any) -> bool:
    """Say whether a look-up rises by one within each document, as packed `position_ids` do."""
    if not documents or isinstance(q_offset, Tensor) or q_offset != 0:
        return False
    values = tokens.of_keys(tables)
    if values.shape[1] != tokens.of_queries().shape[1]:
        return False
    steps = [tokens.of_keys(ids).diff() for ids in documents]
    holds = torch.stack([((x > 0) | ((x == 0) & (values.diff() == 1))).all() for x in steps]).any()
    if _can_read(holds):
        return bool(holds)
    torch._assert_async(holds, "A mask that compares looked-up values needs them to rise by one")
    return True
