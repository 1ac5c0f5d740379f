"""Compress, de-duplicate and transpose indices, in time and memory linear in their number.

These functions trust their arguments: `_indices` checks what comes from a user. They work on any
device, and all indices that they return are new, contiguous and int32.
"""

import torch
from torch import Tensor

from longattn.ops import _compressed
from longattn.ops._backends.interface import Adjacency


def compress(rows: Tensor, columns: Tensor, row_count: int) -> tuple[Tensor, Tensor]:
    """Turn (row, column) pairs in any order into `pointers` and ascending, distinct `indices`."""
    pairs = torch.unique_consecutive(torch.sort(rows.long() << 31 | columns.long()).values)
    return _compressed.starts(pairs >> 31, row_count).int(), (pairs & (2**31 - 1)).int()


def expand(pointers: Tensor) -> Tensor:
    """Return the row of each entry of some compressed rows."""
    return torch.repeat_interleave(pointers.diff()).int()


def adjacency(
    rows: Tensor, columns: Tensor, row_count: int, column_count: int, layers: int = 1
) -> Adjacency:
    """Compress and transpose a stack of matrices, each (row_count, column_count).

    `rows` counts through the stack, as `layer * row_count + row`. So do the rows of the transpose,
    as `layer * column_count + column`, while its indices count within one layer.
    """
    pointers, indices = compress(rows, columns, layers * row_count)
    rows, labels = expand(pointers), indices
    if layers > 1 and row_count:
        rows, labels = rows % row_count, rows // row_count * column_count + indices
    transposed_pointers, order = _compressed.group(labels, layers * column_count)
    return Adjacency(pointers, indices, transposed_pointers.int(), rows[order])
