"""The forward pass of tiled attention: each block takes some queries across their keys.

Every option is run-time data, behind a branch that a whole warp takes or skips.
"""

import math
from typing import Any

from longattn._spec.signatures.attention import CUDA_TILED_FORWARD
from longattn.compiler import scoring
from longattn.compiler.cuda import primitives as cu
from longattn.compiler.cuda.primitives import Array, Expr
from longattn.compiler.ir import Declared
from longattn.compiler.isa import scalars
from longattn.compiler.kernels.tiled.cuda.elements import choose_path, drop, elements, immoderate
from longattn.compiler.kernels.tiled.cuda.thread_block import ThreadBlock
from longattn.compiler.kernels.tiled.cuda.visit import Visit

#: Rescaling waits until a score passes the maximum by this much. float16 holds e ** 11.
_SLACK = 4.0
#: Where no maximum is sought, a thread's weights in one row of a tile may add up to this.
_HEAVIEST = 2.0**15
_VALUES = 1  # After the keys.


@cu.generator(CUDA_TILED_FORWARD)
def generate(kernel: cu.Definition, a: Declared, size: int, **tile: Any) -> None:
    """Take an online softmax over the tiles of keys."""
    block = ThreadBlock(kernel, a, size, [a.out], [_VALUES], **tile)
    cores, softmax = block.cores, _OnlineSoftmax(block)
    factor = cu.select(block.only_scales == 0, 1.0, a.scale)
    # Beside Hopper's short products, the search for a maximum costs much and rarely helps. Once a
    # warp has maxima that suit the plain path, it tries to do without.
    hopeful, exceptional = cores.runs_on and size <= 64, cu.Variable(1, name="exceptional")
    with block.visits() as (visit, multiply):
        (scores,) = multiply()

        def search() -> None:
            softmax.raise_maximum(scores, factor)
            large = immoderate(cores.thread_rows, lambda r: softmax.top[r])
            unsuited = cu.any_of(large, block.scoring.dropping)
            exceptional.value = cu.cast(cu.warp_any(unsuited), "int32")

        def general() -> None:
            kept = visit.kept()
            softmax.weigh(scores, factor, fused=False)
            drop(cores, scores, kept)

        def plain() -> None:
            if not hopeful:
                return softmax.weigh(scores, factor, fused=True)
            with cu.when(cu.negate(softmax.try_to_weigh(scores, factor))):
                fresh = block.multiply_alone(visit)
                with elements(cores) as cell:
                    scores[cell] = fresh[cell]
                _prepare(block, visit, scores)
                search()
                softmax.weigh(scores, factor, fused=False)

        searches = cu.let(exceptional.value != 0) if hopeful else True
        with cu.when(cu.any_of(searches, block.only_scales == 0, visit.on_edge)):
            _prepare(block, visit, scores)
            with cu.when(searches):
                search()
        choose_path(cores, exceptional.value != 0, general, plain)
        block.accumulate(softmax.sums, scores, visit, _VALUES)
    softmax.finish()


def _prepare(block: ThreadBlock, visit: Visit, scores: Array) -> None:
    """Unless a positive factor makes scores of the products, rewrite them. Then hide some."""
    s = block.scoring
    with cu.when(block.only_scales == 0):
        with elements(block.cores) as cell:
            scores[cell] = s.scale(scores[cell])
        with cu.when(s.capped), elements(block.cores) as cell:
            scores[cell], _ = s.cap(cu.let(scores[cell]))
        visit.add_bias(scores)
    visit.hide([scores], -math.inf)


class _OnlineSoftmax:
    """Each row's maximum score so far, and this thread's part of the sums of weights below it."""

    def __init__(self, block: ThreadBlock) -> None:
        self._block, self._cores, self._s = block, block.cores, block.scoring
        cores, s = self._cores, self._s
        self.top, self._total = (cu.registers((cores.thread_rows,), "float32") for _ in range(2))
        self.sums = cores.accumulator(cores.size)
        first = cu.cast(block.rows.split, "int32") == 0
        with cu.unrolled(cores.thread_rows) as r:
            top, total = s.start(block.side.where(block.rows.place(cores.row(r))))
            self.top[r] = cu.select(first, top, scoring.LOWEST)
            self._total[r] = cu.select(first, total * (1 / cores.lanes), 0)
        carried = block.runs(s.a.value_size, block.rows.place)
        with cu.when(s.resumes, first), carried as (cells, place, column):
            values = s.a.carried_sums.load_vector((*block.side.where(place), column), len(cells))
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

    def try_to_weigh(self, scores: Array, factor: Expr) -> Expr:
        """`weigh` below old maxima. Return whether they served: if not, the scores are lost."""
        cores = self._cores
        parts = cu.registers((cores.thread_rows,), "float32", -0.0, "parts")
        with elements(cores) as (r, c):
            scores[r, c] = scalars.fused_exp(scores[r, c], factor, self.top[r])
            parts[r] += scores[r, c]
        light = cu.all_of(*(parts[r] <= _HEAVIEST for r in range(cores.thread_rows)))
        served = cu.negate(cu.warp_any(cu.negate(light)))
        with cu.when(served), cu.unrolled(cores.thread_rows) as r:
            self._total[r] += parts[r]
        return served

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
        """Write the results, or leave the sums for `merge` or for another launch."""
        block, cores, a = self._block, self._cores, self._s.a
        factors = cu.registers((cores.thread_rows,), "float32", name="factors")
        with cu.unrolled(cores.thread_rows) as r:
            total = cu.warp_sum(self._total[r], cores.lanes)
            factors[r], lse = self._s.finish(self.top[r], total)
            place, softmax = block.rows.place(cores.row(r)), [self.top[r], total]
            leads = cores.leads_rows, place.position >= 0, cu.cast(block.first_column, "int32") == 0

            def unsplit() -> None:
                a.lse[query := block.side.where(place)] = lse
                with cu.when(a.suspend != 0):
                    a.carried_softmax.store_vector((*query, 0), softmax)

            with cu.when(*leads):
                slot = block.rows.slot(cores.row(r)).position, 0
                cu.branch(
                    block.rows.is_split,
                    lambda: a.split_softmax.store_vector(slot, softmax),
                    unsplit,
                )

        def suspend() -> None:
            with block.runs(a.value_size, block.rows.place) as (cells, place, column):
                where = *block.side.where(place), column
                a.carried_sums.store_vector(where, [self.sums[cell] for cell in cells])

        def write() -> None:
            block.scale(self.sums, lambda r: factors[r])
            block.store(self.sums, 0, a.out)

        cu.branch(
            block.rows.is_split,
            lambda: block.store_split(self.sums, a.split_sums),
            lambda: cu.branch(a.suspend != 0, suspend, write),
        )
