"""What the tiled kernels have in common: how a block of threads starts and ends."""

import math
from collections.abc import Callable

from longattn.compiler.cuda import primitives as cu
from longattn.compiler.cuda.primitives import Array, Expr
from longattn.compiler.isa.warp_cores import THREADS, Rows, cores_for
from longattn.compiler.kernels.tiled.cuda.own_rows import OwnRows, Side
from longattn.compiler.kernels.tiled.cuda.walk import COPIED, Scratch, Visit, Walk
from longattn.compiler.kernels.tiled.lines import Lines
from longattn.compiler.scoring import Dropout, Scoring

#: The log-sum-exp of a query that takes no part in the backward pass.
OFF = math.inf


class _Keys(Side):
    """Keys, less those that are padding."""

    are_keys = True

    def fetch(self, position: Expr, wanted: Expr) -> tuple[Expr, list[Expr]]:
        return self.scoring.is_real(self.batch, position, wanted), []


class Statistics(Side):
    """One head's queries in the backward pass, less those that are switched off.

    Each has its log-sum-exp, and its `scoring.delta`.
    """

    extras = 2
    LSE, DELTA = range(extras)

    def fetch(self, position: Expr, wanted: Expr) -> tuple[Expr, list[Expr]]:
        lse, delta = cu.Variable(OFF, name="lse"), cu.Variable(0.0, name="delta")
        with cu.when(wanted):
            where = self.batch, self.head, position, 0
            lse.value, delta.value = self.scoring.a.statistics.load_vector(where, self.extras)
        return lse.value != OFF, [lse.value, delta.value]


class ThreadBlock:
    """Launches the grid, and starts to copy the block's own rows: queries, or keys.

    `head` counts the heads of the results, and each of those stands for `heads_each` query heads.
    With several `parts`, each block writes one part of the head size.
    """

    def __init__(
        self,
        kernel: cu.Definition,
        scoring: Scoring,
        size: int,
        *,
        backward: bool = False,
        owns_keys: bool = False,
        parts: int = 1,
        rows: int,
        columns: int,
        resident: int,
    ) -> None:
        self.scoring, a, self._width = scoring, scoring.a, size // parts
        self._backward, self._owns_keys = backward, owns_keys
        length = cu.let(cu.cast(a.keys if owns_keys else a.queries, "int32"), "length")
        lines = Lines(a.block_size, a.dilation, cu.const(0, "int32"), length)
        per_line = cu.let(cu.ceil_div(lines.longest, rows), "per_line")
        self.heads_each = (
            cu.let(cu.cast(cu.div(a.heads, a.result_heads), "int32")) if owns_keys else 1
        )
        # Neighbouring blocks take neighbouring tiles, and so meet the same columns in the cache.
        grid = a.head_count, lines.count, per_line, parts
        index, thread = kernel.launch(math.prod(grid, start=a.batch), THREADS, resident)

        self.cores = cores = cores_for(a.query.dtype, size, rows, columns, thread)
        self.batch, head, line, tile, part = cu.unravel(index, *grid)
        self.head, self.first_column = cu.let(a.first_head + head, "head"), part * self._width
        self.key_head = cu.let(cu.div(self.head * self.heads_each, scoring.group), "key_head")

        side, sources = self._side(owns_keys, self.head)
        arrays = cu.dynamic_shared(
            *[((rows * cores.pitch,), cores.dtype)] * len(sources),
            *[((COPIED, columns * cores.pitch), cores.dtype)] * 2,
            *Scratch.shapes(cores, Statistics.extras if owns_keys else 0),
        )
        self.own_tiles, rest = arrays[: len(sources)], arrays[len(sources) :]
        self._stages, self._scratch = rest[:2], Scratch(*rest[2:])
        self.rows = OwnRows(cores, side, *lines.line(line), tile)
        cores.copy(rows, self.rows.find_position, *zip(self.own_tiles, sources, strict=True))
        self.rows.find_bounds(self._scratch.rows, self._scratch.summaries, masks_idle=not backward)

    def _side(self, keys: bool, head: Expr) -> tuple[Side, list[Rows]]:
        """Return the block's keys, or one head's queries, with their tensors."""
        a = self.scoring.a
        if keys:
            tensors = self.scoring.key_rows(self.batch, self.key_head)
            return _Keys(self.scoring, self.batch, head), [Rows.of(x) for x in tensors]
        kind, inputs = (Statistics, [a.query, a.grad_out]) if self._backward else (Side, [a.query])
        return kind(self.scoring, self.batch, head), [
            Rows.of(x.at(self.batch, head)) for x in inputs
        ]

    def walk(self, query_head: Expr, dropout: Dropout) -> Walk:
        side, sources = self._side(not self._owns_keys, query_head)
        self.rows.store_hashes(dropout.key if self._owns_keys else dropout.query)
        pairs = list(zip(self._stages, sources, strict=True))
        return Walk(self.rows, side, self._scratch, pairs, dropout)

    def kept(self, dropout: Dropout, visit: Visit) -> Array:
        """Return a word for each of a thread's rows, with bit `c` set if dropout keeps that."""
        cores = self.cores
        bits = cu.registers((cores.thread_rows,), "uint32", 2**32 - 1, "kept")
        with cu.when(dropout.active), cu.unrolled(cores.thread_rows) as r:
            own = cu.let(self.rows.hash(r))
            with cu.unrolled(cores.thread_columns) as c:
                dropped = cu.cast(cu.negate(dropout.keeps(own, visit.hash(c))), "uint32")
                bits[r] ^= dropped << cu.cast(c, "uint32")
        return bits

    def store(self, sums: Array, factor: Callable[[Expr], Expr], own: int, out: Array) -> None:
        """Scale each row and write it out, by way of the own tile with that number.

        A factor of 0 gives zeros, whatever the sums hold.
        """
        cores = self.cores
        with cu.unrolled(cores.thread_rows) as r:
            each = cu.let(factor(r), "factor")
            with cu.unrolled(self._width // cores.lanes) as d:
                sums[r, d] = cu.select(each == 0, 0, sums[r, d] * each)
        rows = Rows.of(out.at(self.batch, self.head), self.first_column)
        cores.store(sums, self._width, self.own_tiles[own], rows, self.rows.position)

    def store_gradient(self, sums: Array, factor: Expr, own: int, out: Array) -> None:
        self.store(sums, lambda r: cu.select(self.rows.idle(r), 0, factor), own, out)
