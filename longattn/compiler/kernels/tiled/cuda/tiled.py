"""Fused attention over tiles, for Window and BlockSparse, in four kernels.

`forward` and `backward_query` give each block some queries, and `backward_key` some keys, so
every result has one writer and no atomics are needed. `statistics` prepares the backward pair.
Every option is run-time data, behind a branch that a whole warp takes or skips.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from longattn.compiler.cuda import primitives as cu
from longattn.compiler.cuda import scoring
from longattn.compiler.cuda.primitives import Array, Expr
from longattn.compiler.cuda.scoring import LOG2_E
from longattn.compiler.isa.cores import THREADS, Cores
from longattn.compiler.kernels.tiled.cuda.block import OFF, Block, Shapes, Statistics
from longattn.compiler.kernels.tiled.cuda.walk import Visit

_LOWEST = -3e38  # A running maximum starts finite, so that it never meets -inf - -inf.
#: Up to this size of score, one fused multiply-add is accurate enough for a 16-bit weight.
_MODERATE = 256.0
#: Rescaling waits until a score passes the maximum by this much. float16 holds e ** 11.
_SLACK = 4.0

#: Gives a value for a thread's element (r, c).
PerElement = Callable[[Expr, Expr], Expr]


def forward(name: str, dtype: str, size: int, hold: int, **tile: int) -> Any:
    """(query, key, value, out, lse, *options): online softmax over the tiles of keys."""
    with cu.Definition(name) as kernel:
        shapes = Shapes(dtype)
        query, key, value = shapes.inputs()
        out = shapes.per_query("out", shapes.value_size)
        lse = shapes.scalars("lse")
        block = Block(kernel, shapes, size, [query], [key, value], table=None, **tile)
        cores, head = block.cores, block.head

        dropout = block.dropout(head)
        walk = block.walk(head, block.key_head, dropout)
        score = cores.multiplier(block.own_tiles[0], bool(hold))
        softmax, sums = _OnlineSoftmax(cores), cores.accumulator(size)
        with walk.visits() as visit:
            weights = score(visit.tiles[0])
            factor = _make_increasing(block, weights)
            visit.hide(weights, -math.inf)
            largest = softmax.raise_maximum(weights, factor, sums)

            def weigh_values(plain: bool) -> None:
                kept = None if plain else block.kept(dropout, visit)
                softmax.weigh(weights, factor, fused=plain)
                _drop(cores, weights, kept)
                cores.accumulate(sums, weights, visit.tiles[1], size)

            _choose_path(cores, [dropout.active, largest > _MODERATE], weigh_values)

        factors = softmax.finish(block, lse.at(block.batch, head))
        block.store(sums, lambda r: factors[r], 0, out)
    return kernel.function


def _choose_path(cores: Cores, exceptions: list[Expr], body: Callable[[bool], None]) -> None:
    """Run `body(plain=True)` unless an exception holds for some thread of the warp.

    The plain path has no branch, so its exponentials overlap its products. float32 spends its
    time in the products, and has only the general path.
    """
    if cores.dtype in cu.PTX_HALVES:
        cu.branch(cu.warp_any(cu.any_of(*exceptions)), lambda: body(False), lambda: body(True))
    else:
        body(False)


def _exponentiate(cores: Cores, scores: Array, factor: Expr, base: PerElement, fused: bool) -> None:
    """`scores = exp(scores * factor - base)`.

    Unfused, the score is rounded first, so that it cancels a maximum of any size exactly.
    """
    with _elements(cores) as (r, c):
        if fused:
            exponent = _fma(scores[r, c], factor * LOG2_E, base(r, c) * -LOG2_E)
        else:
            exponent = (_rounded_product(scores[r, c], factor) - base(r, c)) * LOG2_E
        scores[r, c] = scoring.exp2(exponent)


def _cap(block: Block, scores: Array) -> None:
    """Turn products into soft-capped scores, divided by the cap."""
    with _elements(block.cores) as cell:
        scores[cell] = scoring.tanh(scores[cell] * block.scale_over_cap)


def _make_increasing(block: Block, scores: Array) -> Expr:
    """Rewrite products so that a positive factor, which is returned, makes them scores."""
    with cu.when(block.capped):
        _cap(block, scores)
    with cu.when(block.factor <= 0), _elements(block.cores) as cell:
        scores[cell] *= block.factor
    return cu.select(block.factor <= 0, 1.0, block.factor)


class _OnlineSoftmax:
    """Each row's maximum score so far, and this thread's part of the sum of weights below it."""

    def __init__(self, cores: Cores) -> None:
        self._cores = cores
        self._top = cu.registers((cores.thread_rows,), "float32", _LOWEST, "top")
        self._total = cu.registers((cores.thread_rows,), "float32", 0, "total")

    def raise_maximum(self, scores: Array, factor: Expr, sums: Array) -> Expr:
        """Rescale what has been summed if a maximum has risen. Return the largest one's size."""
        cores = self._cores
        slack = _SLACK if cores.dtype in cu.PTX_HALVES else 0.0
        highest = cu.registers((cores.thread_rows,), "float32", -math.inf, "highest")
        risen = cu.Variable(0)
        with cu.unrolled(cores.thread_rows) as r:
            with cu.unrolled(cores.thread_columns) as c:
                highest[r] = cu.maximum(highest[r], scores[r, c])
            highest[r] = _rounded_product(highest[r], factor)
            risen.value = cu.select(highest[r] - self._top[r] > slack, 1, risen.value)
        with cu.when(cu.warp_any(risen.value != 0)), cu.unrolled(cores.thread_rows) as r:
            top = cu.let(cu.maximum(self._top[r], cu.warp_max(highest[r], cores.lanes)), "top")
            decay = cu.let(scoring.exp2((self._top[r] - top) * LOG2_E), "decay")
            self._top[r] = top
            self._total[r] *= decay
            with cu.unrolled(cores.size // cores.lanes) as d:
                sums[r, d] *= decay
        return _largest(cores.thread_rows, lambda r: self._top[r])

    def weigh(self, scores: Array, factor: Expr, fused: bool) -> None:
        _exponentiate(self._cores, scores, factor, lambda r, c: self._top[r], fused)
        cores = self._cores
        if cores.dtype in cu.PTX_HALVES:
            with _elements(cores) as (r, c):
                self._total[r] += scores[r, c]
            return
        # As in `PlainCores.accumulate`, small terms meet each other before they meet the total.
        # The threads of a row keep equal shares of it.
        with cu.unrolled(cores.thread_rows) as r:
            part = cu.Variable(0.0, name="part")
            with cu.unrolled(cores.thread_columns) as c:
                part.value += scores[r, c]
            self._total[r] += cu.warp_sum(part.value, cores.lanes) * (1 / cores.lanes)

    def finish(self, block: Block, lse: Array) -> Array:
        """Store the log-sum-exp, and return the factor that normalises each row."""
        cores = self._cores
        factors = cu.registers((cores.thread_rows,), "float32", name="factors")
        with cu.unrolled(cores.thread_rows) as r:
            total = cu.warp_sum(self._total[r], cores.lanes)
            empty = cu.let(cu.any_of(block.rows.idle(r), total == 0))
            factors[r] = cu.select(empty, 0, block.boost / total)
            position = cu.let(block.rows.position(cores.row(r)))
            with cu.when(cu.all_of(cores.leads_rows, position >= 0)):
                natural = self._top[r] + scoring.log2(total) * scoring.LN_2
                lse[position] = cu.select(empty, -math.inf, natural)
        return factors


def statistics(name: str, dtype: str) -> Any:
    """(out, grad_out, lse, grad_lse, statistics): what `block.Statistics` reads, for each query."""
    team, chunk = 8, 16 // cu.ITEM_BYTES[dtype]
    with cu.Definition(name) as kernel:
        shapes = Shapes(dtype)
        out, grad_out = (shapes.per_query(x, shapes.value_size).array for x in ("out", "grad_out"))
        lse = shapes.scalars("lse")
        given, *rest = cu.sizes("given n0 n1")
        grad_lse = cu.tensor("grad_lse", (given, *rest), "float32", "contiguous")
        result = shapes.scalars("statistics", 2)
        tiles = cu.cast(cu.ceil_div(shapes.queries, THREADS // team), "int32")
        block, thread = kernel.launch(shapes.batch * shapes.heads * tiles, THREADS)

        batch, head, tile = cu.unravel(block, shapes.heads, tiles)
        position = cu.let(tile * (THREADS // team) + cu.div(thread, team))
        index, real, total = (batch, head, position), position < shapes.queries, cu.Variable(0.0)
        first, end = cu.mod(thread, team) * chunk, cu.cast(shapes.value_size, "int32")
        with cu.when(real), cu.loop(first, end, team * chunk) as column:
            pair = (_load_chunk(x.at(*index), column) for x in (out, grad_out))
            for x, y in zip(*pair, strict=True):
                total.value += x * y
        delta = cu.Variable(cu.warp_sum(total.value, team))
        with cu.when(cu.all_of(real, first == 0)):
            with cu.when(given > 0):
                delta.value -= grad_lse[index]
            off = cu.let(cu.any_of(lse[index] == math.inf, lse[index] == -math.inf))
            values = cu.select(off, OFF, lse[index]), cu.select(off, 0, delta.value)
            result.store_vector(index, values)
    return kernel.function


def _load_chunk(row: Array, column: Expr) -> list[Expr]:
    if row.dtype not in cu.PTX_HALVES:
        return row.load_vector(column, 4)
    words = row.words(column).load_vector(0, 4)
    halves = [word >> cu.const(shift, "uint32") for word in words for shift in (0, 16)]
    return [cu.widen(cu.cast(half, "uint16"), row.dtype) for half in halves]


def backward_query(name: str, dtype: str, size: int, hold: int, **tile: int) -> Any:
    """(query, key, value, grad_out, statistics, grad_query, *options)."""
    with cu.Definition(name) as kernel:
        shapes = Shapes(dtype)
        query, key, value = shapes.inputs()
        grad_out = shapes.per_query("grad_out", shapes.value_size)
        table = shapes.scalars("statistics", 2)
        grad_query = shapes.per_query("grad_query", shapes.key_size)
        block = Block(kernel, shapes, size, [query, grad_out], [key, value], table=table, **tile)
        cores, head = block.cores, block.head

        known = _row_statistics(block, Statistics(shapes.queries, table.at(block.batch, head)))
        dropout = block.dropout(head)
        walk = block.walk(head, block.key_head, dropout)
        products = [cores.multiplier(own, bool(hold)) for own in block.own_tiles]
        largest = _largest(cores.thread_rows, lambda r: known[Statistics.LSE, r])
        sums = cores.accumulator(size)
        with walk.visits() as visit:
            step = _Gradients(block, visit, dropout, products, lambda field, r, c: known[field, r])
            step.run(
                largest, lambda weights, grads: cores.accumulate(sums, grads, visit.tiles[0], size)
            )
        block.store(sums, lambda r: block.scale, 0, grad_query)
    return kernel.function


def _row_statistics(block: Block, side: Statistics) -> Array:
    known = cu.registers((side.extras, block.cores.thread_rows), "float32", name="known")
    with cu.unrolled(block.cores.thread_rows) as r:
        position = cu.let(block.rows.position(block.cores.row(r)))
        for field, value in enumerate(side.fetch(position, position >= 0)[1]):
            known[field, r] = value
    return known


def backward_key(name: str, dtype: str, size: int, hold: int, **tile: int) -> Any:
    """(query, key, value, grad_out, statistics, grad_key, grad_value, *options).

    Each head of the results sums over its share of the query heads. Where two full rows of sums
    would not fit in registers, two blocks take half of the head size each.
    """
    parts = 2 if dtype in cu.PTX_HALVES and size > 128 else 1
    with cu.Definition(name) as kernel:
        shapes = Shapes(dtype)
        query, key, value = shapes.inputs()
        grad_out = shapes.per_query("grad_out", shapes.value_size)
        table = shapes.scalars("statistics", 2)
        (heads,) = cu.sizes("result_heads")
        grad_key = shapes.per_key("grad_key", shapes.key_size, heads)
        grad_value = shapes.per_key("grad_value", shapes.value_size, heads)
        own, visited = [key, value], [query, grad_out]
        block = Block(kernel, shapes, size, own, visited, table, heads, parts, **tile)
        cores, width = block.cores, size // parts

        key_sums, value_sums = cores.accumulator(width), cores.accumulator(width)
        with cu.loop(block.head * block.share, (block.head + 1) * block.share, unroll=1) as head:
            dropout = block.dropout(head)
            walk = block.walk(head, head, dropout)
            products = [cores.multiplier(own, bool(hold)) for own in block.own_tiles]
            with walk.visits() as visit:
                queries, grad_outs = (x.shifted(block.first_column) for x in visit.tiles)

                def accumulate(weights: Array, grads: Array) -> None:
                    cores.accumulate(value_sums, weights, grad_outs, width)
                    cores.accumulate(key_sums, grads, queries, width)

                step = _Gradients(
                    block, visit, dropout, products, lambda f, r, c: visit.extra(f, c)
                )
                largest = _largest(cores.thread_columns, lambda c: visit.extra(Statistics.LSE, c))
                step.run(largest, accumulate)
        block.store(key_sums, lambda r: block.scale, 0, grad_key)
        block.store(value_sums, lambda r: block.boost, 1, grad_value)
    return kernel.function


@dataclass(frozen=True)
class _Gradients:
    """Recomputes one tile's weights, and finds the gradients of its scores."""

    block: Block
    visit: Visit
    dropout: scoring.Dropout
    products: list[Callable[[Array], Array]]  # For query . key, and for grad_out . value.
    known: Callable[[int, Expr, Expr], Expr]  # A field of the statistics, for an element.

    def run(self, largest: Expr, use: Callable[[Array, Array], None]) -> None:
        """Pass on the weights that dropout keeps, and the gradients before scaling.

        `largest` is the size of the largest log-sum-exp among the thread's elements.
        """
        exceptions = [self.visit.on_edge, self.dropout.active, self.block.capped]
        exceptions.append(largest > _MODERATE)
        _choose_path(self.block.cores, exceptions, lambda plain: use(*self._compute(plain)))

    def _lse(self, r: Expr, c: Expr) -> Expr:
        return self.known(Statistics.LSE, r, c)

    def _compute(self, plain: bool) -> tuple[Array, Array]:
        block, cores = self.block, self.block.cores
        kept = None if plain else block.kept(self.dropout, self.visit)
        scores, grads = (f(tile) for f, tile in zip(self.products, self.visit.tiles, strict=True))
        if not plain:
            with cu.when(self.dropout.active):
                _drop(cores, grads, kept)
                with _elements(cores) as cell:
                    grads[cell] *= block.boost
        with _elements(cores) as (r, c):
            grads[r, c] -= self.known(Statistics.DELTA, r, c)
        if not plain:
            with cu.when(block.capped):
                _cap(block, scores)
                with _elements(cores) as cell:
                    grads[cell] *= _fma(scores[cell], -scores[cell], 1.0)
        _exponentiate(cores, scores, block.factor, self._lse, fused=plain)
        if not plain:
            self.visit.hide(scores, 0.0)
        with _elements(cores) as cell:
            grads[cell] *= scores[cell]
        _drop(cores, scores, kept)
        return scores, grads


def _drop(cores: Cores, values: Array, kept: Array | None) -> None:
    """Zero what dropout drops. Behind a branch, weights would stay in registers twice over."""
    if kept is None:
        return
    with _elements(cores) as (r, c):
        bit = kept[r] & (cu.const(1, "uint32") << cu.cast(c, "uint32"))
        values[r, c] = cu.select(bit != cu.const(0, "uint32"), values[r, c], 0)


def _elements(cores: Cores) -> Any:
    return cu.each(cores.thread_rows, cores.thread_columns)


def _fma(a: Expr, b: Expr, c: Expr) -> Expr:
    return cu.call("float32", "fmaf", a, b, cu.cast(c, "float32"))


def _rounded_product(a: Expr, b: Expr) -> Expr:
    """A product that the compiler may not fuse with what follows."""
    return cu.call("float32", "__fmul_rn", a, b)


def _largest(count: int, value: Callable[[Expr], Expr]) -> Expr:
    """Return the largest magnitude among `count` values."""
    largest = cu.Variable(0.0, name="largest")
    with cu.unrolled(count) as i:
        largest.value = cu.maximum(largest.value, cu.call("float32", "fabsf", value(i)))
    return largest.value
