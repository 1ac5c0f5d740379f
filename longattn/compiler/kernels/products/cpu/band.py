"""Slot products over a band, on register tiles. `longattn.ops._backends.slots` defines them.

Positions that are equal modulo a head's dilation form a sequence of their own, in which the band
has no gaps. The kernels work on such sequences, a block of output rows at a time.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from tvm.tirx.script import builder as T

from longattn._spec.limits import MAX_PRODUCT_SIZE
from longattn._spec.targets import CpuTarget
from longattn.compiler.cpu.program import (
    Array,
    Expr,
    Function,
    Workspace,
    index,
    let,
    loop,
    steps,
    tasks,
    unravel,
    when,
)
from longattn.compiler.cpu.vector import Vectors
from longattn.compiler.kernels.products.cpu.panels import (
    Transposer,
    clamp,
    matrix,
    pieces,
    scratch_rows,
    vector_groups,
    vectors_for,
)


@dataclass(frozen=True)
class _Block:
    """Output rows `first` up to `stop` of one sequence."""

    batch: Expr
    head: Expr
    residue: Expr
    dilation: Expr
    first: Expr
    stop: Expr

    def sequence(self, tensor: Array) -> Array:
        """Return this sequence's rows of a (batch, length, heads, size) tensor."""
        length = let(steps(T.max(tensor.shape[1] - self.residue, 0), self.dilation))
        strides = tensor.strides[1] * self.dilation, tensor.strides[3]
        start = tensor.position((self.batch, self.residue, self.head))
        return matrix(tensor, (length, tensor.shape[3]), strides, start)


@contextmanager
def _blocks(out: Array, dilations: Array, size: int) -> Iterator[tuple[_Block, Workspace]]:
    """Share out the blocks. Each head gets equally many tasks, whatever its dilation."""
    batches, length, heads, _ = out.shape
    shares = let(steps(length, size))
    with tasks(batches * shares * heads) as task:
        workspace = Workspace()
        batch, share, head = unravel(task, shares, heads)
        dilation = let(index(dilations[head]))
        blocks_each = let(steps(steps(length, dilation), size))
        count = let(T.min(dilation, length) * blocks_each)
        with loop(T.truncdiv(share * count, shares), T.truncdiv((share + 1) * count, shares)) as n:
            residue, block = unravel(n, blocks_each)
            first = let(block * size)
            stop = let(T.min(first + size, steps(length - residue, dilation)))
            with when(first < stop):
                yield _Block(batch, head, residue, dilation, first, stop), workspace


@dataclass(frozen=True)
class _Reach:
    """Output row `i` meets the source rows from `i - back` up to `i - back + slots`."""

    back: Expr
    slots: Expr

    def sources(self, first: Expr, last: Expr, low: Expr, high: Expr) -> tuple[Expr, Expr]:
        """Return the range, within `low` to `high`, that rows `first` to `last` meet."""
        return clamp(first - self.back, low, high), clamp(last - self.back + self.slots, low, high)

    def outputs(self, begin: Expr, end: Expr, block: _Block) -> tuple[Expr, Expr]:
        """Return the range of a block's rows that meet a source from `begin` up to `end`."""
        low, high = begin + self.back - self.slots + 1, end + self.back
        return clamp(low, block.first, block.stop), clamp(high, block.first, block.stop)


def scores(name: str, target: CpuTarget, dtype: str, rows: int, columns: int, block: int) -> Any:
    """Multiply `rows` queries at a time by a transposed panel of `columns` vectors of keys."""
    v = vectors_for(target, dtype)
    width = columns * v.lanes
    with Function(name) as function:
        queries = function.tensor("queries", dtype, ("batch", "length", "heads", "size"))
        keys = function.tensor("keys", dtype, ("batch", "key_length", "heads", "size"))
        out = function.tensor("out", dtype, ("batch", "length", "heads", "slots"))
        dilations = function.tensor("dilations", "int32", ("heads",))
        reach = _Reach(function.scalar("left"), out.shape[3])
        fill = function.scalar("fill", "float64")
        size = queries.shape[3]
        function.require(size <= MAX_PRODUCT_SIZE, "the head size is too large")

        with _blocks(out, dilations, block) as (here, workspace):
            q, k, result = map(here.sequence, (queries, keys, out))
            packed = scratch_rows(v, workspace, block, size, MAX_PRODUCT_SIZE)
            panel = workspace.array((MAX_PRODUCT_SIZE, width), v.scalar)
            tile = workspace.array((rows + 1, width), v.scalar)  # A tail reads a whole vector.
            transpose = Transposer(v, workspace)

            with loop(here.first, here.stop) as i:
                v.read_row(packed.at(i - here.first), q.at(i))
                _fill_empty_slots(v, result.at(i), reach.back - i, k.shape[0], fill)
            with pieces(*reach.sources(here.first, here.stop - 1, 0, k.shape[0]), width) as run:
                transpose(panel, k, *run)
                with pieces(*reach.outputs(*run, here), rows) as (first, stop):
                    some = [packed.at(T.min(first + r, stop - 1) - here.first) for r in range(rows)]
                    _score_tile(v, tile, some, panel)
                    with loop(first, stop) as i:
                        _store_slots(v, result.at(i), tile.at(i - first), i, run, reach)
    return function.result


def _fill_empty_slots(v: Vectors, row: Array, key_zero: Expr, keys: Expr, fill: Expr) -> None:
    """Fill the slots before `key_zero`, the slot of the first key, and those after the last."""
    slots = row.shape[0]
    for begin, end in (0, clamp(key_zero, 0, slots)), (clamp(key_zero + keys, 0, slots), slots):
        v.write_row(matrix(row, (end - begin,), (1,), begin), lambda _: v.splat(fill))


def _score_tile(v: Vectors, tile: Array, queries: list[Array], panel: Array) -> None:
    sums = v.product(
        v.zeros(len(queries), panel.shape[1] // v.lanes),
        queries[0].shape[0],
        lambda r, channel: queries[r][channel],
        lambda channel, c: v.load(panel, (channel, c * v.lanes)),
    )
    v.store_tile(tile, sums)


def _store_slots(
    v: Vectors, slots: Array, by_key: Array, i: Expr, run: tuple[Expr, Expr], reach: _Reach
) -> None:
    """Copy query `i`'s scores for a run of keys to the slots that point at them."""
    begin, end = reach.sources(i, i, *run)
    source = by_key.shifted(begin - run[0])
    row = matrix(slots, (end - begin,), (1,), begin - i + reach.back)
    v.write_row(row, lambda at: v.load(source, at))


def weighted_sum(
    name: str, target: CpuTarget, dtype: str, rows: int, columns: int, block: int, chunk: int
) -> Any:
    """Add `chunk` source rows at a time to tiles of `rows` outputs by `columns` vectors.

    The transposed sum differs only in where a weight lies, so one kernel does both.
    """
    v = vectors_for(target, dtype)
    with Function(name) as function:
        weights = function.tensor("weights", dtype, ("batch", "queries", "heads", "slots"))
        values = function.tensor("values", dtype, ("batch", "sources", "heads", "size"))
        out = function.tensor("out", dtype, ("batch", "length", "heads", "size"))
        dilations = function.tensor("dilations", "int32", ("heads",))
        left, transposed = function.scalar("left"), function.scalar("transposed") != 0
        fill = function.scalar("fill", "float64")
        slots, size = weights.shape[3], out.shape[3]
        function.require(size <= MAX_PRODUCT_SIZE, "the head size is too large")
        reach = _Reach(let(T.Select(transposed, slots - 1 - left, left)), slots)
        ahead = let(T.Select(transposed, index(32), index(rows)))

        with _blocks(out, dilations, block) as (here, workspace):
            source, result = here.sequence(values), here.sequence(out)
            weight = _by_output_and_source(here.sequence(weights), left, transposed)
            sums = scratch_rows(v, workspace, block + rows, size, MAX_PRODUCT_SIZE)
            panel = scratch_rows(v, workspace, chunk, size, MAX_PRODUCT_SIZE)
            sums = sums.shifted(-here.first)

            with loop(here.first, here.stop + rows) as i:
                v.fill_row(sums.at(i), size)
            span = reach.sources(here.first, here.stop - 1, 0, source.shape[0])
            with pieces(*span, chunk) as run:
                packed = panel.shifted(-run[0])
                with loop(*run) as j:
                    v.read_row(packed.at(j), source.at(j))
                terms = _Terms(v, sums, weight, packed, columns, ahead)
                with pieces(*reach.outputs(*run, here), rows) as (first, stop):
                    _sum_tile(terms, rows, first, stop, run, reach)
            with loop(here.first, here.stop) as i:
                begin, end = reach.sources(i, i, 0, source.shape[0])
                extra = v.splat(padding(fill, slots - (end - begin)))
                v.write_row(result.at(i), lambda at: v.load(sums, (i, at)) + extra)
    return function.result


def padding(fill: Expr, empty_slots: Expr) -> Expr:
    """Return what empty slots add to a sum. With none it is zero, even for an infinite `fill`."""
    return let(T.Select(empty_slots > 0, fill * T.cast(empty_slots, "float64"), T.float64(0)))


def _by_output_and_source(weights: Array, left: Expr, transposed: Expr) -> Array:
    """View `weights[query, key - query + left]` with the output row as the first index."""
    per_key = weights.strides[1]
    per_query = weights.strides[0] - per_key
    strides = T.Select(transposed, per_key, per_query), T.Select(transposed, per_query, per_key)
    return matrix(weights, (), strides, left * per_key)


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
        weights = [self.weights.shifted(T.min(first + r, stop - 1), begin) for r in range(rows)]

        def weight(r: int, j: Expr) -> Expr:
            if r == 1:  # Rows of weights are short and far apart, which defeats the hardware.
                where = self.ahead + (j & 7), j
                matrix(weights[0], (1, 1, 1), (*self.weights.strides, 1)).prefetch(*where)
            return v.get(weights[r], (0, j))

        def add_vectors(at: Expr, count: int) -> None:
            sums, sources = self.sums.shifted(first, at), self.sources.shifted(begin, at)
            totals = v.product(
                [[v.load(sums, (r, c * v.lanes)) for c in range(count)] for r in range(rows)],
                end - begin,
                weight,
                lambda j, c: v.load(sources, (j, c * v.lanes)),
            )
            for r, row in enumerate(totals):
                with when(first + r < stop):
                    v.store_tile(sums.shifted(r), [row])

        with when(begin < end):
            vector_groups(v, steps(self.sums.shape[1], v.lanes), self.columns, add_vectors)


def _sum_tile(
    terms: _Terms, rows: int, first: Expr, stop: Expr, run: tuple[Expr, Expr], reach: _Reach
) -> None:
    """Add the sources that all rows of a tile meet together, then each row's own.

    Filling the band's corners with zero weights would be simpler, but zero times an infinite
    value is NaN, which would then reach rows that do not meet that value.
    """
    begin, end = reach.sources(stop - 1, first, *run)
    end = let(T.max(begin, end))
    terms.add(first, stop, rows, begin, end)
    with when(end - begin < run[1] - run[0]), loop(first, stop) as i:
        low, high = reach.sources(i, i, *run)
        terms.add(i, stop, 1, low, let(T.min(high, begin)))
        terms.add(i, stop, 1, let(T.max(low, end)), high)
