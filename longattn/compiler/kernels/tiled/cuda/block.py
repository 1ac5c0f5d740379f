"""What the tiled kernels have in common: their arguments, and how a block starts and ends."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from longattn.compiler.cuda import primitives as cu
from longattn.compiler.cuda import scoring
from longattn.compiler.cuda.primitives import Array, Expr
from longattn.compiler.isa.cores import THREADS, Rows, cores_for
from longattn.compiler.kernels.tiled.cuda.walk import (
    COPIED,
    OwnRows,
    Pattern,
    Scratch,
    Side,
    Visit,
    Walk,
)

#: The log-sum-exp of a query that takes no part in the backward pass.
OFF = math.inf


@dataclass(frozen=True)
class Heads:
    """A (batch, heads, length, size) argument."""

    array: Array
    size: Expr

    def rows(self, batch: Expr, head: Expr, first_column: Expr = 0) -> Rows:
        array = self.array.at(batch, head).shifted(first_column)
        return Rows(array, cu.cast(self.size, "int32") - first_column)


class Shapes:
    """The sizes of one call, and the declaration of tensors in terms of them."""

    def __init__(self, dtype: str) -> None:
        self.dtype = dtype
        self.batch, self.heads, self.key_heads = cu.sizes("batch heads key_heads")
        self.queries, self.keys = cu.sizes("queries keys")
        self.key_size, self.value_size = cu.sizes("key_size value_size")

    def inputs(self) -> tuple[Heads, Heads, Heads]:
        return (
            self.per_query("query", self.key_size),
            self.per_key("key", self.key_size, self.key_heads),
            self.per_key("value", self.value_size, self.key_heads),
        )

    def per_query(self, name: str, size: Expr) -> Heads:
        shape = self.batch, self.heads, self.queries, size
        return Heads(cu.tensor(name, shape, self.dtype, "rows"), size)

    def per_key(self, name: str, size: Expr, heads: Expr) -> Heads:
        return Heads(
            cu.tensor(name, (self.batch, heads, self.keys, size), self.dtype, "rows"), size
        )

    def scalars(self, name: str, *count: int) -> Array:
        """Declare float32 values for each query."""
        shape = self.batch, self.heads, self.queries, *count
        return cu.tensor(name, shape, "float32", "contiguous")


class _Keys(Side):
    """Keys, less those that are padding."""

    def __init__(self, length: Expr, pattern: Pattern, batch: Expr) -> None:
        super().__init__(length)
        self._pattern, self._batch = pattern, batch

    def fetch(self, position: Expr, wanted: Expr) -> tuple[Expr, list[Expr]]:
        real = cu.Variable(cu.select(wanted, 1, 0), name="real")
        with cu.when(cu.all_of(wanted, self._pattern.masked > 0)):
            real.value = self._pattern.key_mask[self._batch, position]
        return real.value != 0, []


class Statistics(Side):
    """One head's queries in the backward pass, less those that are switched off.

    Each has its log-sum-exp, and its delta: `grad_out . out - grad_lse`.
    """

    extras = 2
    LSE, DELTA = range(extras)

    def __init__(self, length: Expr, table: Array) -> None:
        super().__init__(length)
        self._table = table

    def fetch(self, position: Expr, wanted: Expr) -> tuple[Expr, list[Expr]]:
        lse, delta = cu.Variable(OFF, name="lse"), cu.Variable(0.0, name="delta")
        with cu.when(wanted):
            lse.value, delta.value = self._table.load_vector((position, 0), self.extras)
        return lse.value != OFF, [lse.value, delta.value]


class Block:
    """Declares the options, launches the grid, and starts to copy the block's own rows.

    The block owns queries, or keys if `key_result_heads` is given. `head` counts the heads of
    the results, and each of those stands for `share` query heads.
    """

    def __init__(
        self,
        kernel: cu.Definition,
        shapes: Shapes,
        size: int,
        own: Sequence[Heads],
        visited: Sequence[Heads],
        table: Array | None = None,
        key_result_heads: Expr = None,
        parts: int = 1,
        *,
        rows: int,
        columns: int,
        resident: int,
    ) -> None:
        self._shapes, self._visited, self._table = shapes, visited, table
        self._owns_keys, self._width = key_result_heads is not None, size // parts
        self._pattern = Pattern()
        first_head, head_count = cu.scalar("first_head"), cu.scalar("head_count")
        self._declare_scoring()
        # Neighbouring blocks take neighbouring tiles, and so meet the same columns in the cache.
        tiles = self._pattern.tiles(rows)
        grid = shapes.batch * head_count * tiles * parts
        index, thread = kernel.launch(grid, THREADS, resident)

        self.cores = cores_for(shapes.dtype, size, rows, columns, thread)
        self.batch, head, tile, part = cu.unravel(index, head_count, tiles, parts)
        self.head, self.first_column = cu.let(first_head + head, "head"), part * self._width
        self.share = _ratio(shapes.heads, key_result_heads) if self._owns_keys else 1
        group = _ratio(shapes.heads, shapes.key_heads)
        self.key_head = cu.let(cu.div(self.head * self.share, group), "key_head")
        self._allocate(len(own))
        self._start(own, tile)

    def _declare_scoring(self) -> None:
        self.scale, self.capped = cu.scalar("scale", "float32"), cu.scalar("capped") != 0
        self.scale_over_cap = cu.scalar("scale_over_cap", "float32")
        # From a product, or with a soft cap from its tanh, to a score.
        self.factor = cu.scalar("factor", "float32")
        self._seed = cu.tensor("seed", cu.sizes("seeds"), "int64", "contiguous")
        self._threshold, self.boost = cu.scalar("threshold", "int64"), cu.scalar("boost", "float32")

    def _allocate(self, own: int) -> None:
        cores = self.cores
        arrays = cu.dynamic_shared(
            *[((cores.rows * cores.pitch,), cores.dtype)] * own,
            *[((COPIED, cores.columns * cores.pitch), cores.dtype)] * len(self._visited),
            *Scratch.shapes(cores, Statistics.extras if self._owns_keys else 0),
        )
        end = own + len(self._visited)
        self.own_tiles, self._stages = arrays[:own], arrays[own:end]
        self._scratch = Scratch(*arrays[end:])

    def _start(self, own: Sequence[Heads], tile: Expr) -> None:
        side = self._keys() if self._owns_keys else self._queries(self.head)
        self.rows = OwnRows(self.cores, self._pattern, side, self.batch, tile)
        head = self.key_head if self._owns_keys else self.head
        sources = [tensor.rows(self.batch, head) for tensor in own]
        pairs = zip(self.own_tiles, sources, strict=True)
        self.cores.copy(self.cores.rows, self.rows.find_position, *pairs)
        columns = self._shapes.queries if self._owns_keys else self._shapes.keys
        self.rows.find_bounds(self._scratch, cu.cast(columns, "int32"))

    def _keys(self) -> Side:
        return _Keys(self._shapes.keys, self._pattern, self.batch)

    def _queries(self, head: Expr) -> Side:
        if self._table is None:
            return Side(self._shapes.queries)
        return Statistics(self._shapes.queries, self._table.at(self.batch, head))

    def dropout(self, query_head: Expr) -> scoring.Dropout:
        stream = cu.cast(self.batch, "int64") * self._shapes.heads + query_head
        return scoring.Dropout(self._seed, stream, self._threshold)

    def walk(self, query_head: Expr, visited_head: Expr, dropout: scoring.Dropout) -> Walk:
        side = self._queries(query_head) if self._owns_keys else self._keys()
        rows = [tensor.rows(self.batch, visited_head) for tensor in self._visited]
        sources = list(zip(self._stages, rows, strict=True))
        column_hash = dropout.query if self._owns_keys else dropout.key
        self.rows.store_hashes(dropout.key if self._owns_keys else dropout.query)
        return Walk(self.rows, side, query_head, self._scratch, sources, column_hash)

    def kept(self, dropout: scoring.Dropout, visit: Visit) -> Array:
        """Return a word for each of a thread's rows, with bit `c` set if dropout keeps that."""
        cores = self.cores
        bits = cu.registers((cores.thread_rows,), "uint32", 2**32 - 1, "kept")
        with cu.when(dropout.active), cu.unrolled(cores.thread_rows) as r:
            own = cu.let(self.rows.hash(r))
            with cu.unrolled(cores.thread_columns) as c:
                dropped = cu.cast(cu.negate(dropout.keeps(own, visit.hash(c))), "uint32")
                bits[r] ^= dropped << cu.cast(c, "uint32")
        return bits

    def store(self, sums: Array, factor: Callable[[Expr], Expr], own: int, out: Heads) -> None:
        """Scale each row and write it out, by way of the own tile with that number."""
        cores = self.cores
        with cu.unrolled(cores.thread_rows) as r:
            idle = cu.let(self.rows.idle(r), "idle")
            with cu.unrolled(self._width // cores.lanes) as d:
                sums[r, d] = cu.select(idle, 0, sums[r, d] * factor(r))
        rows = out.rows(self.batch, self.head, self.first_column)
        cores.store(sums, self._width, self.own_tiles[own], rows, self.rows.position)


def _ratio(many: Expr, few: Expr) -> Expr:
    return cu.let(cu.div(cu.cast(many, "int32"), cu.cast(few, "int32")))
