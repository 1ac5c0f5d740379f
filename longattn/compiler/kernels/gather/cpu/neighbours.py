"""The traversal and the arithmetic of gather attention: one token against a list of others.

Rows are read in place, with vectors along the head, so their last stride must be 1.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from longattn.compiler import ir
from longattn.compiler.cpu.program import Array, Workspace, index
from longattn.compiler.ir import Expr, Variable, branch, let, loop, when
from longattn.compiler.kernels.cpu_scoring import append
from longattn.compiler.kernels.gather.cpu.zones import Part, Party, Zones

_CHUNK = 128  # Neighbours at a time.
_AHEAD = 16  # How many neighbours lie between a prefetch and its use.
OWN_AHEAD = 4  # How many tokens lie between a prefetch of their own rows and its use.


class Neighbours:
    """The positions of some of a token's neighbours, and after those, guesses to prefetch."""

    def __init__(
        self, space: Workspace, zones: Zones, rows: int, vectors: int, heads: int = 1
    ) -> None:
        """Score `rows` neighbours, and read `vectors` of a row, at a time, for up to `heads`."""
        self.scoring, self.v, self._space = zones.s, zones.s.v, space
        self._rows, self._vectors = rows, vectors
        self._prefetches = not zones.several  # A zone's rows are in the cache.
        self._capacity = _CHUNK + _AHEAD + self.v.lanes
        self.positions, self.biases = self.array("int32"), self.array()
        self._partial = [space.array((self._capacity, self.v.lanes)) for _ in range(heads)]

    def array(self, dtype: str = "float32") -> Array:
        """Reserve one number per neighbour."""
        return self._space.array((self._capacity,), dtype)

    @contextmanager
    def of_queries(
        self,
        party: Party,
        lists: Array,
        head: tuple[Expr, Expr],
        wanted: Callable[[Expr], Expr] | None = None,
    ) -> Iterator[Expr]:
        """Loop over queries with the chunks of their keys. Only documents hide a list's start."""
        s, a = self.scoring, self.scoring.a
        indices, size = a.indices, a.listed_size

        def whole(i: Expr) -> Part:
            row = lists.at(block_of(i, a.block_size))
            begin, length = let(index(row[0])), Variable(a.keys)
            end = Variable(ir.select(wanted(i), index(row[1]), begin) if wanted else index(row[1]))
            with when(s.hides):
                length.value = s.bounds((*head, i), 1).high + 1
                end.value = ir.bisect(begin, end.value, lambda n: indices[n] * size < length.value)
            return Part(begin, end.value, length.value)

        def keeps(j: Expr) -> Expr:
            real = index(s.is_real(head[0], j))
            return ir.read(s.segmented, lambda: s.allows((*head, i), j), real) != 0

        with (
            party.visits(indices, size, whole) as (i, part),
            self.each(indices, size, part, ir.any_of(s.masked, s.segmented), keeps),
        ):
            yield i

    @contextmanager
    def each(
        self, indices: Array, size: Expr, part: Part, filters: Expr, keeps: Callable[[Expr], Expr]
    ) -> Iterator[None]:
        """Loop over chunks of the neighbours, `size` to an entry. `keeps` counts if `filters`."""
        v, total = self.v, let(ir.maximum(part.end - part.begin, 0) * size)
        entry, offset = Variable(part.begin), Variable(0)

        def advance(tokens: Expr) -> Expr:
            first = let(indices[entry.value] * size + offset.value)
            offset.value = ir.select(offset.value + tokens < size, offset.value + tokens, 0)
            entry.value += index(ir.equal(offset.value, 0))
            return first

        def copy(at: Expr, number: Expr) -> None:
            def store(t: Expr, count: Expr | None) -> None:
                listed = v.load(indices, entry.value + t, count)
                v.store(self.positions, at + t, listed * v.splat(size, "int32"))

            v.along(number, store)

        with ir.pieces(0, total, _CHUNK) as (begin, end):
            count, taken = Variable(0), let(end - begin)

            def filtered() -> None:
                with loop(taken), when((found := advance(1)) < part.length):
                    append(self.positions, count, found, keeps(found))

            def blocks() -> None:
                left = Variable(taken)
                with ir.repeat_while(left.value > 0):
                    first = advance(run := let(ir.minimum(size - offset.value, left.value)))
                    kept = ir.clamp(part.length - first, 0, run)
                    with v.each(kept) as at:
                        v.store(self.positions, count.value + at, v.ramp(first + at))
                    count.value, left.value = count.value + kept, left.value - run

            def whole() -> None:
                copy(0, taken)
                count.value, entry.value = taken, entry.value + taken
                for n in range(0, _CHUNK * self._prefetches, indices.per_line):
                    indices.prefetch_line(entry.value + _CHUNK + n)

            branch(filters, filtered, lambda: branch(size > 1, blocks, whole))
            self.count = let(count.value)
            with when(self.count > 0):
                if self._prefetches:
                    copy(self.count, let(ir.minimum(indices.shape[0] - entry.value, _AHEAD)))
                yield

    def prefetch_next_head(self, head: tuple[Expr, Expr], i: Expr) -> None:
        """Stream the next head's keys out of memory, before a graph asks for them at random."""
        s = self.scoring
        with when(self._prefetches, head[1] + 1 < s.a.key_heads, i < s.a.keys):
            for rows in s.key_rows(head[0], head[1] + 1):
                rows.prefetch(i)

    def fetch_biases(self, bias: Callable[[Expr], Expr]) -> None:
        """Ready `score` for a row, given the bias for a neighbour's position."""
        with loop(self.count) as t:
            self.biases[t] = bias(let(index(self.positions[t])))

    def score(self, row: Array, t: Expr) -> tuple[Expr, Expr]:
        """Return the scores of a vector of products, and their slopes. Spare lanes get -inf."""
        score, slope = self.scoring.score(self.v.load(row, t), lambda: self.v.load(self.biases, t))
        real = self.v.ramp(t) < ir.cast(self.count, "int32")
        return let(ir.select(real, score, -math.inf)), slope

    def weigh(self, row: Array, softmax: Array) -> Expr:
        """Turn products into weights, and return what earlier sums must be multiplied by."""
        return self.scoring.update_softmax(
            row, self.count, lambda t: self.score(row, t)[0], softmax
        )

    def dots(self, results: list[Array], own: list[Array], others: Array) -> None:
        """Multiply each head's `own` scratch row by each neighbour's row of `others`."""
        v, height, groups = self.v, self._rows, let(ir.div(self.count, self._rows))

        def strip(columns: list[Expr], count: Expr | None) -> None:
            mine = [[let(v.load(row, at)) for at in columns] for row in own]

            def add(t: Expr) -> None:
                row = self._row(others, t, columns)
                theirs = [let(v.load(row, at, count)) for at in columns]
                for partial, factors in zip(self._partial, mine, strict=True):
                    total = v.load(partial, (t, 0))
                    for pair in zip(factors, theirs, strict=True):
                        total = let(v.fma(*pair, total))
                    v.store(partial, (t, 0), total)

            with loop(groups) as group:
                for r in range(height):
                    add(let(group * height + r))
            with loop(groups * height, self.count) as t:
                add(t)

        for partial in self._partial:
            v.fill_row(partial, self.count * v.lanes)
        v.in_strips(others.shape[1], self._vectors, strip)
        for result, partial in zip(results, self._partial, strict=True):
            v.sum_rows(result, partial, self.count)

    def scatter(self, others: Array, weights: Array, own: Array) -> None:
        """Add a scratch row, weighted, to each neighbour's row of `others`."""
        v = self.v

        def strip(columns: list[Expr], count: Expr | None) -> None:
            mine = [let(v.load(own, at)) for at in columns]
            with loop(self.count) as t:
                row, weight = self._row(others, t, columns), let(v.splat(weights[t]))
                for at, vector in zip(columns, mine, strict=True):
                    v.store(row, at, v.fma(weight, vector, v.load(row, at, count)), count)

        v.in_strips(others.shape[1], self._vectors, strip)

    def combine(
        self, sums: list[Array], weights: list[Array], others: Array, decays: Sequence[Expr] = ()
    ) -> None:
        """Add the weighted neighbours' rows of `others` to each head's sums.

        Without `decays`, terms are added as `scatter` adds them, which gives the same bits.
        """

        def strip(columns: list[Expr], count: Expr | None) -> None:
            def load(t: Expr, c: int) -> Expr:  # Without decays, `dots` has just read the rows.
                row = self._row(others, t, columns if decays and not c else [])
                return self.v.load(row, columns[c], count)

            self.v.accumulate(sums, columns, self.count, lambda h, t: weights[h][t], load, decays)

        self.v.in_strips(others.shape[1], self._vectors, strip)

    def _row(self, rows: Array, t: Expr, fetched: list[Expr]) -> Array:
        """Return a neighbour's row, and prefetch some columns of a later one's."""
        for column in fetched[:: rows.per_line // self.v.lanes] if self._prefetches else ():
            rows.at(self.positions[t + _AHEAD]).prefetch_line(column)
        return rows.at(self.positions[t])


def block_of(token: Expr, size: Expr) -> Expr:
    return let(ir.read(size > 1, lambda: ir.div(token, size), token))


def prefetch_own(where: tuple[Expr, Expr, Expr], *tensors: Array) -> None:
    for tensor in tensors:
        tensor.prefetch(where[0], where[1], where[2] + OWN_AHEAD, level=1)
