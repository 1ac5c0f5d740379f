"""The layouts of the slot products, and their launch on any back end.

Tensors are (batch, length, heads, size). Every query has the same number of slots, and a slot
points at one key or is empty. With `key(i, s)` for the key of slot `s` of query `i`:

    scores:          out[i, s] = dot(queries[i], keys[key(i, s)]), or `fill` in an empty slot
    sum:             out[i]    = sum of weights[i, s] * rows[key(i, s)], plus `fill` per empty slot
    transposed sum:  out[j]    = sum of weights[i, s] * rows[i] over the slots that point at j

The weight in an empty slot is never read. The functions get a contiguous `out` that is not empty,
and a `fill` of zero for a transposed sum.
"""

from typing import Any, NamedTuple

from torch import Tensor

from longattn._spec.signatures import Signature, products
from longattn.ops import _backends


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


def scores(queries: Tensor, keys: Tensor, out: Tensor, layout: Band | Table, fill: float) -> None:
    arguments = {"queries": queries, "keys": keys, "out": out, "fill": fill}
    if isinstance(layout, Band):
        _run_band(products.BAND_SCORES, arguments, layout)
    else:
        launcher = _backends.launcher(out.device, "slots")
        launcher.run(products.TABLE_SCORES, arguments | {"table": layout.keys})


def weighted_sum(
    weights: Tensor, rows: Tensor, out: Tensor, layout: Band | Table, fill: float, transposed: bool
) -> None:
    arguments = {"weights": weights, "values": rows, "out": out, "fill": fill}
    arguments["transposed"] = int(transposed)
    if isinstance(layout, Band):
        _run_band(products.BAND_SUM, arguments, layout)
    else:
        pointers, sources, slots = layout.by_key if transposed else layout.by_query
        arguments |= {"pointers": pointers, "sources": sources, "term_slots": slots}
        _backends.launcher(out.device, "slots").run(products.TABLE_SUM, arguments)


def _run_band(signature: Signature, arguments: dict[str, Any], band: Band) -> None:
    out = arguments["out"]
    launcher = _backends.launcher(out.device, "slots")
    dilations = launcher.dilation_table(band.dilation, out.device).expand(out.shape[2])
    launcher.run(signature, arguments | {"dilations": dilations, "left": band.left})
