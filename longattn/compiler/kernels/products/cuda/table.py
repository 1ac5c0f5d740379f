"""Slot products over an index table. `longattn.ops._backends.slots` defines them.

Neighbouring queries share no keys, so nothing is staged. Lanes run along the channels.
"""

from typing import Any

from longattn.compiler.cuda import primitives as cu
from longattn.compiler.kernels.products.cuda.band import padding
from longattn.compiler.kernels.products.cuda.tile import unravel


def scores(name: str, dtype: str, threads: int) -> Any:
    """Give each query of each head a warp."""
    with cu.Definition(name) as kernel:
        batches, length, key_length, heads, size, slots = cu.sizes("batch n m heads size slots")
        queries = cu.tensor("queries", (batches, length, heads, size), dtype)
        keys = cu.tensor("keys", (batches, key_length, heads, size), dtype)
        out = cu.tensor("out", (batches, length, heads, slots), dtype, "rows")
        table = cu.tensor("table", (length, slots), "int32")
        fill = cu.scalar("fill", "float64")
        block, thread = kernel.launch(
            cu.ceil_div(batches * length * heads * cu.WARP, threads), threads
        )
        warp = cu.cast(block, "int64") * (threads // cu.WARP) + cu.div(thread, cu.WARP)
        batch, i, head = unravel(warp, length, heads)
        lane = cu.let(cu.mod(thread, cu.WARP))

        with cu.when(batch < batches), cu.loop(0, cu.cast(slots, "int32"), unroll=1) as slot:
            j = cu.let(table[i, slot])
            query, key = queries.at(batch, i, head), keys.at(batch, j, head)
            total = cu.Variable(0, cu.compute_type(dtype))
            with cu.when(j >= 0), cu.loop(lane, cu.cast(size, "int32"), cu.WARP, unroll=2) as c:
                total.value += query[c] * key[c]
            score = cu.warp_sum(total.value)
            with cu.when(lane == 0):
                out[batch, i, head, slot] = cu.select(j >= 0, score, fill)
    return kernel.function


def weighted_sum(name: str, dtype: str, threads: int) -> Any:
    """Give each element of the result a thread, which adds up its row's listed terms."""
    with cu.Definition(name) as kernel:
        batches, queries, source_count, length = cu.sizes("batch queries source_count length")
        heads, size, slot_count, bounds, terms = cu.sizes("heads size slot_count bounds terms")
        weights = cu.tensor("weights", (batches, queries, heads, slot_count), dtype)
        values = cu.tensor("values", (batches, source_count, heads, size), dtype)
        out = cu.tensor("out", (batches, length, heads, size), dtype, "rows")
        pointers = cu.tensor("pointers", (bounds,), "int32")
        sources, slots = (cu.tensor(each, (terms,), "int32") for each in ("sources", "slots"))
        transposed, fill = cu.scalar("transposed") != 0, cu.scalar("fill", "float64")
        block, thread = kernel.launch(
            cu.ceil_div(batches * length * heads * size, threads), threads
        )
        batch, i, head, c = unravel(cu.cast(block, "int64") * threads + thread, length, heads, size)

        with cu.when(batch < batches):
            begin, end = cu.let(pointers[i]), cu.let(pointers[i + 1])
            total = cu.Variable(0, cu.compute_type(dtype))
            with cu.loop(begin, end, unroll=2) as term:
                j = cu.let(sources[term])
                query = cu.select(transposed, j, i)
                total.value += weights[batch, query, head, slots[term]] * values[batch, j, head, c]
            out[batch, i, head, c] = total.value + padding(fill, slot_count - (end - begin), dtype)
    return kernel.function
