"""The layouts of the slot products, and their launch on any back end.

Tensors are (batch, length, heads, size). Every query has the same number of slots, and a slot
points at one key or is empty. With `key(i, s)` for the key of slot `s` of query `i`:

    scores:          out[i, s] = dot(queries[i], keys[key(i, s)]), or `fill` in an empty slot
    sum:             out[i]    = sum of weights[i, s] * rows[key(i, s)], plus `fill` per empty slot
    transposed sum:  out[j]    = sum of weights[i, s] * rows[i] over the slots that point at j

The weight in an empty slot is never read. In a band, slot `s` of query `i` points at key
`i + dilation[head] * (s - left)`, if there is one. A `table` is int32 (queries, slots), with -1 in
an empty slot. A sum over one lists the terms of each row, from `pointers[row]` up to
`pointers[row + 1]`: the `sources` that they read, and the `term_slots` that hold their weights.
"""

from torch import Tensor

from longattn._spec.signatures.products import BAND_SCORES, BAND_SUM, TABLE_SCORES, TABLE_SUM
from longattn.ops._backends.cpu._tensors import dense_rows
from longattn.ops._backends.launch import Arguments, launch

SCORES, SUM, TRANSPOSED_SUM = "scores", "sum", "transposed_sum"


def run(product: str, first: Tensor, second: Tensor, arguments: Arguments) -> None:
    """Write a contiguous `out` that is not empty. A transposed sum's `fill` must be 0."""
    is_band = "dilations" in arguments
    if product == SCORES:
        signature = BAND_SCORES if is_band else TABLE_SCORES
        rows = {"queries": first, "keys": second}
    else:
        signature, rows = BAND_SUM if is_band else TABLE_SUM, {"values": second}
        arguments = arguments | {"weights": first, "transposed": int(product == TRANSPOSED_SUM)}
    if first.is_cpu and not is_band:  # These kernels read rows where they lie, by vectors.
        rows = {name: dense_rows(x) for name, x in rows.items()}
    launch(signature, first, arguments | rows)
