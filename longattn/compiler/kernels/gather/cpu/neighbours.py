"""The traversal and the arithmetic of gather attention: one token against a list of others.

Rows are read in place, with vectors along the head, so their last stride must be 1.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from longattn.compiler import ir
from longattn.compiler.cpu.program import Array, Workspace, index
from longattn.compiler.ir import Expr, Variable, branch, let, loop, steps, when
from longattn.compiler.kernels.cpu_scoring import CpuScoring, append

_CHUNK = 128  # Neighbours at a time.
AHEAD = 16  # How many entries of a list lie between a prefetch and its use.


@dataclass(frozen=True)
class Entries:
    """The entries `[begin, end)` of a list. Each names `size` tokens, below `length`."""

    indices: Array
    begin: Expr
    end: Expr
    size: Expr
    length: Expr
    filters: Expr  # If false, `keeps` always holds.
    keeps: Callable[[Expr], Expr]  # Of a position.


class Neighbours:
    """The positions of some of a token's neighbours."""

    def __init__(
        self, scoring: CpuScoring, space: Workspace, rows: int, vectors: int, heads: int = 1
    ) -> None:
        """Score `rows` neighbours, and sum `vectors` of a row, at a time, for up to `heads`."""
        self.scoring, self.v, self._space = scoring, scoring.v, space
        self._rows, self._vectors = rows, vectors
        self._capacity = _CHUNK + max(rows, self.v.lanes)
        self.positions, self.biases = self.array("int32"), self.array()
        self._partial = [space.array((self._capacity, self.v.lanes)) for _ in range(heads)]

    def array(self, dtype: str = "float32") -> Array:
        """Reserve one number per neighbour."""
        return self._space.array((self._capacity,), dtype)

    @contextmanager
    def each(self, entries: Entries) -> Iterator[None]:
        """Loop over chunks of the neighbours that are kept."""
        v, self._entries = self.v, entries
        total = let(ir.maximum(entries.end - entries.begin, 0) * entries.size)
        entry, offset = Variable(entries.begin), Variable(0)
        with loop(steps(total, _CHUNK)) as step:
            count, start = Variable(0), let(entry.value)
            taken = let(ir.minimum(total - step * _CHUNK, _CHUNK))

            def filtered() -> None:
                with loop(taken):
                    found = let(entries.indices[entry.value] * entries.size + offset.value)
                    offset.value = ir.select(offset.value + 1 < entries.size, offset.value + 1, 0)
                    entry.value += index(ir.equal(offset.value, 0))
                    with when(found < entries.length):
                        append(self.positions, count, found, entries.keeps(found))

            def whole() -> None:
                count.value, entry.value = taken, start + taken
                v.along(
                    taken,
                    lambda t, n: v.store(self.positions, t, v.load(entries.indices, start + t, n)),
                )

            branch(ir.any_of(entries.filters, entries.size > 1), filtered, whole)
            self.count, self._start = let(count.value), start
            with when(self.count > 0):
                # Groups run past the last neighbour, where they read the first one again.
                spare = let(self.v.splat(self.positions[0], "int32"))
                for past in range(0, self._rows, self.v.lanes):
                    self.v.store(self.positions, self.count + past, spare)
                yield

    @contextmanager
    def vectors(self) -> Iterator[Expr]:
        """Loop over the first neighbour of each vector."""
        with loop(steps(self.count, self.v.lanes)) as step:
            yield let(step * self.v.lanes)

    def fetch_biases(self, bias: Callable[[Expr], Expr]) -> None:
        """Ready `score` for a row, given the bias for a neighbour's position."""
        with loop(self.count) as t:
            self.biases[t] = bias(let(index(self.positions[t])))

    def score(self, row: Array, t: Expr) -> tuple[Expr, Expr]:
        """Return the scores of a vector of products, and their slopes. Spare lanes get -inf."""
        score, slope = self.scoring.score(self.v.load(row, t), lambda: self.v.load(self.biases, t))
        return let(
            ir.select(self.v.ramp(t) < ir.cast(self.count, "int32"), score, -math.inf)
        ), slope

    def dots(self, results: list[Array], own: list[Array], others: Array) -> None:
        """Multiply each head's `own` scratch row by each neighbour's row of `others`."""
        v, height = self.v, self._rows
        with loop(steps(self.count, height)) as group:
            rows = [others.at(self.positions[group * height + r]) for r in range(height)]
            self.prefetch(others, group * height, ir.minimum((group + 1) * height, self.count))
            v.add_dots(sums := v.registers(len(own), height), own, rows, others.shape[1])
            for h, r in itertools.product(range(len(own)), range(height)):
                v.store(self._partial[h], (group * height + r, 0), sums[h, r])
        for result, partial in zip(results, self._partial, strict=True):
            with self.vectors() as t:
                v.store(result, t, v.sums([v.load(partial, (t + n, 0)) for n in range(v.lanes)]))

    def prefetch(self, others: Array, first: Expr, last: Expr) -> None:
        """Fetch the rows that are listed a little after the neighbours `[first, last)`."""
        indices, ahead = self._entries.indices, self._start + AHEAD
        end = ir.select(self._entries.size > 1, 0, ir.minimum(ahead + last, indices.shape[0]))
        with loop(ahead + first, end) as entry:  # The processor foresees the rows of a block.
            others.prefetch(indices[entry])

    def scatter(self, others: Array, weights: Array, own: Array) -> None:
        """Add a scratch row, weighted, to each neighbour's row of `others`."""
        v = self.v

        def strip(column: Expr, vectors: int, count: Expr | None) -> None:
            columns = [column + c * v.lanes for c in range(vectors)]
            mine = [let(v.load(own, at)) for at in columns]
            with loop(self.count) as t:
                row, weight = others.at(self.positions[t]), let(v.splat(weights[t]))
                for at, vector in zip(columns, mine, strict=True):
                    v.store(row, at, v.fma(weight, vector, v.load(row, at, count)), count)

        v.in_strips(others.shape[1], self._vectors, strip)

    def combine(
        self, sums: list[Array], weights: list[Array], others: Array, decays: Sequence[Expr] = ()
    ) -> None:
        """Add the weighted neighbours' rows of `others` to each head's sums.

        With `decays`, the chunk is summed on its own and then added to the decayed sums, which
        keeps small terms after a dominant one. Without, terms are added as `scatter` adds them.
        """
        v = self.v

        def strip(column: Expr, vectors: int, count: Expr | None) -> None:
            columns = [column + c * v.lanes for c in range(vectors)]
            start = [[v.load(row, at) for at in columns] for row in sums]
            results = v.product(
                v.zeros(len(sums), vectors) if decays else start,
                self.count,
                lambda h, t: weights[h][t],
                lambda t, c: v.load(others, (self.positions[t], columns[c]), count),
            )
            for h, decay in enumerate(decays):
                results[h] = [v.fma(x, decay, y) for x, y in zip(start[h], results[h], strict=True)]
            for row, result in zip(sums, results, strict=True):
                for at, vector in zip(columns, result, strict=True):
                    v.store(row, at, vector)

        v.in_strips(others.shape[1], self._vectors, strip)
