"""Count a pattern's visible pairs in each cell of a coarse grid, exactly."""

from typing import NamedTuple

import torch
from torch import Tensor

from longattn._cli.readers import Sized
from longattn.patterns._runs import Runs, runs, spread

_QUERIES_AT_ONCE = 1024


class Coverage(NamedTuple):
    shares: Tensor  # (rows, columns) The visible share of each cell, from 0 to 1.
    pairs: int


def coverage(sized: Sized, head: int, rows: int, columns: int) -> Coverage:
    """Cut the queries into `rows` and the keys into `columns` nearly equal parts."""
    traversal, queries, keys = sized.traversal(), sized.queries, sized.keys
    edges = _edges(keys, columns)
    counts = torch.zeros(rows * columns, dtype=torch.int64)
    for start in range(0, queries, _QUERIES_AT_ONCE):
        part = range(start, min(start + _QUERIES_AT_ONCE, queries))
        found = runs(traversal, head, part, queries, keys)
        first_cell = found.first * columns // keys
        last_cell = (found.first + (found.size - 1) * found.step) * columns // keys
        run, offset = spread(last_cell - first_cell + 1)
        pieces = Runs(found.query[run], found.first[run], found.size[run], found.step)
        cell = first_cell[run] + offset
        inside = _before(pieces, edges[cell + 1]) - _before(pieces, edges[cell])
        counts.index_add_(0, pieces.query * rows // queries * columns + cell, inside)
    areas = _edges(queries, rows).diff()[:, None] * edges.diff()
    return Coverage(counts.view(rows, columns).double() / areas, int(counts.sum()))


def _edges(length: int, parts: int) -> Tensor:
    """Return where each part starts, if position `p` lies in part `p * parts // length`."""
    return -(-torch.arange(parts + 1) * length // parts)


def _before(found: Runs, limit: Tensor) -> Tensor:
    """Return how many keys of each run lie below its limit."""
    return (-((found.first - limit) // found.step)).clamp(min=0).minimum(found.size)
