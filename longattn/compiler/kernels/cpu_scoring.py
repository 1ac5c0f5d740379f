"""What the CPU's attention kernels share: a softmax along rows, and how results leave."""

from collections.abc import Callable, Sequence

from longattn._spec.limits import MAX_HEAD_SIZE
from longattn._spec.signatures.attention import GOING_ON, TOP, TOTAL
from longattn.compiler import ir, scoring
from longattn.compiler.cpu.program import Array, index
from longattn.compiler.ir import Declared, Expr, Variable, let
from longattn.compiler.isa.vectors import Vectors
from longattn.compiler.kernels.tiled.lines import Lines


class CpuScoring(scoring.Scoring):
    """Guards a kernel's scratch arrays, which hold heads up to the `widest`."""

    def __init__(self, a: Declared, v: Vectors, widest: int = MAX_HEAD_SIZE) -> None:
        fits = ir.maximum(a.size, a.value_size) <= widest
        ir.require(fits, f"head sizes must not exceed {widest}")
        super().__init__(a, v)
        self.v = v

    @property
    def resumes(self) -> Expr:
        return ir.any_of(super().resumes, ir.equal(self.a.suspend, GOING_ON))

    def lines(self, head: Expr, block_size: Expr, begin: Expr, end: Expr) -> Lines:
        """Return one query head's lines of the queries `[begin, end)`."""
        a = self.a
        dilation = let(index(a.dilations[ir.minimum(head, a.steps - 1)]))
        part = ir.div(head * a.line_heads, a.heads), a.line_heads
        return Lines(a, block_size, dilation, begin, end, part)

    def bias_row(self, query: tuple[Expr, ...], shared: Expr) -> Array:
        """Return where a query's gradients of the bias go: to its own row, or to a task's."""
        total = self.a.grad_bias
        return total.at(*query[:2], ir.select(total.shape[2] == self.a.queries, query[2], shared))

    def update_softmax(
        self,
        row: Array,
        count: Expr,
        score: Callable[[Expr], Expr],
        softmax: Array,
        queries: int = 1,
    ) -> Expr:
        """Fill a row with weights, given `score(first element)`, and return the sums' decay.

        The lanes take turns among so many `queries`. `softmax` is a vector of tops, and one whose
        lanes add up to the totals.
        """
        v = self.v
        old = let(v.load(softmax, (TOP, 0)))
        highest, total = Variable(old), Variable(v.splat(0))
        with v.each(count) as t:
            v.store(row, t, scores := score(t))
            highest.value = ir.maximum(scores, highest.value)
        top = v.fold(highest.value, ir.maximum, queries)
        decay = scoring.decay(v, old, top)
        with v.each(count) as t:
            v.store(row, t, weights := scoring.weight(v, v.load(row, t), top))
            total.value += weights
        v.store_tile(softmax, [[top], [v.fma(v.load(softmax, (TOTAL, 0)), decay, total.value)]])
        return decay

    def write(self, query: tuple[Expr, ...], sums: Array, softmax: Sequence[Expr]) -> None:
        """Write a query's results. `softmax` is its top, its total, and `finish` of the two."""
        a, v, (top, total, factor, lse) = self.a, self.v, softmax

        def suspend() -> None:
            v.write_row(a.carried_sums.at(*query), lambda d: v.load(sums, d))
            a.carried_softmax[(*query, TOP)], a.carried_softmax[(*query, TOTAL)] = top, total

        def finish() -> None:
            # A query with no keys gets zeros even if a neighbour's values are not finite.
            each, blind = let(v.splat(factor)), let(factor == 0)
            v.write_row(a.out.at(*query), lambda d: ir.select(blind, 0, v.load(sums, d) * each))
            with ir.when(ir.given(a.lse)):
                a.lse[query] = lse

        ir.branch(a.suspend != 0, suspend, finish)

    def finish_row(self, query: tuple[Expr, ...], sums: Array, top: Expr, total: Expr) -> None:
        """`write`, for one query on its own."""
        top, total = let(top), let(total)
        results = self.finish(self.v.splat(top), self.v.splat(total))
        self.write(query, sums, (top, total, *map(self.v.first_lane, results)))


def append(found: Array, count: Variable, item: Expr, keep: Expr) -> None:
    """Add an item to a list if `keep` holds, without a branch."""
    found[count.value] = item
    count.value += index(keep)
