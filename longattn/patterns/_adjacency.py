"""Compress, de-duplicate and transpose indices, in time and memory linear in their number.

These functions trust their arguments: `_indices` checks what comes from a user. They work on any
device, and all indices that they return are new, contiguous and int32.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from longattn.ops._backends.interface import Adjacency


class Transposed(NamedTuple):
    """The compressed columns of some compressed rows."""

    pointers: Tensor  # (columns + 1,)
    indices: Tensor  # (entries,) The row of each entry, ascending within a column.
    order: Tensor  # (entries,) Where each entry stood before, to permute data that goes with it.


def group(labels: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Sort the positions of a 1-D tensor by label, keeping repeats and their order.

    Returns `pointers` and `order`: label `c`, for `0 <= c < count`, stands at the positions
    `order[pointers[c]:pointers[c + 1]]`. Negative labels are left out.
    """
    ordered, order = torch.sort(labels, stable=True)
    pointers = _pointers(ordered, count)
    return pointers - pointers[0], order[int(pointers[0]) :].int()


def compress(rows: Tensor, columns: Tensor, row_count: int) -> tuple[Tensor, Tensor]:
    """Turn (row, column) pairs in any order into `pointers` and ascending, distinct `indices`."""
    pairs = torch.unique_consecutive(torch.sort(rows.long() << 31 | columns.long()).values)
    return _pointers(pairs >> 31, row_count), (pairs & (2**31 - 1)).int()


def expand(pointers: Tensor) -> Tensor:
    """Return the row of each entry of some compressed rows."""
    return torch.repeat_interleave(pointers.diff()).int()


def transpose(pointers: Tensor, indices: Tensor, column_count: int) -> Transposed:
    """Transpose compressed rows. They may be unsorted and hold repeats, which are kept."""
    transposed_pointers, order = group(indices, column_count)
    return Transposed(transposed_pointers, expand(pointers)[order], order)


def adjacency(
    rows: Tensor, columns: Tensor, row_count: int, column_count: int, layers: int = 1
) -> Adjacency:
    """Compress and transpose a stack of matrices, each (row_count, column_count).

    `rows` counts through the stack, as `layer * row_count + row`. So do the rows of the transpose,
    as `layer * column_count + column`, while its indices count within one layer.
    """
    pointers, indices = compress(rows, columns, layers * row_count)
    rows, labels = expand(pointers), indices
    if layers > 1 and len(indices):
        rows, labels = rows % row_count, rows // row_count * column_count + indices
    transposed_pointers, order = group(labels, layers * column_count)
    return Adjacency(pointers, indices, transposed_pointers, rows[order])


def _pointers(ordered: Tensor, count: int) -> Tensor:
    """Return where each of the labels 0 to `count` starts in an ascending tensor."""
    labels = torch.arange(count + 1, device=ordered.device)
    return torch.searchsorted(ordered.long(), labels, out_int32=True)
