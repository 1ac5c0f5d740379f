"""The product with a block-sparse weight, and the gradient of its blocks.

`longattn.ops.block_product` describes the weight. Every floating-point tensor must be contiguous.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from longattn._spec.signatures import products as signatures
from longattn.compiler import ir
from longattn.compiler.cpu.program import Array, Workspace, index, local, tasks
from longattn.compiler.ir import Declared, Expr, div, let, loop, maximum, minimum, pieces, steps
from longattn.compiler.isa.vectors import Vectors, generator
from longattn.compiler.kernels.products.cpu.panels import fill_panel

#: The scratch memory for a task's transposed input.
_PANEL_BYTES = 3 << 20
#: A transposed input is made once for each task, so tasks are few: this many for each thread.
_PANEL_TASKS = 2
#: Rows of the input that meet a block row while it is in the cache.
_DOT_ROWS = 32
#: Fewer multiplications than this take less time than waking the threads.
_SERIAL_WORK = 200_000


def _require_indices(a: Declared) -> None:
    """Refuse bad indices before any task starts.

    This is so cheap that it runs on every call, and no edit of the indices can escape it.
    """
    last = let(div(a.inputs, a.width) - 1)
    whole = ir.all_of(a.pointers[0] == 0, a.pointers[a.bounds - 1] == a.count)
    # The sign bit of each term flags a fault.
    faults = ir.Variable(ir.select(whole, index(0), index(-1)))
    with loop(a.bounds - 1) as row:
        end = let(a.pointers[row + 1])
        faults.value |= end | (end - a.pointers[row])
    with loop(a.count) as block:
        column = let(a.columns[block])
        faults.value |= column | (last - column)
    ir.require(faults.value >= 0, "the weight's indices are out of range")


def _blocks_of(a: Declared, row: Expr) -> Any:
    return loop(a.pointers[row], a.pointers[row + 1])


def _totals(v: Vectors, dots: Array) -> Array:
    """Add up the lanes of each vector in a matrix."""
    sums = [dots[cell] for cell in itertools.product(*map(range, dots.shape))]
    sums += [v.splat(0)] * (-len(sums) % v.lanes)
    totals = local((len(sums),), v.scalar)
    for n in range(0, len(sums), v.lanes):
        v.store(totals, n, v.sums(sums[n : n + v.lanes]))
    return totals.view(0, dots.shape, dots.strides)


def _rows(array: Array, first: Expr, stop: Expr, count: int) -> list[Array]:
    """Return `count` rows from `first`. Those from `stop` on repeat the last."""
    return [array.at(minimum(first + n, stop - 1)) for n in range(count)]


@dataclass(frozen=True)
class _Product:
    v: Vectors
    x: Array
    blocks: Array
    a: Declared
    out: Array

    def bias_of(self, output: Expr) -> Expr:
        v, bias = self.v, self.a.bias
        return let(ir.read(ir.given(bias), lambda: v.get(bias, output), ir.cast(0, v.scalar)))

    def by_dots(self, rows: int, columns: int) -> None:
        """For few input rows: vectors run along a block's rows, and nothing is copied."""
        length, block_rows = self.x.shape[0], self.a.bounds - 1

        def run(count: Callable[[Expr], Any]) -> None:
            with count(steps(length, _DOT_ROWS) * block_rows) as task:
                group, block_row = ir.unravel(task, block_rows)
                first = let(group * _DOT_ROWS)
                stop = let(minimum(first + _DOT_ROWS, length))
                tiles = let(div(stop - first, rows))
                with loop(tiles) as tile:
                    self._dot_rows(let(first + tile * rows), block_row, rows, columns)
                with loop(first + tiles * rows, stop) as i:
                    self._dot_rows(i, block_row, 1, 2 * columns)

        work = length * math.prod(self.blocks.shape)
        ir.branch(work < _SERIAL_WORK, lambda: run(loop), lambda: run(tasks))

    def with_width(self, v: Vectors) -> "_Product":
        """Return this product for blocks that are known to be one vector of `v` wide."""
        count, height, _ = self.blocks.shape
        shape, strides = (count, height, index(v.lanes)), (height * v.lanes, v.lanes, 1)
        return replace(self, v=v, blocks=replace(self.blocks, shape=shape, strides=strides))

    def _dot_rows(self, i: Expr, block_row: Expr, rows: int, columns: int) -> None:
        _, height, width = self.blocks.shape
        with pieces(0, height, columns) as (first, stop):
            dots = self.v.registers(self.v.zeros(rows, columns))
            with _blocks_of(self.a, block_row) as block:
                start = let(self.a.columns[block] * width)
                inputs = [self.x.at(i + r).moved(start) for r in range(rows)]
                weights = _rows(self.blocks.at(block), first, stop, columns)
                self.v.add_dots(dots, inputs, weights, width)
            totals = _totals(self.v, dots)
            with loop(stop - first) as c:
                output = let(block_row * height + first + c)
                bias = self.bias_of(output)
                for r in range(rows):
                    self.v.put(self.out, (i + r, output), totals[r, c] + bias)

    def by_panels(self, rows: int, vectors: int) -> None:
        """For many input rows: each lane serves one, so that any block shape fills the vectors."""
        v, lanes, threads = self.v, vectors * self.v.lanes, self.a.threads
        length, block_rows = self.x.shape[0], self.a.bounds - 1
        groups = let(steps(length, lanes))
        wanted = ir.select(threads > 1, steps(threads * _PANEL_TASKS, groups), index(1))
        shares = let(minimum(wanted, block_rows))
        with tasks(groups * shares) as task:
            workspace = Workspace()
            panel = workspace.array((self.panel_capacity(vectors), lanes), v.scalar)
            group, share = ir.unravel(task, shares)
            first = let(group * lanes)
            stop = let(minimum(first + lanes, length))
            fill_panel(v, workspace, panel, self.x, first, stop)

            begin, end = (let(div(n * block_rows, shares)) for n in (share, share + 1))
            height = self.blocks.shape[1]
            results = workspace.array((v.lanes + rows, lanes), v.scalar)
            with pieces(begin * height, end * height, v.lanes) as outputs:
                self._panel_outputs(results, panel, *outputs, rows)
                self._store_transposed(results, first, stop, *outputs)

    def panel_capacity(self, vectors: int) -> int:
        """Return how many input features a panel can hold."""
        lanes = self.v.lanes
        row_bytes = vectors * lanes * (8 if self.v.scalar == "float64" else 4)
        return _PANEL_BYTES // row_bytes // lanes * lanes

    def _panel_outputs(
        self, results: Array, panel: Array, begin: Expr, end: Expr, rows: int
    ) -> None:
        """Compute the output features from `begin` up to `end`, one to a row of `results`."""
        height = self.blocks.shape[1]
        with loop(div(begin, height), steps(end, height)) as block_row:
            top = let(block_row * height)
            with pieces(maximum(begin - top, 0), minimum(end - top, height), rows) as (first, stop):
                here = results.moved(top + first - begin)
                ir.branch(
                    stop - first > 1,
                    lambda: self._panel_tile(here, panel, block_row, first, stop, rows),
                    lambda: self._panel_tile(here, panel, block_row, first, stop, 1),
                )

    def _panel_tile(
        self, results: Array, panel: Array, block_row: Expr, first: Expr, stop: Expr, rows: int
    ) -> None:
        v, (_, height, width) = self.v, self.blocks.shape
        sums, vectors = local((rows, panel.shape[1]), v.scalar), panel.shape[1] // v.lanes
        outputs = [block_row * height + minimum(first + r, stop - 1) for r in range(rows)]
        v.store_tile(sums, [[v.splat(self.bias_of(output))] * vectors for output in outputs])
        with _blocks_of(self.a, block_row) as block:
            weights = _rows(self.blocks.at(block), first, stop, rows)
            inputs = panel.moved(self.a.columns[block] * width)
            start = v.load_tile(sums, rows, vectors)
            v.store_tile(sums, v.product(start, width, lambda r, t: v.get(weights[r], t), inputs))
        v.store_tile(results, v.load_tile(sums, rows, vectors))

    def _store_transposed(
        self, results: Array, first: Expr, stop: Expr, begin: Expr, end: Expr
    ) -> None:
        v = self.v
        with pieces(first, stop, v.lanes) as (low, high):
            square = local((v.lanes, v.lanes), v.scalar)
            v.transpose_matrix(square, results.moved(0, low - first), v.lanes, v.lanes)
            with loop(low, high) as i:
                row = self.out.at(i).view(begin, (end - begin,), (1,))
                v.write_row(row, lambda at: v.load(square, (i - low, at)))


@generator(signatures.BLOCK_PRODUCT)
def product(
    a: Declared, v: Vectors, dot_rows: int, dot_columns: int, panel_rows: int, panel_vectors: int
) -> None:
    """Compute `x @ weight.T + bias`. The sizes alone choose the method, never the threads."""
    length, inputs, width = a.length, a.inputs, a.width
    _require_indices(a)

    x, blocks, out = (each.dense_rows() for each in (a.x, a.blocks, a.out))
    work = _Product(v, x, blocks, a, out)
    # A panel wastes the lanes that have no input row, and dots those beyond a block's width.
    panel_lanes = panel_vectors * v.lanes
    fuller = length * v.lanes > minimum(width, v.lanes) * panel_lanes * 3 // 4

    def by_dots() -> None:
        # Narrow blocks are common, and much quicker with no loop and no mask.
        narrow = Vectors(replace(v.target, vector_bytes=min(v.target.vector_bytes, 32)), v.scalar)
        ir.branch(
            width == narrow.lanes,
            lambda: work.with_width(narrow).by_dots(dot_rows, dot_columns),
            lambda: work.by_dots(dot_rows, dot_columns),
        )

    ir.branch(
        ir.all_of(fuller, inputs <= work.panel_capacity(panel_vectors)),
        lambda: work.by_panels(panel_rows, panel_vectors),
        by_dots,
    )


@generator(signatures.BLOCK_OUTER_PRODUCT)
def outer_product(a: Declared, v: Vectors, rows: int, columns: int) -> None:
    """Compute the stored blocks of `y @ x.T`, for `y` (out, length) and `x` (in, length)."""
    height, width = a.height, a.width
    _require_indices(a)
    y, x, out = (each.dense_rows() for each in (a.y, a.x, a.out))

    with tasks(a.bounds - 1) as block_row, _blocks_of(a, block_row) as block:
        left, right = y.moved(block_row * height), x.moved(a.columns[block] * width)
        with pieces(0, height, rows) as down, pieces(0, width, columns) as across:
            dots = v.registers(v.zeros(rows, columns))
            v.add_dots(dots, _rows(left, *down, rows), _rows(right, *across, columns), x.shape[1])
            totals = _totals(v, dots)
            with loop(*down) as r, loop(*across) as c:
                v.put(out, (block, r, c), totals[r - down[0], c - across[0]])
