"""The backward pass of tiled attention, in three kernels.

`statistics` prepares the other two. `query` gives each block some queries, and `key` some keys, so
every result has one writer and no atomics are needed.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from longattn._spec.signatures import GRAIN_BYTES
from longattn._spec.signatures import attention as signatures
from longattn.compiler import scoring
from longattn.compiler.cuda import primitives as cu
from longattn.compiler.cuda.primitives import Array, Expr
from longattn.compiler.isa import scalars
from longattn.compiler.isa.warp_cores import THREADS
from longattn.compiler.kernels.tiled.cuda.elements import choose_path, drop, elements, immoderate
from longattn.compiler.kernels.tiled.cuda.thread_block import OFF, Statistics, ThreadBlock
from longattn.compiler.kernels.tiled.cuda.walk import Visit


def statistics(name: str, dtype: str) -> Any:
    """Write what `Statistics` reads, for each query."""
    team, grain = 8, GRAIN_BYTES // cu.ITEM_BYTES[dtype]
    with cu.Definition(name) as kernel:
        a = kernel.declare(signatures.CUDA_TILED_STATISTICS, dtype)
        tiles = cu.ceil_div(a.queries, THREADS // team)
        block, thread = kernel.launch(a.batch * a.heads * tiles, THREADS)

        batch, head, tile = cu.unravel(block, a.heads, tiles)
        position = cu.let(tile * (THREADS // team) + cu.div(thread, team))
        where, real, total = (batch, head, position), position < a.queries, cu.Variable(0.0)
        first, end = cu.mod(thread, team) * grain, cu.cast(a.value_size, "int32")
        with cu.when(real), cu.loop(first, end, team * grain) as column:
            rows = (x.at(*where).words(column).load_vector(0, 4) for x in (a.out, a.grad_out))
            for x, y in zip(*(cu.unpack(words, dtype) for words in rows), strict=True):
                total.value += x * y
        dot = cu.warp_sum(total.value, team)
        with cu.when(cu.all_of(real, first == 0)):
            off, delta = cu.let(scoring.is_off(a.lse[where])), scoring.delta(a, where, dot)
            values = cu.select(off, OFF, a.lse[where]), cu.select(off, 0, delta)
            a.statistics.store_vector((*where, 0), values)
    return kernel.function


def query(name: str, dtype: str, size: int, hold: int, **tile: Any) -> Any:
    """Write `grad_query`."""
    with cu.Definition(name) as kernel:
        s = scoring.Scoring(kernel.declare(signatures.CUDA_TILED_BACKWARD_QUERY, dtype), scalars)
        block = ThreadBlock(kernel, s, size, backward=True, **tile)
        cores = block.cores
        known = cu.registers((Statistics.extras, cores.thread_rows), "float32", name="known")
        with cu.unrolled(cores.thread_rows) as r:
            position = cu.let(block.rows.position(cores.row(r)))
            for field, value in enumerate(block.rows.side.fetch(position, position >= 0)[1]):
                known[field, r] = value

        dropout = s.dropout(block.batch, block.head)
        walk = block.walk(block.head, dropout)
        products = [cores.multiplier(own, bool(hold)) for own in block.own_tiles]
        large = immoderate(cores.thread_rows, lambda r: known[Statistics.LSE, r])
        sums = cores.accumulator(size)
        with walk.visits() as visit:
            step = _Gradients(block, visit, dropout, products, lambda field, r, c: known[field, r])
            step.run(large, lambda _, grads: cores.accumulate(sums, grads, visit.tiles[0], size))
        block.store_gradient(sums, s.a.scale, 0, s.a.grad_query)
    return kernel.function


def key(name: str, dtype: str, size: int, hold: int, **tile: Any) -> Any:
    """Write `grad_key` and `grad_value`. Each of their heads sums over some query heads.

    Where two full rows of sums would not fit in registers, two blocks take half of them each.
    """
    parts = 2 if dtype in cu.PTX_HALVES and size > 128 else 1
    with cu.Definition(name) as kernel:
        s = scoring.Scoring(kernel.declare(signatures.CUDA_TILED_BACKWARD_KEY, dtype), scalars)
        block = ThreadBlock(kernel, s, size, backward=True, owns_keys=True, parts=parts, **tile)
        cores, width = block.cores, size // parts

        key_sums, value_sums = cores.accumulator(width), cores.accumulator(width)
        with cu.loop(
            block.head * block.heads_each, (block.head + 1) * block.heads_each, unroll=1
        ) as head:
            dropout = s.dropout(block.batch, head)
            walk = block.walk(head, dropout)
            products = [cores.multiplier(own, bool(hold)) for own in block.own_tiles]
            with walk.visits() as visit:
                queries, grad_outs = (x.moved(block.first_column) for x in visit.tiles)

                def accumulate(weights: Array, grads: Array) -> None:
                    cores.accumulate(value_sums, weights, grad_outs, width)
                    cores.accumulate(key_sums, grads, queries, width)

                step = _Gradients(
                    block, visit, dropout, products, lambda f, r, c: visit.extra(f, c)
                )
                large = immoderate(cores.thread_columns, lambda c: visit.extra(Statistics.LSE, c))
                step.run(large, accumulate)
        block.store_gradient(key_sums, s.a.scale, 0, s.a.grad_key)
        block.store_gradient(value_sums, s.a.boost, 1, s.a.grad_value)
    return kernel.function


@dataclass(frozen=True)
class _Gradients:
    """Recomputes one tile's weights, and finds the gradients of its scores."""

    block: ThreadBlock
    visit: Visit
    dropout: scoring.Dropout
    products: list[Callable[[Array], Array]]  # For query . key, and for grad_out . value.
    known: Callable[[int, Expr, Expr], Expr]  # A field of the statistics, for an element.

    def run(self, large: Expr, use: Callable[[Array, Array], None]) -> None:
        """Pass on the weights that dropout keeps, and the gradients before scaling."""
        exceptions = [self.visit.on_edge, self.dropout.active, self.block.scoring.capped, large]
        choose_path(self.block.cores, exceptions, lambda plain: use(*self._compute(plain)))

    def _compute(self, plain: bool) -> tuple[Array, Array]:
        s, cores = self.block.scoring, self.block.cores
        kept = None if plain else self.block.kept(self.dropout, self.visit)
        scores, grads = (f(tile) for f, tile in zip(self.products, self.visit.tiles, strict=True))

        def differentiate(capped: bool) -> None:
            with elements(cores) as (r, c):
                lse, delta = (self.known(field, r, c) for field in range(Statistics.extras))
                score = cu.let(s.scale(scores[r, c]))
                score, slope = s.cap(score) if capped else (score, 1.0)
                if plain:
                    scores[r, c] = scalars.fused_exp(scores[r, c], s.a.scale, lse)
                else:
                    scores[r, c] = scoring.final_weight(scalars, score, lse)
                grads[r, c] = scoring.score_gradient(scores[r, c], grads[r, c], delta) * slope

        if plain:
            differentiate(capped=False)
            return scores, grads
        with cu.when(self.dropout.active):
            drop(cores, grads, kept)
            with elements(cores) as cell:
                grads[cell] *= s.a.boost
        cu.branch(s.capped, lambda: differentiate(True), lambda: differentiate(False))
        self.visit.hide([scores, grads], 0.0)
        drop(cores, scores, kept)
        return scores, grads
