"""The backward pass of tiled attention, in four kernels.

`statistics` prepares the others. `query` and `bias` give each block some queries, and `key` some
keys, so every result has one writer and no atomics are needed.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from longattn._spec.signatures import GRAIN_BYTES
from longattn._spec.signatures import attention as signatures
from longattn.compiler import scoring
from longattn.compiler.cuda import primitives as cu
from longattn.compiler.cuda.primitives import Array, Expr
from longattn.compiler.ir import Declared
from longattn.compiler.isa import scalars
from longattn.compiler.kernels.tiled.cuda.elements import choose_path, drop, elements, immoderate
from longattn.compiler.kernels.tiled.cuda.thread_block import OFF, Statistics, ThreadBlock
from longattn.compiler.kernels.tiled.cuda.visit import Products, Visit

_THREADS = 128


@cu.generator(signatures.CUDA_TILED_STATISTICS)
def statistics(kernel: cu.Definition, a: Declared) -> None:
    """Write what `Statistics` reads, for each query."""
    team, grain = 8, GRAIN_BYTES // cu.ITEM_BYTES[a.dtype]
    tiles = cu.ceil_div(a.queries, _THREADS // team)
    block, thread = kernel.launch(a.batch * a.heads * tiles, _THREADS)

    batch, head, tile = cu.unravel(block, a.heads, tiles)
    position = cu.let(tile * (_THREADS // team) + cu.div(thread, team))
    where, real, total = (batch, head, position), position < a.queries, cu.Variable(0.0)
    first, end = cu.mod(thread, team) * grain, cu.cast(a.value_size, "int32")
    with cu.when(real), cu.loop(first, end, team * grain) as column:
        rows = (x.at(*where).words(column).load_vector(0, 4) for x in (a.out, a.grad_out))
        for x, y in zip(*(cu.unpack(words, a.dtype) for words in rows), strict=True):
            total.value += x * y
    dot = cu.warp_sum(total.value, team)
    with cu.when(real, first == 0):
        off, delta = cu.let(scoring.is_off(a.lse[where])), scoring.delta(a, where, dot)
        values = cu.select(off, OFF, a.lse[where]), cu.select(off, 0, delta)
        a.statistics.store_vector((*where, 0), values)


@cu.generator(signatures.CUDA_TILED_BACKWARD_QUERY)
def query(kernel: cu.Definition, a: Declared, size: int, **tile: Any) -> None:
    """Write `grad_query`."""
    block = ThreadBlock(kernel, a, size, [a.grad_query], [0], queries=Statistics, **tile)
    known, sums = _of_rows(block), block.cores.accumulator(size)
    large = immoderate(block.cores.thread_rows, lambda r: known(Statistics.LSE, r, 0))
    with block.visits() as (visit, multiply):
        step = _Gradients(block, visit, known)
        step.run(multiply, large, lambda _, grads: block.accumulate(sums, grads, visit, 0))
    block.store_gradient(sums, a.scale, 0, a.grad_query, a.split_sums)


@cu.generator(signatures.CUDA_TILED_BACKWARD_KEY)
def key(kernel: cu.Definition, a: Declared, size: int, **tile: Any) -> None:
    """Write `grad_key` and `grad_value`. Each of their heads sums over some query heads.

    Where two full rows of sums would not fit in registers, two blocks take half of them each.
    """
    width = min(size, 128) if a.dtype in cu.PTX_HALVES else size
    tile |= {"queries": Statistics, "owns_keys": True, "width": width}
    block = ThreadBlock(kernel, a, size, [a.grad_key, a.grad_value], [0, 1], **tile)
    key_sums, value_sums = (block.cores.accumulator(width) for _ in range(2))
    with block.visits() as (visit, multiply):

        def accumulate(weights: Array, grads: Array) -> None:
            block.accumulate(value_sums, weights, visit, 1)
            block.accumulate(key_sums, grads, visit, 0)

        step = _Gradients(block, visit, lambda field, r, c: visit.extra(field, c))
        step.run(multiply, visit.immoderate, accumulate)
    block.store_gradient(key_sums, a.scale, 0, a.grad_key, a.split_sums)
    block.store_gradient(value_sums, a.boost, 1, a.grad_value, a.split_value_sums)


class _Wave(Statistics):
    """The queries that have a row in `grad_bias`."""

    def wanted(self, position: Expr) -> Expr:
        a = self.scoring.a
        return cu.all_of(position >= a.first_query, position - a.first_query < a.bias_rows)


@cu.generator(signatures.CUDA_TILED_BACKWARD_BIAS)
def bias(kernel: cu.Definition, a: Declared, **tile: Any) -> None:
    """Add to `grad_bias`, for a head of any size."""
    block = ThreadBlock(kernel, a, cu.WARP, [], [], queries=_Wave, wide=1, **tile)
    known, member = _of_rows(block), cu.mod(block.cores.lane, block.cores.lanes)
    with block.visits() as (visit, multiply):
        kept, (scores, grads) = visit.kept(), multiply()
        _Gradients(block, visit, known).general(kept, scores, grads, sloped=False)
        with visit.queries() as (query, keys):
            own, row = scoring.Bias(block.scoring, query), (*query[:2], query[2] - a.first_query)
            with keys() as (cell, key):
                counts = cu.all_of(cu.negate(block.rows.idle(cell[0])), grads[cell] != 0)
                with cu.when(counts):
                    a.grad_bias[(*row, own.index(key, member))] += grads[cell] * own.factor(key)


def _of_rows(block: ThreadBlock) -> Callable[[int, Expr, Expr], Expr]:
    """Keep the statistics of a thread's queries in registers."""
    cores = block.cores
    known = cu.registers((Statistics.extras, cores.thread_rows), "float32", name="known")
    with cu.unrolled(cores.thread_rows) as r:
        for field, value in enumerate(block.side.fetch(block.rows.place(cores.row(r)))[1]):
            known[field, r] = value
    return lambda field, r, c: known[field, r]


@dataclass(frozen=True)
class _Gradients:
    """Turns a tile's query . key into weights, and its grad_out . value into score gradients."""

    block: ThreadBlock
    visit: Visit
    known: Callable[[int, Expr, Expr], Expr]  # A field of the statistics, for an element.

    def run(self, multiply: Products, large: Expr, use: Callable[[Array, Array], None]) -> None:
        """Pass on the weights that dropout keeps, and the gradients before scaling."""
        s, cores = self.block.scoring, self.block.cores
        # Warps that multiply together may take different paths, but only between their products.
        # Other warps multiply within a path, where exponentials can overlap the products.
        joint = multiply() if cores.together > 1 else None

        def path(plain: bool) -> None:
            kept = None if plain else self.visit.kept()
            scores, grads = joint or multiply()
            if kept is None:
                self._plain(scores, grads)
            else:
                self.general(kept, scores, grads)
            if not joint:
                use(scores, grads)
            elif plain:  # Here a branch for the edge cannot hold the products up.
                self.visit.hide([scores, grads], 0.0)

        edge = [] if joint else [self.visit.on_edge]
        exceptional = cu.warp_any(cu.any_of(s.dropping, s.capped, s.biased, large, *edge))
        choose_path(cores, exceptional, lambda: path(False), lambda: path(True))
        if joint:
            use(*joint)

    def _plain(self, scores: Array, grads: Array) -> None:
        with elements(self.block.cores) as cell:
            lse, delta = (self.known(field, *cell) for field in range(Statistics.extras))
            scores[cell] = scalars.fused_exp(scores[cell], self.block.scoring.a.scale, lse)
            grads[cell] = scoring.score_gradient(scores[cell], grads[cell], delta)

    def general(self, kept: Array, scores: Array, grads: Array, sloped: bool = True) -> None:
        """Unless `sloped`, the gradients are those of the scores after the cap."""
        s, cores = self.block.scoring, self.block.cores
        with cu.when(s.dropping):
            drop(cores, grads, kept)
            with elements(cores) as cell:
                grads[cell] *= s.a.boost
        with elements(cores) as cell:  # The weight follows, so that no slope needs a register.
            delta = self.known(Statistics.DELTA, *cell)
            scores[cell] = s.scale(scores[cell])
            grads[cell] = scoring.score_gradient(1.0, grads[cell], delta)
        with cu.when(s.capped), elements(cores) as cell:
            scores[cell], slope = s.cap(cu.let(scores[cell]))
            grads[cell] *= slope if sloped else 1.0
        self.visit.add_bias(scores)
        with elements(cores) as cell:
            lse = self.known(Statistics.LSE, *cell)
            scores[cell] = scoring.final_weight(scalars, scores[cell], lse)
            grads[cell] *= scores[cell]
        self.visit.hide([scores, grads], 0.0)
        drop(cores, scores, kept)
