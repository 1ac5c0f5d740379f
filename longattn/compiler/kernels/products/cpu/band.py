"""Slot products over a band, on register tiles. `longattn.ops._backends.slots` defines them.

Positions that are equal modulo a head's dilation form a sequence of their own, in which the band
has no gaps. The kernels work on such sequences, a run of output rows at a time.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from longattn._spec.limits import MAX_PRODUCT_SIZE
from longattn._spec.signatures import products as signatures
from longattn._spec.targets import CpuTarget
from longattn.compiler.cpu.program import Array, Function, Workspace, index, tasks
from longattn.compiler.ir import (
    Expr,
    clamp,
    div,
    let,
    loop,
    maximum,
    minimum,
    select,
    steps,
    unravel,
    when,
)
from longattn.compiler.isa.vectors import Vectors
from longattn.compiler.kernels.products.cpu.panels import (
    Transposer,
    pieces,
    scratch_rows,
    vectors_for,
)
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

    def sequence(self, tensor: Array) -> Array:
        """Return this sequence's rows of a (batch, length, heads, size) tensor."""
        length = let(steps(maximum(tensor.shape[1] - self.residue, 0), self.dilation))
        strides = tensor.strides[1] * self.dilation, tensor.strides[3]
        start = tensor.position((self.batch, self.residue, self.head))
        return tensor.view(start, (length, tensor.shape[3]), strides)


@contextmanager
def _runs(out: Array, dilations: Array, size: int) -> Iterator[tuple[_Run, Workspace]]:
    """Share out the runs. Each head gets equally many tasks, whatever its dilation."""
    batches, length, heads, _ = out.shape
    shares = let(steps(length, size))
    with tasks(batches * shares * heads) as task:
        workspace = Workspace()
        batch, share, head = unravel(task, shares, heads)
        dilation = let(index(dilations[head]))
        runs_each = let(steps(steps(length, dilation), size))
        count = let(minimum(dilation, length) * runs_each)
        with loop(div(share * count, shares), div((share + 1) * count, shares)) as n:
            residue, run = unravel(n, runs_each)
            first = let(run * size)
            stop = let(minimum(first + size, steps(length - residue, dilation)))
            with when(first < stop):
                yield _Run(batch, head, residue, dilation, first, stop), workspace


@dataclass(frozen=True)
class _Span:
    """Output row `i` meets the source rows from `i - back` up to `i - back + slots`."""

    back: Expr
    slots: Expr

    def sources(self, first: Expr, last: Expr, low: Expr, high: Expr) -> tuple[Expr, Expr]:
        """Return the range, within `low` to `high`, that rows `first` to `last` meet."""
        return clamp(first - self.back, low, high), clamp(last - self.back + self.slots, low, high)

    def outputs(self, begin: Expr, end: Expr, run: _Run) -> tuple[Expr, Expr]:
        """Return the range of a run's rows that meet a source from `begin` up to `end`."""
        low, high = begin + self.back - self.slots + 1, end + self.back
        return clamp(low, run.first, run.stop), clamp(high, run.first, run.stop)


def scores(name: str, target: CpuTarget, dtype: str, rows: int, columns: int, block: int) -> Any:
    """Multiply `rows` queries at a time by a transposed panel of `columns` vectors of keys."""
    v = vectors_for(target, dtype)
    width = columns * v.lanes
    with Function(name) as function:
        a = function.declare(signatures.BAND_SCORES, dtype)
        span, size = _Span(a.left, a.slots), a.size
        function.require(size <= MAX_PRODUCT_SIZE, "the head size is too large")

        with _runs(a.out, a.dilations, block) as (here, workspace):
            q, k, result = map(here.sequence, (a.queries, a.keys, a.out))
            packed = scratch_rows(v, workspace, block, size, MAX_PRODUCT_SIZE)
            panel = workspace.array((MAX_PRODUCT_SIZE, width), v.scalar)
            tile = workspace.array((rows + 1, width), v.scalar)  # A tail reads a whole vector.
            transpose = Transposer(v, workspace)

            with loop(here.first, here.stop) as i:
                v.read_row(packed.at(i - here.first), q.at(i))
                _fill_empty_slots(v, result.at(i), span.back - i, k.shape[0], a.fill)
            with pieces(*span.sources(here.first, here.stop - 1, 0, k.shape[0]), width) as part:
                transpose(panel, k, *part)
                with pieces(*span.outputs(*part, here), rows) as (first, stop):
                    some = [
                        packed.at(minimum(first + r, stop - 1) - here.first) for r in range(rows)
                    ]
                    _score_tile(v, tile, some, panel)
                    with loop(first, stop) as i:
                        _store_slots(v, result.at(i), tile.at(i - first), i, part, span)
    return function.result


def _fill_empty_slots(v: Vectors, row: Array, key_zero: Expr, keys: Expr, fill: Expr) -> None:
    """Fill the slots before `key_zero`, the slot of the first key, and those after the last."""
    slots = row.shape[0]
    for begin, end in (0, clamp(key_zero, 0, slots)), (clamp(key_zero + keys, 0, slots), slots):
        v.write_row(row.dense_rows().view(begin, (end - begin,), (1,)), lambda _: v.splat(fill))


def _score_tile(v: Vectors, tile: Array, queries: list[Array], panel: Array) -> None:
    sums = v.product(
        v.zeros(len(queries), panel.shape[1] // v.lanes),
        queries[0].shape[0],
        lambda r, channel: queries[r][channel],
        lambda channel, c: v.load(panel, (channel, c * v.lanes)),
    )
    v.store_tile(tile, sums)


def _store_slots(
    v: Vectors, slots: Array, by_key: Array, i: Expr, part: tuple[Expr, Expr], span: _Span
) -> None:
    """Copy query `i`'s scores for a part of the keys to the slots that point at them."""
    begin, end = span.sources(i, i, *part)
    source = by_key.moved(begin - part[0])
    row = slots.dense_rows().view(begin - i + span.back, (end - begin,), (1,))
    v.write_row(row, lambda at: v.load(source, at))


def weighted_sum(
    name: str, target: CpuTarget, dtype: str, rows: int, columns: int, block: int, chunk: int
) -> Any:
    """Add `chunk` source rows at a time to tiles of `rows` outputs by `columns` vectors.

    The transposed sum differs only in where a weight lies, so one kernel does both.
    """
    v = vectors_for(target, dtype)
    with Function(name) as function:
        a = function.declare(signatures.BAND_SUM, dtype)
        left, transposed, slots, size = a.left, a.transposed != 0, a.slots, a.size
        function.require(size <= MAX_PRODUCT_SIZE, "the head size is too large")
        span = _Span(let(select(transposed, slots - 1 - left, left)), slots)
        ahead = let(select(transposed, index(32), index(rows)))

        with _runs(a.out, a.dilations, block) as (here, workspace):
            source, result = here.sequence(a.values), here.sequence(a.out)
            weight = _by_output_and_source(here.sequence(a.weights), left, transposed)
            sums = scratch_rows(v, workspace, block + rows, size, MAX_PRODUCT_SIZE)
            panel = scratch_rows(v, workspace, chunk, size, MAX_PRODUCT_SIZE)
            sums = sums.moved(-here.first)

            with loop(here.first, here.stop + rows) as i:
                v.fill_row(sums.at(i), size)
            sources = span.sources(here.first, here.stop - 1, 0, source.shape[0])
            with pieces(*sources, chunk) as part:
                packed = panel.moved(-part[0])
                with loop(*part) as j:
                    v.read_row(packed.at(j), source.at(j))
                terms = _Terms(v, sums, weight, packed, columns, ahead)
                with pieces(*span.outputs(*part, here), rows) as (first, stop):
                    _sum_tile(terms, rows, first, stop, part, span)
            with loop(here.first, here.stop) as i:
                begin, end = span.sources(i, i, 0, source.shape[0])
                extra = let(v.splat(padding(a.fill, slots - (end - begin), dtype)))
                v.write_row(result.at(i), lambda at: v.load(sums, (i, at)) + extra)
    return function.result


def _by_output_and_source(weights: Array, left: Expr, transposed: Expr) -> Array:
    """View `weights[query, key - query + left]` with the output row as the first index."""
    per_key = weights.strides[1]
    per_query = weights.strides[0] - per_key
    strides = select(transposed, per_key, per_query), select(transposed, per_query, per_key)
    return weights.view(left * per_key, (), strides)


@dataclass(frozen=True)
class _Terms:
    """Adds `weights[i, j] * sources[j]` to `sums[i]`."""

    v: Vectors
    sums: Array
    weights: Array
    sources: Array
    columns: int
    ahead: Expr  # How many rows further on the weights are prefetched.

    def add(self, first: Expr, stop: Expr, rows: int, begin: Expr, end: Expr) -> None:
        """Do so for `rows` rows from `first` and for `j` from `begin` up to `end`.

        Rows from `stop` on keep their sums.
        """
        v = self.v
        weights = [self.weights.moved(minimum(first + r, stop - 1), begin) for r in range(rows)]

        def weight(r: int, j: Expr) -> Expr:
            if r == 1:  # Rows of weights are short and far apart, which defeats the hardware.
                where = self.ahead + (j & 7), j
                weights[0].view(0, (1, 1, 1), (*self.weights.strides, 1)).prefetch(*where)
            return v.get(weights[r], (0, j))

        def add_vectors(at: Expr, count: int) -> None:
            sums, sources = self.sums.moved(first, at), self.sources.moved(begin, at)
            totals = v.product(
                [[v.load(sums, (r, c * v.lanes)) for c in range(count)] for r in range(rows)],
                end - begin,
                weight,
                lambda j, c: v.load(sources, (j, c * v.lanes)),
            )
            for r, row in enumerate(totals):
                with when(first + r < stop):
                    v.store_tile(sums.moved(r), [row])

        with when(begin < end):
            v.in_groups(steps(self.sums.shape[1], v.lanes), self.columns, add_vectors)


def _sum_tile(
    terms: _Terms, rows: int, first: Expr, stop: Expr, part: tuple[Expr, Expr], span: _Span
) -> None:
    """Add the sources that all rows of a tile meet together, then each row's own.

    Filling the band's corners with zero weights would be simpler, but zero times an infinite
    value is NaN, which would then span rows that do not meet that value.
    """
    begin, end = span.sources(stop - 1, first, *part)
    end = let(maximum(begin, end))
    terms.add(first, stop, rows, begin, end)
    with when(end - begin < part[1] - part[0]), loop(first, stop) as i:
        low, high = span.sources(i, i, *part)
        terms.add(i, stop, 1, low, let(minimum(high, begin)))
        terms.add(i, stop, 1, let(maximum(low, end)), high)
