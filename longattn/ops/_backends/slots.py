"""The data that the slot products hand to a back end.

Tensors are (batch, length, heads, size). Every query has the same number of slots, and a slot
points at one key or is empty. With `key(i, s)` for the key of slot `s` of query `i`:

    scores:          out[i, s] = dot(queries[i], keys[key(i, s)]), or `fill` in an empty slot
    sum:             out[i]    = sum of weights[i, s] * rows[key(i, s)], plus `fill` per empty slot
    transposed sum:  out[j]    = sum of weights[i, s] * rows[i] over the slots that point at j

The weight in an empty slot is never read. A back end gets a contiguous `out` that is not empty,
and a `fill` of zero for a transposed sum.
"""

from typing import NamedTuple

from torch import Tensor


class Band(NamedTuple):
    """Slot `s` of query `i` points at key `i + dilation[head] * (s - left)`, if there is one."""

    left: int
    slots: int
    dilation: tuple[int, ...]  # One for all heads, or one each. From 1 to MAX_LENGTH.


class SlotLists(NamedTuple):
    """For each row of a sum, its terms: `pointers[row]` up to `pointers[row + 1]`."""

    pointers: Tensor
    sources: Tensor  # The row that a term reads.
    slots: Tensor  # The slot that holds its weight.


class Table(NamedTuple):
    """A checked index table, as contiguous int32 on the inputs' device."""

    keys: Tensor  # (queries, slots). An empty slot holds -1.
    by_query: SlotLists
    by_key: SlotLists
