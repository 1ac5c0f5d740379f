"""The product with a block-sparse weight, and the gradient of its blocks.

`longattn.ops.block_product` describes the weight. An index that is out of range is never
followed: it makes NaN of the results that depend on it.
"""

import math

from longattn._spec.signatures import products as signatures
from longattn.compiler.cuda import primitives as cu
from longattn.compiler.cuda.primitives import Expr
from longattn.compiler.ir import Declared, bisect, given
from longattn.compiler.kernels.products.cuda.tile import DEPTH, ProductTile, threads_for, unravel


class _Indices:
    """Guards what is read from `pointers` and `columns`."""

    def __init__(self, a: Declared) -> None:
        self._pointers, self._columns = a.pointers, a.columns
        self._count, self.block_rows = a.count, a.bounds - 1

    def blocks_of(self, row: Expr) -> tuple[Expr, Expr, Expr]:
        """Return a block row's range of blocks, and whether that is sound."""
        begin, end = cu.let(self._pointers[row]), cu.let(self._pointers[row + 1])
        ordered = cu.all_of(begin >= 0, begin <= end, end <= self._count)
        whole = cu.all_of(self._pointers[0] == 0, self._pointers[self.block_rows] == self._count)
        return begin, end, cu.let(cu.all_of(ordered, whole))

    def row_of(self, block: Expr) -> Expr:
        first = cu.const(1, "int64")
        return cu.let(bisect(first, self.block_rows, lambda row: self._pointers[row] <= block) - 1)

    def column_of(self, block: Expr, block_columns: Expr) -> tuple[Expr, Expr]:
        """Return a block's column, or 0 if that is not sound, and whether it is."""
        column = cu.let(self._columns[block])
        sound = cu.let(cu.all_of(column >= 0, column < block_columns))
        return cu.select(sound, column, 0), sound


@cu.generator(signatures.BLOCK_PRODUCT)
def product(kernel: cu.Definition, a: Declared, rows: int, columns: int) -> None:
    """Compute `rows` inputs by `columns` outputs of one block row.

    The row's blocks count as one long row of terms, so that narrow blocks waste nothing.
    """
    indices, length, height, width = _Indices(a), a.length, a.height, a.width
    grid = indices.block_rows, cu.ceil_div(height, columns)
    tiles = cu.ceil_div(length, rows) * grid[0] * grid[1]
    index, thread = kernel.launch(tiles, threads_for(rows, columns))
    group, block_row, piece = unravel(index, *grid)
    first, top = cu.let(group * rows), cu.let(piece * columns)
    block_columns = cu.let(cu.div(a.inputs, width))
    begin, end, sound = indices.blocks_of(block_row)
    tile = ProductTile(thread, rows, columns, a.dtype)

    with cu.when(sound), cu.loop(begin * width, end * width, DEPTH, unroll=1) as start:
        # A block is whole warps, so each thread stages the same term of every line.
        block, at = unravel(start + cu.mod(thread, DEPTH), width)
        with tile.left() as (r, _, x), cu.when(first + r < length, block < end):
            column, known = indices.column_of(block, block_columns)
            x.value = cu.select(known, a.x[first + r, column * width + at], math.nan)
        with tile.right() as (c, _, x), cu.when(top + c < height, block < end):
            x.value = a.blocks[block, top + c, at]
        tile.accumulate()

    with tile.drain() as (r, c, total), cu.when(first + r < length, top + c < height):
        output = cu.let(block_row * height + top + c)
        result = cu.Variable(cu.select(sound, total, math.nan))
        with cu.when(given(a.bias)):
            result.value += a.bias[output]
        a.out[first + r, output] = result.value


@cu.generator(signatures.BLOCK_OUTER_PRODUCT)
def outer_product(kernel: cu.Definition, a: Declared, rows: int, columns: int) -> None:
    """Compute `rows` by `columns` of one stored block of `y @ x.T`, given as transposed views."""
    indices, length, height, width = _Indices(a), a.length, a.height, a.width
    grid = cu.ceil_div(height, rows), cu.ceil_div(width, columns)
    index, thread = kernel.launch(a.count * grid[0] * grid[1], threads_for(rows, columns))
    block, down, across = unravel(index, *grid)
    top, side = cu.let(down * rows), cu.let(across * columns)
    block_row = indices.row_of(block)
    *_, sound = indices.blocks_of(block_row)
    column, known = indices.column_of(block, cu.div(a.inputs, width))
    tile = ProductTile(thread, rows, columns, a.dtype)

    with cu.loop(cu.const(0, "int64"), length, DEPTH, unroll=1) as start:
        with tile.left(adjacent=False) as (r, t, y), cu.when(start + t < length, top + r < height):
            y.value = a.y[block_row * height + top + r, start + t]
        with tile.right(adjacent=False) as (c, t, x), cu.when(start + t < length, side + c < width):
            x.value = a.x[column * width + side + c, start + t]
        tile.accumulate()

    with tile.drain() as (r, c, total), cu.when(top + r < height, side + c < width):
        a.out[block, top + r, side + c] = cu.select(cu.all_of(sound, known), total, math.nan)
