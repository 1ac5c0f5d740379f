"""The layouts of the slot products, and their launch on any back end.

Tensors are (batch, length, heads, size). Every query has the same number of slots, and a slot
points at one key or is empty. With `key(i, s)` for the key of slot `s` of query `i`:

    scores:          out[i, s] = dot(queries[i], keys[key(i, s)]), or `fill` in an empty slot
    sum:             out[i]    = sum of weights[i, s] * rows[key(i, s)], plus `fill` per empty slot
    transposed sum:  out[j]    = sum of weights[i, s] * rows[i] over the slots that point at j

The weight in an empty slot is never read. The functions get a contiguous `out` that is not empty,
and a `fill` of zero for a transposed sum.
"""

from typing import NamedTuple

from torch import Tensor

from longattn._spec.signatures import products
from longattn.ops import _backends
from longattn.ops._backends.cpu._tensors import dense_rows
from longattn.ops._backends.launch import Arguments, launch


class Band(NamedTuple):
    """Slot `s` of query `i` points at key `i + dilation[head] * (s - left)`, if there is one."""

    left: int
    slots: int
    dilation: tuple[int, ...]  # One for all heads, or one each. From 1 to MAX_LENGTH.


class SlotLists(NamedTuple):
    """For each row of a sum, its terms: `pointers[row]` up to `pointers[row + 1]`."""

    pointers: Tensor
    sources: Tensor  # The row that a term reads.
    term_slots: Tensor  # The slot that holds its weight.


class Table(NamedTuple):
    """A checked index table, as contiguous int32 on the inputs' device."""

    keys: Tensor  # (queries, slots). An empty slot holds -1.
    by_query: SlotLists
    by_key: SlotLists


def scores(queries: Tensor, keys: Tensor, out: Tensor, layout: Band | Table, fill: float) -> None:
    rows, arguments = {"queries": queries, "keys": keys}, {"out": out, "fill": fill}
    if isinstance(layout, Band):
        launch(products.BAND_SCORES, out, rows | arguments | _band(layout, out))
    else:
        launch(products.TABLE_SCORES, out, _in_place(rows) | arguments | {"table": layout.keys})


def weighted_sum(
    weights: Tensor, rows: Tensor, out: Tensor, layout: Band | Table, fill: float, transposed: bool
) -> None:
    arguments = {"weights": weights, "out": out, "fill": fill, "transposed": int(transposed)}
    if isinstance(layout, Band):
        launch(products.BAND_SUM, out, {"values": rows} | arguments | _band(layout, out))
    else:
        lists = (layout.by_key if transposed else layout.by_query)._asdict()
        launch(products.TABLE_SUM, out, _in_place({"values": rows}) | arguments | lists)


def _band(band: Band, out: Tensor) -> Arguments:
    dilations = _backends.launcher(out.device, "_tensors").int_table(band.dilation, out.device)
    return {"dilations": dilations.expand(out.shape[2]), "left": band.left}


def _in_place(rows: Arguments) -> Arguments:
    """Over a table, the CPU's kernels read rows where they lie, by vectors."""
    return {name: dense_rows(x) if x.is_cpu else x for name, x in rows.items()}
