"""Slot products over a band. `longattn.ops._backends.slots` defines them.

Positions that are equal modulo a head's dilation form a sequence of their own, in which the band
has no gaps. A block computes tiles of one such sequence. Positions within it are int32.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from longattn._spec.signatures import products as signatures
from longattn.compiler.cuda import primitives as cu
from longattn.compiler.cuda.primitives import Expr
from longattn.compiler.kernels.products.cuda.tile import DEPTH, ProductTile, threads_for, unravel
from longattn.compiler.kernels.products.padding import padding


@dataclass(frozen=True)
class _Run:
    """Output rows `first` up to `stop` of one sequence."""

    batch: Expr
    head: Expr
    residue: Expr
    dilation: Expr
    first: Expr
    stop: Expr

    def rows(self, tensor: cu.Array) -> cu.Array:
        """Return this sequence's rows of a (batch, length, heads, size) tensor."""
        start = tensor.at(self.batch, self.residue, self.head)
        return start.view(0, (), (tensor.strides[1] * self.dilation, tensor.strides[3]))

    def count(self, length: Expr) -> Expr:
        """Return how many of `length` positions are in this sequence."""
        return _count(length, self.residue, self.dilation)


def _count(length: Expr, residue: Expr, dilation: Expr) -> Expr:
    return cu.let(cu.cast(cu.ceil_div(length - residue, dilation), "int32"))


@contextlib.contextmanager
def _runs(index: Expr, length: Expr, heads: Expr, dilations: cu.Array, rows: int) -> Iterator[_Run]:
    """Loop over a block's runs. Each head gets equally many blocks, whatever its dilation."""
    shares = cu.let(cu.ceil_div(length, rows))
    batch, head, share = unravel(index, heads, shares)
    dilation = cu.let(cu.cast(dilations[head], "int64"))
    runs_each = cu.let(cu.ceil_div(cu.ceil_div(length, dilation), rows))
    with cu.loop(share, cu.minimum(dilation, length) * runs_each, shares, unroll=1) as n:
        residue, run = unravel(n, runs_each)
        first = cu.let(cu.cast(run, "int32") * rows)
        stop = cu.let(cu.minimum(first + rows, _count(length, residue, dilation)))
        with cu.when(first < stop):
            yield _Run(batch, head, residue, dilation, first, stop)


def _within(value: Expr, stop: Expr) -> Expr:
    return cu.all_of(value >= 0, value < stop)


def scores(name: str, dtype: str, rows: int, columns: int) -> Any:
    """Take `rows` queries across their band, `columns` keys at a time."""
    with cu.Definition(name) as kernel:
        a = kernel.declare(signatures.BAND_SCORES, dtype)
        left, blocks = a.left, a.batch * a.heads * cu.ceil_div(a.length, rows)
        block, thread = kernel.launch(blocks, threads_for(rows, columns))
        size, slots = (cu.let(cu.cast(count, "int32")) for count in (a.size, a.slots))
        tile = ProductTile(thread, rows, columns, dtype)

        with _runs(block, a.length, a.heads, a.dilations, rows) as run:
            q, k, result = map(run.rows, (a.queries, a.keys, a.out))
            key_count = run.count(a.key_length)
            # Keys beyond the ends are visited too, so that their slots get filled.
            with cu.loop(run.first - left, run.stop - 1 - left + slots, columns, unroll=1) as key:
                any_real = cu.all_of(key + columns > 0, key < key_count)
                with cu.when(any_real), cu.loop(0, size, DEPTH, unroll=1) as at:
                    tile.stage_left(
                        lambda r, t: (
                            cu.all_of(run.first + r < run.stop, at + t < size),
                            lambda: q[run.first + r, at + t],
                        )
                    )
                    tile.stage_right(
                        lambda c, t: (
                            cu.all_of(_within(key + c, key_count), at + t < size),
                            lambda: k[key + c, at + t],
                        )
                    )
                    tile.accumulate()
                with tile.drain() as (r, c, score):
                    i, j = cu.let(run.first + r), cu.let(key + c)
                    with cu.when(cu.all_of(i < run.stop, _within(j - i + left, slots))):
                        result[i, j - i + left] = cu.select(_within(j, key_count), score, a.fill)
    return kernel.function


def weighted_sum(name: str, dtype: str, rows: int, columns: int) -> Any:
    """Sum `columns` channels of `rows` outputs. The transposed sum finds its weights elsewhere."""
    with cu.Definition(name) as kernel:
        a = kernel.declare(signatures.BAND_SUM, dtype)
        left, transposed, groups = a.left, a.transposed != 0, cu.ceil_div(a.size, columns)
        blocks = a.batch * a.heads * cu.ceil_div(a.length, rows) * groups
        block, thread = kernel.launch(blocks, threads_for(rows, columns))
        block, group = unravel(block, groups)
        size, slots, at = (cu.let(cu.cast(x, "int32")) for x in (a.size, a.slots, group * columns))
        # Output `i` meets the sources from `i - back` up to `i - back + slots`.
        back = cu.let(cu.select(transposed, slots - 1 - left, left))
        tile = ProductTile(thread, rows, columns, dtype)

        with _runs(block, a.length, a.heads, a.dilations, rows) as run:
            weight, value, result = map(run.rows, (a.weights, a.values, a.out))
            count = run.count(a.source_length)
            begin = cu.maximum(run.first - back, 0)
            end = cu.let(cu.minimum(run.stop - 1 - back + slots, count))
            with cu.loop(begin, end, DEPTH, unroll=1) as source:

                def meets(r: Expr, t: Expr) -> Expr:
                    return _within(source + t - (run.first + r) + back, slots)

                def weight_of(r: Expr, t: Expr) -> Any:
                    i, j = cu.let(run.first + r), cu.let(source + t)
                    where = cu.select(transposed, j, i), cu.select(transposed, i - j, j - i) + left
                    return cu.all_of(i < run.stop, j < end, meets(r, t)), lambda: weight[where]

                tile.stage_left(weight_of, terms_adjacent=cu.negate(transposed))
                tile.stage_right(
                    lambda c, t: (
                        cu.all_of(source + t < end, at + c < size),
                        lambda: value[source + t, at + c],
                    ),
                    terms_adjacent=False,
                )
                # In the band's corners a zero weight is not enough: times infinity it is NaN.
                inside = cu.all_of(meets(rows - 1, 0), meets(0, DEPTH - 1))
                cu.branch(inside, tile.accumulate, lambda: tile.accumulate(meets))

            with tile.drain() as (r, c, total):
                i = cu.let(run.first + r)
                met = cu.minimum(i - back + slots, count) - cu.maximum(i - back, 0)
                with cu.when(cu.all_of(i < run.stop, at + c < size)):
                    result[i, at + c] = total + padding(a.fill, slots - cu.maximum(met, 0), dtype)
    return kernel.function
