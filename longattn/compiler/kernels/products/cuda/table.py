"""Slot products over an index table. `longattn.ops._backends.slots` defines them.

Neighbouring queries share no keys, so nothing is staged. Lanes run along the channels.
"""

from longattn._spec.signatures import products as signatures
from longattn.compiler.cuda import primitives as cu
from longattn.compiler.ir import Declared
from longattn.compiler.kernels.products.cuda.tile import unravel
from longattn.compiler.kernels.products.slots import padding


@cu.generator(signatures.TABLE_SCORES)
def scores(kernel: cu.Definition, a: Declared, threads: int) -> None:
    """Give each query of each head a warp."""
    warps = a.batch * a.length * a.heads
    block, thread = kernel.launch(cu.ceil_div(warps * cu.WARP, threads), threads)
    warp = cu.cast(block, "int64") * (threads // cu.WARP) + cu.div(thread, cu.WARP)
    batch, i, head = unravel(warp, a.length, a.heads)
    lane = cu.let(cu.mod(thread, cu.WARP))

    with cu.when(batch < a.batch), cu.loop(0, cu.cast(a.slots, "int32"), unroll=1) as slot:
        j = cu.let(a.table[i, slot])
        query, key = a.queries.at(batch, i, head), a.keys.at(batch, j, head)
        total = cu.Variable(0, cu.compute_type(a.dtype))
        with cu.when(j >= 0), cu.loop(lane, cu.cast(a.size, "int32"), cu.WARP, unroll=2) as c:
            total.value += query[c] * key[c]
        score = cu.warp_sum(total.value)
        with cu.when(lane == 0):
            a.out[batch, i, head, slot] = cu.select(j >= 0, score, a.fill)


@cu.generator(signatures.TABLE_SUM)
def weighted_sum(kernel: cu.Definition, a: Declared, threads: int) -> None:
    """Give each element of the result a thread, which adds up its row's listed terms."""
    elements = a.batch * a.length * a.heads * a.size
    block, thread = kernel.launch(cu.ceil_div(elements, threads), threads)
    element = cu.cast(block, "int64") * threads + thread
    batch, i, head, c = unravel(element, a.length, a.heads, a.size)

    with cu.when(batch < a.batch):
        begin, end = cu.let(a.pointers[i]), cu.let(a.pointers[i + 1])
        total = cu.Variable(0, cu.compute_type(a.dtype))
        with cu.loop(begin, end, unroll=2) as term:
            j = cu.let(a.sources[term])
            weights = a.weights.at(batch, cu.select(a.transposed != 0, j, i), head)
            total.value += weights[a.term_slots[term]] * a.values[batch, j, head, c]
        a.out[batch, i, head, c] = total.value + padding(a.fill, a.slots - (end - begin), a.dtype)
