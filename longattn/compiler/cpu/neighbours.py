"""The traversal and the arithmetic of gather attention: one token against a list of others.

Rows are read in place, with vectors along the head, so their last stride must be 1.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tvm.tirx.script import builder as T

from longattn.compiler.cpu.attention import Attention, append
from longattn.compiler.cpu.program import (
    Array,
    Expr,
    Variable,
    Workspace,
    branch,
    let,
    local,
    loop,
    steps,
    when,
)

_CHUNK = 128  # Neighbours at a time.


class Neighbours:
    """The positions of some of a token's neighbours."""

    def __init__(self, problem: Attention, space: Workspace, rows: int, vectors: int) -> None:
        """Score `rows` neighbours, and sum `vectors` of a row, at a time."""
        self.problem, self.v, self._space = problem, problem.v, space
        self._rows, self._vectors = rows, vectors
        self.positions = self.array("int32")
        self._partial = space.array((_CHUNK + max(rows, self.v.lanes), self.v.lanes))

    def array(self, dtype: str = "float32") -> Array:
        """Reserve one number per neighbour."""
        return self._space.array((_CHUNK + max(self._rows, self.v.lanes),), dtype)

    @contextmanager
    def each(
        self,
        entries: tuple[Expr, Expr],
        position: Callable[[Expr], Expr],
        keep: Callable[[Expr], Expr],
        spacing: Expr = None,
    ) -> Iterator[None]:
        """Loop over chunks of the `position(entry)` in a range of entries whose `keep` is 1.

        A positive `spacing` promises that all are kept, and that they lie that far apart.
        """
        v, (begin, end) = self.v, entries
        with loop(steps(T.max(end - begin, 0), _CHUNK)) as step:
            count, start = Variable(0), let(begin + step * _CHUNK)
            stop = let(T.min(start + _CHUNK, end))

            def one_by_one() -> None:
                with loop(start, stop) as entry:
                    found = let(position(entry))
                    append(self.positions, count, found, keep(found))

            def evenly() -> None:
                count.set(stop - start)
                first, gap = v.splat(let(position(start)), "int32"), v.splat(spacing, "int32")
                with loop(steps(stop - start, v.lanes)) as t:
                    v.store(self.positions, t * v.lanes, first + v.ramp(t * v.lanes) * gap)

            if spacing is None:
                one_by_one()
            else:
                branch(spacing > 0, evenly, one_by_one)
            self.count = let(count.get())
            with when(self.count > 0):
                # Groups run past the last neighbour, where they read the first one again.
                spare = let(self.v.splat(self.positions[0], "int32"))
                for offset in range(0, self._rows, self.v.lanes):
                    self.v.store(self.positions, self.count + offset, spare)
                yield

    @contextmanager
    def vectors(self) -> Iterator[Expr]:
        """Loop over the first neighbour of each vector."""
        with loop(steps(self.count, self.v.lanes)) as step:
            yield let(step * self.v.lanes)

    def score(self, scores: Array, row: Array, others: Array) -> None:
        """Compute scaled and capped scores. Spare lanes get -inf."""
        v, problem = self.v, self.problem
        self.dots(scores, row, others)
        with self.vectors() as t:
            score = Variable(v.load(scores, t) * v.splat(problem.scale), v.dtype)
            with when(problem.capped):
                score.set(problem.cap(score.get()))
            live = v.ramp(t) < v.splat(self.count, "int32")
            v.store(scores, t, T.Select(live, score.get(), v.splat(-math.inf)))

    def dots(self, result: Array, row: Array, others: Array) -> None:
        """Take the dot product of a scratch `row` with each neighbour's row of `others`."""
        v, height = self.v, self._rows
        with loop(steps(self.count, height)) as group:
            rows = [others.at(self.positions[group * height + r]) for r in range(height)]
            sums = local((height,), v.dtype)
            for r in range(height):
                sums[r] = v.splat(0)

            def add(column: Expr, count: Expr | None) -> None:
                own = let(v.load(row, column))
                for r, other in enumerate(rows):
                    sums[r] = v.fma(own, v.load(other, column, count), sums[r])

            v.along(others.shape[1], add)
            v.store_tile(self._partial.shifted(group * height), [[sums[r]] for r in range(height)])
        with self.vectors() as t:
            v.store(result, t, v.sums([v.load(self._partial, (t + n, 0)) for n in range(v.lanes)]))

    def combine(self, sums: Array, weights: Array, others: Array, decay: Expr = None) -> None:
        """Add the weighted neighbours' rows of `others` to `sums`, times `decay` beforehand."""
        v, size = self.v, others.shape[1]

        def strip(column: Expr, vectors: int, count: Expr | None) -> None:
            start = [v.load(sums, column + c * v.lanes) for c in range(vectors)]
            (result,) = v.product(
                [start if decay is None else [x * decay for x in start]],
                self.count,
                lambda _, t: weights[t],
                lambda t, c: v.load(others, (self.positions[t], column + c * v.lanes), count),
            )
            for c, vector in enumerate(result):
                v.store(sums, column + c * v.lanes, vector)

        width = self._vectors * v.lanes
        wide = let(T.truncdiv(size, width))
        with loop(wide) as step:
            strip(let(step * width), self._vectors, None)
        v.along(let(size - wide * width), lambda at, count: strip(let(wide * width + at), 1, count))
