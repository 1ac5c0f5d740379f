"""The forward pass of tiled attention: each block takes some queries across their keys.

Every option is run-time data, behind a branch that a whole warp takes or skips.
"""

import math
from typing import Any

from longattn._spec.signatures.attention import CUDA_TILED_FORWARD
from longattn.compiler import scoring
from longattn.compiler.cuda import primitives as cu
from longattn.compiler.cuda.primitives import Array, Expr
from longattn.compiler.isa import scalars
from longattn.compiler.kernels.tiled.cuda.elements import choose_path, drop, elements, immoderate
from longattn.compiler.kernels.tiled.cuda.thread_block import ThreadBlock

#: Rescaling waits until a score passes the maximum by this much. float16 holds e ** 11.
_SLACK = 4.0


def generate(name: str, dtype: str, size: int, hold: int, **tile: Any) -> Any:
    """Take an online softmax over the tiles of keys."""
    with cu.Definition(name) as kernel:
        s = scoring.Scoring(kernel.declare(CUDA_TILED_FORWARD, dtype), scalars)
        block = ThreadBlock(kernel, s, size, **tile)
        cores, dropout = block.cores, s.dropout(block.batch, block.head)
        walk = block.walk(block.head, dropout)
        multiply, softmax = cores.multiplier(block.own_tiles[0], bool(hold)), _OnlineSoftmax(block)
        with walk.visits() as visit:
            weights = multiply(visit.tiles[0])
            factor = _make_increasing(block, weights)
            visit.hide([weights], -math.inf)
            softmax.raise_maximum(weights, factor)

            def weigh_values(plain: bool) -> None:
                kept = None if plain else block.kept(dropout, visit)
                softmax.weigh(weights, factor, fused=plain)
                drop(cores, weights, kept)
                cores.accumulate(softmax.sums, weights, visit.tiles[1], size)

            large = immoderate(cores.thread_rows, lambda r: softmax.top[r])
            choose_path(cores, [dropout.active, large], weigh_values)
        softmax.finish()
    return kernel.function


def _make_increasing(block: ThreadBlock, scores: Array) -> Expr:
    """Rewrite products so that a positive factor, which is returned, makes them scores."""
    s = block.scoring
    rewritten = cu.any_of(s.capped, s.a.scale <= 0)
    with cu.when(rewritten):
        with elements(block.cores) as cell:
            scores[cell] = s.scale(scores[cell])
        with cu.when(s.capped), elements(block.cores) as cell:
            scores[cell], _ = s.cap(cu.let(scores[cell]))
    return cu.select(rewritten, 1.0, s.a.scale)


class _OnlineSoftmax:
    """Each row's maximum score so far, and this thread's part of the sums of weights below it."""

    def __init__(self, block: ThreadBlock) -> None:
        self._block, self._cores, self._s = block, block.cores, block.scoring
        cores, s = self._cores, self._s
        self.top, self._total = (cu.registers((cores.thread_rows,), "float32") for _ in range(2))
        self.sums = cores.accumulator(cores.size)
        with cu.unrolled(cores.thread_rows) as r:
            position = cu.let(cu.maximum(block.rows.position(cores.row(r)), 0))
            top, total = s.start((block.batch, block.head, position))
            self.top[r], self._total[r] = top, total * (1 / cores.lanes)
        with cu.when(s.resumes), self._runs() as (cells, place):
            values = s.a.carried_sums.load_vector((block.batch, block.head, *place), len(cells))
            for cell, value in zip(cells, values, strict=True):
                self.sums[cell] = value

    def raise_maximum(self, scores: Array, factor: Expr) -> None:
        """Rescale what has been summed if a maximum has risen."""
        cores = self._cores
        slack = _SLACK if cores.dtype in cu.PTX_HALVES else 0.0
        highest = cu.registers((cores.thread_rows,), "float32", -math.inf, "highest")
        risen = cu.Variable(0)
        with cu.unrolled(cores.thread_rows) as r:
            with cu.unrolled(cores.thread_columns) as c:
                highest[r] = cu.maximum(highest[r], scores[r, c])
            highest[r] = scalars.rounded_product(highest[r], factor)
            risen.value = cu.select(highest[r] - self.top[r] > slack, 1, risen.value)
        with cu.when(cu.warp_any(risen.value != 0)), cu.unrolled(cores.thread_rows) as r:
            top = cu.let(cu.maximum(self.top[r], cu.warp_max(highest[r], cores.lanes)), "top")
            decay = scoring.decay(scalars, self.top[r], top)
            self.top[r] = top
            self._total[r] *= decay
            with cu.unrolled(cores.size // cores.lanes) as d:
                self.sums[r, d] *= decay

    def weigh(self, scores: Array, factor: Expr, fused: bool) -> None:
        cores = self._cores
        with elements(cores) as (r, c):
            if fused:
                scores[r, c] = scalars.fused_exp(scores[r, c], factor, self.top[r])
            else:
                score = scalars.rounded_product(scores[r, c], factor)
                scores[r, c] = scoring.weight(scalars, score, self.top[r])
        if cores.dtype in cu.PTX_HALVES:
            with elements(cores) as (r, c):
                self._total[r] += scores[r, c]
            return
        # As in `PlainCores.accumulate`, small terms meet each other before they meet the total.
        # The threads of a row keep equal shares of it.
        with cu.unrolled(cores.thread_rows) as r:
            part = cu.Variable(0.0, name="part")
            with cu.unrolled(cores.thread_columns) as c:
                part.value += scores[r, c]
            self._total[r] += cu.warp_sum(part.value, cores.lanes) * (1 / cores.lanes)

    def finish(self) -> None:
        """Write the results, or leave the sums for another launch."""
        block, cores, a = self._block, self._cores, self._s.a
        factors = cu.registers((cores.thread_rows,), "float32", name="factors")
        with cu.unrolled(cores.thread_rows) as r:
            total = cu.warp_sum(self._total[r], cores.lanes)
            factors[r], lse = self._s.finish(self.top[r], total)
            query = block.batch, block.head, cu.let(block.rows.position(cores.row(r)))
            with cu.when(cu.all_of(cores.leads_rows, query[2] >= 0)):
                a.lse[query] = lse
                with cu.when(a.suspend != 0):
                    a.carried_softmax.store_vector((*query, 0), [self.top[r], total])

        def suspend() -> None:
            with self._runs() as (cells, place):
                where = block.batch, block.head, *place
                a.carried_sums.store_vector(where, [self.sums[cell] for cell in cells])

        cu.branch(
            a.suspend != 0, suspend, lambda: block.store(self.sums, lambda r: factors[r], 0, a.out)
        )

    def _runs(self) -> Any:
        size = cu.cast(self._s.a.value_size, "int32")
        return self._cores.runs(self._cores.size, size, self._block.rows.position)
