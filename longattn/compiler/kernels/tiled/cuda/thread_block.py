"""What the tiled kernels have in common: how a block of threads starts and ends."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence

from longattn._spec.generations import ABSENT, ABSENT_BY_KEY, FIXED
from longattn.compiler.cuda import primitives as cu
from longattn.compiler.cuda.primitives import Array, Expr
from longattn.compiler.ir import Declared
from longattn.compiler.isa import scalars
from longattn.compiler.isa.cuda_cores import cores_for
from longattn.compiler.isa.warp_cores import Place, Places, Rows, Run, TensorCores
from longattn.compiler.kernels.tiled.cuda.grid import Grid
from longattn.compiler.kernels.tiled.cuda.own_rows import OwnRows, Side
from longattn.compiler.kernels.tiled.cuda.visit import Products, Visit
from longattn.compiler.kernels.tiled.cuda.walk import Scratch, Walk
from longattn.compiler.scoring import Scoring

#: The log-sum-exp of a query that takes no part in the backward pass.
OFF = math.inf


class _Keys(Side):
    """Keys, less those that are padding."""

    are_keys = True

    def fetch(self, place: Place) -> tuple[Expr, list[Expr]]:
        return self.scoring.is_real(self.batch, place.position, place.position >= 0), []

    def fetch_all(self, positions: list[Expr]) -> list[tuple[Expr, list[Expr]]]:
        real = [cu.Variable(position >= 0, "int32") for position in positions]
        with cu.when(self.scoring.masked):  # One branch, so that the rest is skipped.
            for each, (value, _) in zip(real, super().fetch_all(positions), strict=True):
                each.value = cu.cast(value, "int32")
        return [(each.value != 0, []) for each in real]


class Statistics(Side):
    """Queries in the backward pass, less those that are switched off.

    Each has its log-sum-exp, and its `scoring.delta`.
    """

    extras = 2
    LSE, DELTA = range(extras)

    def fetch(self, place: Place) -> tuple[Expr, list[Expr]]:
        lse, delta = cu.Variable(OFF, name="lse"), cu.Variable(0.0, name="delta")
        with cu.when(self.wanted(place.position)):
            where = self.batch, self.head + place.member, place.position, 0
            lse.value, delta.value = self.scoring.a.statistics.load_vector(where, self.extras)
        return lse.value != OFF, [lse.value, delta.value]

    def score_size(self, extras: list[Expr]) -> Expr:
        return cu.call("float32", "fabsf", extras[self.LSE])

    def wanted(self, position: Expr) -> Expr:
        return position >= 0


class ThreadBlock:
    """Launches the grid, and starts to copy the block's own rows: queries, or keys.

    A block writes `width` columns of its results, from `first_column` on. If it is `wide`, a row
    would not fit in shared memory: products read their operands in place, and the tiles in shared
    memory hold only the block's columns of what is `summed`.
    """

    def __init__(
        self,
        kernel: cu.Definition,
        a: Declared,
        size: int,
        results: Sequence[Array],
        summed: Sequence[int],
        *,
        queries: type[Side] = Side,
        owns_keys: bool = False,
        width: int | None = None,
        wide: int = 0,
        rows: int,
        columns: int,
        resident: int,
        hold: int = 0,
        stages: int = 2,
        architecture: str = "",
    ) -> None:
        """`summed` numbers the other side's tensors whose rows are added up into the results."""
        kind = cores_for(a.dtype, architecture)
        if architecture:
            a.specialise(ABSENT_BY_KEY if owns_keys else ABSENT, FIXED)
        self.scoring, self.width = Scoring(a, scalars.for_inputs(a.dtype)), width or size
        rewritten = cu.any_of(self.scoring.capped, self.scoring.biased, a.scale <= 0)
        #: Whether scores are products times a positive factor. The host's answer takes no register.
        self.only_scales = cu.let(cu.select(rewritten, 0, 1), "only_scales")
        self._queries, self._owns_keys, self._hold = queries, owns_keys, bool(hold)
        self._wide, self._staged = wide, summed if wide else range(2)
        widest = [cu.cast(x.shape[3], "int32") for x in results] or [1]
        parts = cu.let(cu.ceil_div(cu.maximum(widest[0], widest[-1]), size)) if wide else None
        parts = size // self.width if parts is None else parts
        # Each head of the keys' results stands for so many query heads.
        self._heads = cu.let(cu.cast(cu.div(a.heads, a.result_heads), "int32")) if owns_keys else 1
        grid = Grid(kernel, a, *((a.keys, a.result_heads) if owns_keys else (a.queries, a.heads)))
        most = cu.ceil_div(grid.most_rows, rows), a.spread * cu.ceil_div(grid.split_rows, rows)
        threads = kind.threads_for(size, rows, columns)
        tensors = *self._tensors(True), *self._tensors(False), *results
        self._rows = {tensor: Rows.of(tensor) for tensor in tensors}
        divisors = self.scoring.group, self.scoring.laps, a.listed_size, parts
        share, number, thread = grid.launch(cu.maximum(*most) * parts, threads, resident, divisors)

        self.cores = cores = kind(a.dtype, size, rows, columns, thread)
        owned = 1 if wide else len(self._tensors(owns_keys))
        shapes = [
            *[((rows * cores.pitch,), cores.dtype)] * owned,
            *[((stages, columns * cores.pitch), cores.dtype)] * len(self._staged),
        ]
        extras = Statistics.extras if owns_keys else 0
        arrays, scratch = Scratch.allocate(cores, shapes, stages, extras, resident)
        self._own_tiles, self._stages, self._scratch = arrays[:owned], arrays[owned:], scratch

        tiles = cu.let(cu.ceil_div(share.rows, rows), "tiles")
        kernel.leave_unless(number < tiles * share.taken * parts)
        tile, part = cu.unravel(number, parts)
        split, tile = (0, tile) if a.is_fixed("spread") else cu.unravel(tile, tiles)
        # If it is causal, later queries see more. Long blocks go first, and short ones fill in.
        tile = tile if owns_keys else cu.let(tiles - 1 - tile, "tile")
        self.first_column = cu.let(part * self.width) if wide or self.width < size else 0
        self.rows = OwnRows(cores, share, tile, share.first_split + split, scratch.tables)
        self.batch, self.head = self.rows.batch, self.rows.head
        self.side = self._side(owns_keys, self.head)
        if not wide:
            sources = self._sources(owns_keys, self.head * self._heads)
            cores.copy(rows, self.rows.place, *zip(self._own_tiles, sources, strict=True))

    def _side(self, keys: bool, head: Expr) -> Side:
        return (_Keys if keys else self._queries)(self.scoring, self.batch, head)

    def _tensors(self, keys: bool) -> list[Array]:
        a = self.scoring.a
        if keys:
            return [a.key, a.value]
        return [a.query] if self._queries is Side else [a.query, a.grad_out]

    def _sources(self, keys: bool, query_head: Expr, first_column: Expr = 0) -> list[Rows]:
        s, tensors = self.scoring, self._tensors(keys)
        heads = (
            s.key_rows(self.batch, cu.let(cu.div(query_head, s.group)))
            if keys
            else [x.at(self.batch).at(query_head) for x in tensors]
        )
        return [self._rows[x].of_head(h, first_column) for x, h in zip(tensors, heads, strict=True)]

    @contextlib.contextmanager
    def visits(self) -> Iterator[tuple[Visit, Products]]:
        """Loop over the tiles of all heads and laps."""
        s, owns_keys = self.scoring, self._owns_keys
        with cu.loop(0, self._heads * s.laps, unroll=1) as turn:
            member, lap = cu.unravel(turn, s.laps) if owns_keys else (0, turn)
            head = cu.let(self.head * self._heads + member, "query_head")
            self.rows.start_lap(self._side(owns_keys, head), lap, self._queries != Side)
            sources = self._sources(not owns_keys, head, self.first_column if self._wide else 0)
            stages = list(zip(self._stages, (sources[n] for n in self._staged), strict=True))
            walk = Walk(self.rows, self._side(not owns_keys, head), self._scratch, stages)
            products = [self._product(n, head) for n in range(len(self._tensors(owns_keys)))]
            with walk.visits() as (visit, fetch):

                def multiply() -> list[Array]:
                    results = [product(visit) for product in products]
                    if self.cores.runs_on:
                        fetch()
                        self.cores.wait()
                    return results

                yield visit, multiply

    def _product(self, n: int, head: Expr) -> Callable[[Visit], Array]:
        if not self._wide:
            multiply = self.cores.multiplier(self._own_tiles[n], self._hold)
            return lambda visit: multiply(visit.tiles[n])
        own, other = (self._sources(x, head)[n] for x in (self._owns_keys, not self._owns_keys))
        return lambda visit: self.cores.multiply_in_place(own, self.rows.place, other, visit.place)

    def multiply_alone(self, visit: Visit) -> Array:
        """Repeat the product of queries and keys, in a branch that other warps may skip."""
        assert isinstance(self.cores, TensorCores)
        return self.cores.multiply_alone(self._own_tiles[0], visit.tiles[0])

    def accumulate(self, sums: Array, weights: Array, visit: Visit, n: int) -> None:
        """Add up the block's columns of the other side's tensor `n`."""
        tile = visit.tiles[self._staged.index(n)]
        if not self._wide:
            tile = tile.moved(self.cores.offset(0, 0, cu.div(self.first_column, self.cores.grain)))
        self.cores.accumulate(sums, weights, tile)

    def scale(self, sums: Array, factor: Callable[[Expr], Expr]) -> None:
        """Multiply each row by its factor. A factor of 0 gives zeros, whatever the sums hold."""
        with cu.unrolled(self.cores.thread_rows) as r:
            each = cu.let(factor(r), "factor")
            with cu.unrolled(self.width // self.cores.lanes) as d:
                sums[r, d] *= each
            with cu.when(cu.warp_any(each == 0)), cu.unrolled(self.width // self.cores.lanes) as d:
                sums[r, d] = cu.select(each == 0, 0, sums[r, d])

    def store(self, sums: Array, own: int, out: Array) -> None:
        """Write the rows out, by way of the own tile with that number."""
        tile = self._own_tiles[0 if self._wide else own]
        self.cores.store(sums, self.width, tile, self._rows_of(out), self.rows.place)

    @contextlib.contextmanager
    def runs(self, size: Expr, places: Places) -> Iterator[Run]:
        """`Cores.runs` for this block's part of rows of `size` sums."""
        size = cu.cast(size, "int32") - self.first_column
        with self.cores.runs(self.width, size, places) as (cells, place, column):
            yield cells, place, self.first_column + column

    def store_split(self, sums: Array, slots: Array) -> None:
        with self.runs(slots.shape[1], self.rows.slot) as (cells, slot, column):
            slots.store_vector((slot.position, column), [sums[cell] for cell in cells])

    def store_gradient(self, sums: Array, factor: Expr, own: int, out: Array, slots: Array) -> None:
        def whole() -> None:
            with cu.when(self.scoring.a.adding != 0):
                self.cores.add_stored(sums, self.width, self._rows_of(out), self.rows.place)
            self.store(sums, own, out)

        self.scale(sums, lambda r: cu.select(self.rows.idle(r), 0, factor))
        cu.branch(self.rows.is_split, lambda: self.store_split(sums, slots), whole)

    def _rows_of(self, tensor: Array) -> Rows:
        return self._rows[tensor].of_head(tensor.at(self.batch).at(self.head), self.first_column)
