"""Slot products over a band, on tiles in shared memory."""

import math

from longattn._spec.signatures import products as signatures
from longattn.compiler.cuda import primitives as cu
from longattn.compiler.cuda.primitives import Expr
from longattn.compiler.ir import Declared, as_index
from longattn.compiler.kernels.products.cuda.tile import DEPTH, ProductTile, threads_for, unravel
from longattn.compiler.kernels.products.slots import Band, padding, runs


def _within(value: Expr, stop: Expr) -> Expr:
    return cu.all_of(value >= 0, value < stop)


@cu.generator(signatures.BAND_SCORES)
def scores(kernel: cu.Definition, a: Declared, rows: int, columns: int) -> None:
    """Take `rows` queries across their band, `columns` keys at a time."""
    shares = cu.ceil_div(a.length, rows)
    block, thread = kernel.launch(a.batch * a.heads * shares, threads_for(rows, columns))
    left, slots, size = a.left, as_index(a.slots), as_index(a.size)
    tile = ProductTile(thread, rows, columns, a.dtype)

    batch, head, share = unravel(block, a.heads, shares)
    with runs(a, batch, head, share, rows) as run:
        q, k, result = map(run.sequence, (a.queries, a.keys, a.out))
        key_count = k.shape[0]
        # Keys beyond the ends are visited too, so that their slots get filled.
        with cu.loop(run.first - left, run.stop - 1 - left + slots, columns, unroll=1) as key:
            any_real = cu.all_of(key + columns > 0, key < key_count)
            with cu.when(any_real), cu.loop(0, size, DEPTH, unroll=1) as at:
                with tile.left() as (r, t, x), cu.when(run.first + r < run.stop, at + t < size):
                    x.value = q[run.first + r, at + t]
                with tile.right() as (c, t, x), cu.when(_within(key + c, key_count), at + t < size):
                    x.value = k[key + c, at + t]
                tile.accumulate()
            with tile.drain() as (r, c, score):
                i, j = cu.let(run.first + r), cu.let(key + c)
                with cu.when(i < run.stop, _within(j - i + left, slots)):
                    result[i, j - i + left] = cu.select(_within(j, key_count), score, a.fill)


@cu.generator(signatures.BAND_SUM)
def weighted_sum(kernel: cu.Definition, a: Declared, rows: int, columns: int) -> None:
    """Sum `columns` channels of `rows` outputs. The transposed sum finds its weights elsewhere."""
    grid = a.heads, cu.ceil_div(a.length, rows), cu.ceil_div(a.size, columns)
    block, thread = kernel.launch(math.prod(grid, start=a.batch), threads_for(rows, columns))
    batch, head, share, group = unravel(block, *grid)
    band, size, at = Band(a, a.transposed != 0), as_index(a.size), as_index(group * columns)
    tile = ProductTile(thread, rows, columns, a.dtype)

    with runs(a, batch, head, share, rows) as run:
        value, result = run.sequence(a.values), run.sequence(a.out)
        weight = band.by_output_and_source(run.sequence(a.weights))
        begin, end = band.sources(run.first, run.stop - 1, 0, value.shape[0])
        with cu.loop(begin, end, DEPTH, unroll=1) as source:

            def meets(r: Expr, t: Expr) -> Expr:
                return _within(source + t - (run.first + r) + band.back, band.slots)

            with tile.left(adjacent=a.transposed == 0) as (r, t, x):
                i, j = cu.let(run.first + r), cu.let(source + t)
                with cu.when(i < run.stop, j < end, meets(r, t)):
                    x.value = weight[i, j]
            with tile.right(adjacent=False) as (c, t, x), cu.when(source + t < end, at + c < size):
                x.value = value[source + t, at + c]
            # In the band's corners a zero weight is not enough: times infinity it is NaN.
            inside = cu.all_of(meets(rows - 1, 0), meets(0, DEPTH - 1))
            cu.branch(inside, tile.accumulate, lambda: tile.accumulate(meets))

        with tile.drain() as (r, c, total):
            i = cu.let(run.first + r)
            empty = band.empty_slots(i, value.shape[0])
            with cu.when(i < run.stop, at + c < size):
                result[i, at + c] = total + padding(a.fill, empty, a.dtype)
