"""Slot products over a band, on register tiles."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from longattn._spec.limits import MAX_PRODUCT_SIZE
from longattn._spec.signatures import products as signatures
from longattn.compiler import ir
from longattn.compiler.cpu.program import Array, Workspace, index, tasks
from longattn.compiler.ir import Declared, Expr, clamp, let, loop, maximum, minimum, pieces, steps
from longattn.compiler.isa.vectors import Vectors, generator
from longattn.compiler.kernels.products.cpu.panels import fill_panel
from longattn.compiler.kernels.products.slots import Band, Run, padding, runs


@contextmanager
def _runs(a: Declared, size: int) -> Iterator[tuple[Run, Workspace]]:
    shares = let(steps(a.length, size))
    with tasks(a.batch * shares * a.heads) as task:
        workspace, (batch, share, head) = Workspace(), ir.unravel(task, shares, a.heads)
        with runs(a, batch, head, share, size) as run:
            yield run, workspace


def _scratch_rows(v: Vectors, workspace: Workspace, rows: int, size: Expr) -> Array:
    """Reserve rows of `size`, padded to whole vectors and close together."""
    memory = workspace.array((rows, MAX_PRODUCT_SIZE), v.scalar)
    return memory.view(0, (rows, size), (steps(size, v.lanes) * v.lanes, 1))


@generator(signatures.BAND_SCORES)
def scores(a: Declared, v: Vectors, rows: int, columns: int, block: int) -> None:
    """Multiply `rows` queries at a time by a transposed panel of `columns` vectors of keys."""
    width = columns * v.lanes
    band, size = Band(a), a.size
    ir.require(size <= MAX_PRODUCT_SIZE, "the head size is too large")

    with _runs(a, block) as (here, workspace):
        q, k, result = map(here.sequence, (a.queries, a.keys, a.out))
        packed = _scratch_rows(v, workspace, block, size)
        panel = workspace.array((MAX_PRODUCT_SIZE, width), v.scalar)
        tile = workspace.array((rows + 1, width), v.scalar)  # A tail reads a whole vector.

        with loop(here.first, here.stop) as i:
            v.read_row(packed.at(i - here.first), q.at(i))
            _fill_empty_slots(v, result.at(i), band.back - i, k.shape[0], a.fill)
        with pieces(*band.sources(here.first, here.stop - 1, 0, k.shape[0]), width) as part:
            fill_panel(v, workspace, panel, k, *part)
            with pieces(*band.outputs(*part, here), rows) as (first, stop):
                some = [packed.at(minimum(first + r, stop - 1) - here.first) for r in range(rows)]
                sums = v.product(v.zeros(rows, columns), size, lambda r, t: some[r][t], panel)
                v.store_tile(tile, sums)
                with loop(first, stop) as i:
                    _store_slots(v, result.at(i), tile.at(i - first), i, part, band)


def _fill_empty_slots(v: Vectors, row: Array, key_zero: Expr, keys: Expr, fill: Expr) -> None:
    """Fill the slots before `key_zero`, the slot of the first key, and those after the last."""
    slots = row.shape[0]
    for begin, end in (0, clamp(key_zero, 0, slots)), (clamp(key_zero + keys, 0, slots), slots):
        v.write_row(row.dense_rows().view(begin, (end - begin,), (1,)), lambda _: v.splat(fill))


def _store_slots(
    v: Vectors, slots: Array, by_key: Array, i: Expr, part: tuple[Expr, Expr], band: Band
) -> None:
    """Copy query `i`'s scores for a part of the keys to the slots that point at them."""
    begin, end = band.sources(i, i, *part)
    source = by_key.moved(begin - part[0])
    row = slots.dense_rows().view(begin - i + band.back, (end - begin,), (1,))
    v.write_row(row, lambda at: v.load(source, at))


@generator(signatures.BAND_SUM)
def weighted_sum(a: Declared, v: Vectors, rows: int, columns: int, block: int, chunk: int) -> None:
    """Add `chunk` source rows at a time to tiles of `rows` outputs by `columns` vectors.

    The transposed sum differs only in where a weight lies, so one kernel does both.
    """
    band, size = Band(a, a.transposed != 0), a.size
    ir.require(size <= MAX_PRODUCT_SIZE, "the head size is too large")
    ahead = let(ir.select(a.transposed != 0, index(32), index(rows)))

    with _runs(a, block) as (here, workspace):
        source, result = here.sequence(a.values), here.sequence(a.out)
        weight = band.by_output_and_source(here.sequence(a.weights))
        sums = _scratch_rows(v, workspace, block + rows, size)
        panel = _scratch_rows(v, workspace, chunk, size)
        sums = sums.moved(-here.first)

        with loop(here.first, here.stop + rows) as i:
            v.fill_row(sums.at(i), size)
        sources = band.sources(here.first, here.stop - 1, 0, source.shape[0])
        with pieces(*sources, chunk) as part:
            packed = panel.moved(-part[0])
            with loop(*part) as j:
                v.read_row(packed.at(j), source.at(j))
            terms = _Terms(v, sums, weight, packed, columns, ahead)
            with pieces(*band.outputs(*part, here), rows) as (first, stop):
                _sum_tile(terms, rows, first, stop, part, band)
        with loop(here.first, here.stop) as i:
            extra = let(v.splat(padding(a.fill, band.empty_slots(i, source.shape[0]), a.dtype)))
            v.write_row(result.at(i), lambda at: v.load(sums, (i, at)) + extra)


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
            totals = v.product(v.load_tile(sums, rows, count), end - begin, weight, sources)
            for r, row in enumerate(totals):
                with ir.when(first + r < stop):
                    v.store_tile(sums.moved(r), [row])

        with ir.when(begin < end):
            v.in_groups(steps(self.sums.shape[1], v.lanes), self.columns, add_vectors)


def _sum_tile(
    terms: _Terms, rows: int, first: Expr, stop: Expr, part: tuple[Expr, Expr], band: Band
) -> None:
    """Add the sources that all rows of a tile meet together, then each row's own.

    Filling the band's corners with zero weights would be simpler, but zero times an infinite
    value is NaN, which would then span rows that do not meet that value.
    """
    begin, end = band.sources(stop - 1, first, *part)
    end = let(maximum(begin, end))
    terms.add(first, stop, rows, begin, end)
    with ir.when(end - begin < part[1] - part[0]), loop(first, stop) as i:
        low, high = band.sources(i, i, *part)
        terms.add(i, stop, 1, low, let(minimum(high, begin)))
        terms.add(i, stop, 1, let(maximum(low, end)), high)
