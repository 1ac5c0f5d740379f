"""The forward pass of tiled attention: an online softmax over a block's chunks of keys."""

import math
from typing import Any

from tvm import tirx
from tvm.tirx.script import builder as T

from longattn._spec.targets import CpuTarget
from longattn.compiler.cpu.functions import exp
from longattn.compiler.cpu.program import (
    Expr,
    Function,
    Variable,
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
from longattn.compiler.kernels.attention import LOWEST, PITCH, Attention, normaliser
from longattn.compiler.kernels.tiled.cpu.piece import Piece
from longattn.compiler.kernels.tiled.cpu.sweep import Sweep
from longattn.compiler.kernels.tiled.cpu.tiling import Block, Lines, Shape


def generate(name: str, target: CpuTarget, dtype: str, **tile: int) -> Any:
    """Return the kernel. `share` is the most queries that the caller wants in one task."""
    shape, v = Shape(**tile), Vectors(target)
    width = shape.vectors * v.lanes
    with Function(name) as function:
        problem = Attention(function, v, dtype)
        layout_size, share = function.scalar("layout_size"), function.scalar("share")
        problem.check(function)
        size = let(T.min(steps(share, width) * width, shape.block))

        def lines_of(head: Expr) -> Lines:
            return Lines(problem, layout_size, problem.dilation(head), index(0), problem.queries)

        most = Variable(0)
        with loop(problem.dilations.shape[0]) as head:
            lines = lines_of(head)
            most.set(T.max(most.get(), lines.count * steps(lines.longest, size)))
        slots = let(most.get())

        with tasks(problem.batch * problem.heads * slots) as task:
            batch, head, slot = unravel(task, problem.heads, slots)
            lines = lines_of(head)
            line, part = unravel(slot, let(steps(lines.longest, size)))
            first, count = lines.line(line)
            with when(tirx.all(line < lines.count, part * size < count)):
                space = Workspace()
                first = let(first + part * size * lines.dilation)
                queries = first, let(T.min(count - part * size, size)), lines.dilation
                keys = index(0), problem.keys
                block = Block(problem, shape, space, (batch, head), queries, keys)
                _Forward(block, layout_size, space).run()
    return function.result


class _Forward(Sweep):
    """One block's running sums. Panels are transposed: a row per column of the head."""

    def __init__(self, block: Block, layout_size: Expr, space: Workspace) -> None:
        super().__init__(block, layout_size, space)
        problem = block.problem
        self.query_inputs, self.query_outputs = [problem.query], [problem.out]
        self.key_tensors = [problem.key, problem.value]
        self.queries, self.sums = (
            space.array((block.most_tiles, PITCH, block.width)) for _ in range(2)
        )
        self.top, self.total = (space.array((block.most_tiles, block.width)) for _ in range(2))
        self.scores = space.array((self.chunk.capacity, block.width))
        self.rows = space.array((block.width, PITCH))

    def visit(self, piece: Piece) -> None:
        problem = self.problem
        piece.score(self.scores, self.queries.at(piece.slot))
        decay = self.update_softmax(piece)
        with when(problem.dropping):
            factor = piece.dropout_factors()
            piece.update(self.scores, lambda weight, t, column: weight * factor(t, column))
        sums = self.sums.at(piece.slot)
        piece.accumulate(sums, self.scores, self.chunk.values, problem.value_size, decay)

    def open_tile(self, tile: Expr, slot: Expr) -> None:
        v, block, problem, live = self.v, self.block, self.problem, self.block.live(tile)
        with loop(live) as lane:
            v.read_row(self.rows.at(lane), problem.query.at(*block.row(tile, lane)))
        with loop(live, block.width) as lane:
            v.fill_row(self.rows.at(lane), problem.size)
        panel = self.queries.at(slot)
        v.transpose_matrix(panel, self.rows, index(block.width), problem.size, problem.scale)
        v.fill_row(self.sums.at(slot), (problem.value_size + block.shape.rows) * block.width)
        v.fill_row(self.top.at(slot), index(block.width), LOWEST)
        v.fill_row(self.total.at(slot), index(block.width))

    def update_softmax(self, piece: Piece) -> list[Expr]:
        """Turn scores into weights, and return what earlier sums must be multiplied by."""
        v, slot = self.v, piece.slot
        old = {c: let(v.load(self.top, (slot, c))) for c in piece.columns}
        top = {c: Variable(old[c], v.dtype) for c in piece.columns}
        with loop(steps(piece.last - piece.first, 2)) as pair:
            t = let(piece.first + pair * 2)
            u = let(T.min(t + 1, piece.last - 1))
            for c in piece.columns:
                larger = T.max(let(v.load(self.scores, (t, c))), let(v.load(self.scores, (u, c))))
                top[c].set(T.max(let(larger), top[c].get()))
        new = {c: let(top[c].get()) for c in piece.columns}
        total = {c: Variable(v.splat(0), v.dtype) for c in piece.columns}

        def weigh(score: Expr, t: Expr, column: int) -> Expr:
            weight = exp(v, score - new[column])
            total[column].set(total[column].get() + weight)
            return weight

        piece.update(self.scores, weigh)
        decay = {c: exp(v, old[c] - new[c]) for c in piece.columns}
        for c in piece.columns:
            v.store(self.top, (slot, c), new[c])
            earlier = v.load(self.total, (slot, c))
            v.store(self.total, (slot, c), v.fma(earlier, decay[c], total[c].get()))
        return list(decay.values())

    def close_tile(self, tile: Expr, slot: Expr) -> None:
        v, block, problem = self.v, self.block, self.problem
        top, total = self.top.at(slot), self.total.at(slot)
        with loop(block.shape.vectors) as c:
            factor, lse = normaliser(v, v.load(top, c * v.lanes), v.load(total, c * v.lanes))
            v.store(total, c * v.lanes, factor)
            v.store(top, c * v.lanes, lse)
        v.transpose_matrix(self.rows, self.sums.at(slot), problem.value_size, index(block.width))
        with loop(block.live(tile)) as lane:
            where = block.row(tile, lane)
            row, factor = self.rows.at(lane), let(v.splat(total[lane]))
            # A query with no keys gets zeros even if a neighbour's values are not finite.
            blind = let(total[lane] == 0)  # Not `!=`, which TVM makes false for NaN.
            v.write_row(
                problem.out.at(*where),
                lambda d: T.Select(blind, v.splat(0), v.load(row, d) * factor),
            )
            problem.lse[where] = top[lane]

    def skip_tile(self, tile: Expr) -> None:
        with loop(self.block.live(tile)) as lane:
            where = self.block.row(tile, lane)
            self.v.write_row(self.problem.out.at(*where), lambda d: self.v.splat(0))
            self.problem.lse[where] = -math.inf
