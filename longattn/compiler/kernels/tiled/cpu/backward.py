"""The backward pass of tiled attention: five products per tile, with scores computed once.

A task adds to the gradients of keys and values as well as queries. The launcher therefore hands
over jobs that touch different keys, in phases whose order is fixed: no atomics are needed.
"""

import math
from collections.abc import Callable
from typing import Any

from tvm.tirx.script import builder as T

from longattn._spec.targets import CpuTarget
from longattn.compiler.cpu.program import (
    Array,
    Expr,
    Function,
    Workspace,
    branch,
    index,
    let,
    loop,
    steps,
    tasks,
    unravel,
    when,
)
from longattn.compiler.cpu.vector import Vectors
from longattn.compiler.kernels.attention import PITCH, Attention, Gradients, is_off, weight
from longattn.compiler.kernels.tiled.cpu.piece import Piece
from longattn.compiler.kernels.tiled.cpu.sweep import Sweep
from longattn.compiler.kernels.tiled.cpu.tiling import Block, Lines, Shape


def generate(name: str, target: CpuTarget, dtype: str, **tile: int) -> Any:
    """Return the kernel for one phase. `_backends.cpu.schedule.Job` describes a row of `jobs`."""
    shape, v = Shape(**tile), Vectors(target)
    with Function(name) as function:
        problem = Attention(function, v, dtype)
        layout_size = function.scalar("layout_size")
        grads = Gradients(function, dtype, "float32")
        jobs = function.tensor("jobs", "int64", ("job_count", 7))
        problem.check(function)

        with tasks(problem.batch * problem.key_heads * jobs.shape[0]) as task:
            batch, key_head, job = unravel(task, problem.key_heads, jobs.shape[0])
            begin, end, key_begin, key_end, clear_begin, clear_end, fresh = (
                let(jobs[job, field]) for field in range(7)
            )
            space = Workspace()
            for grad in (grads.key, grads.value):
                with loop(clear_begin, clear_end) as key:
                    v.write_row(grad.at(batch, key_head, key), lambda d: v.splat(0))
            with loop(key_head * problem.group, (key_head + 1) * problem.group) as head:
                lines = Lines(problem, layout_size, problem.dilation(head), begin, end)
                with loop(lines.count) as line:
                    first, count = lines.line(line)
                    with loop(steps(count, shape.block)) as part:
                        start = let(first + part * shape.block * lines.dilation)
                        size = let(T.min(count - part * shape.block, shape.block))
                        queries, keys = (start, size, lines.dilation), (key_begin, key_end)
                        block = Block(problem, shape, space, (batch, head), queries, keys)
                        _Backward(block, layout_size, space, grads, fresh != 0).run()
    return function.result


class _Backward(Sweep):
    """One block's inputs and running sums. Panels are transposed, rows are not."""

    def __init__(
        self, block: Block, layout_size: Expr, space: Workspace, grads: Gradients, fresh: Expr
    ) -> None:
        """If `fresh`, no earlier phase has written the gradients of the block's queries."""
        super().__init__(block, layout_size, space)
        problem, chunk, self.grads, self.fresh = self.problem, self.chunk, grads, fresh
        self.query_inputs = [problem.query, problem.out, grads.out]
        self.query_outputs = [grads.query]
        self.key_tensors = [problem.key, problem.value, grads.key, grads.value]
        tiles, width = block.most_tiles, block.width
        self.query_panel, self.grad_out_panel, self.grad_query_panel = (
            space.array((tiles, PITCH, width)) for _ in range(3)
        )
        self.query_rows, self.grad_out_rows = (space.array((tiles, width, PITCH)) for _ in range(2))
        self.lse, self.delta = (space.array((tiles, width)) for _ in range(2))
        self.weights, self.grad_scores = (space.array((chunk.capacity, width)) for _ in range(2))
        self.grad_keys, self.grad_values = (space.array((chunk.capacity, PITCH)) for _ in range(2))
        self.rows = space.array((width, PITCH))

    def visit_chunk(self, visit_pieces: Callable[[], None]) -> None:
        sums = ((self.grad_keys, self.grads.key), (self.grad_values, self.grads.value))
        for scratch, grad in sums:
            with loop(self.chunk.count + self.block.shape.rows) as t:
                self.v.fill_row(scratch.at(t), grad.shape[3])
        visit_pieces()
        for scratch, grad in sums:
            with loop(self.chunk.count) as t:
                key = self.block.key(self.chunk.numbers[t])
                self.add_row(grad.at(self.block.batch, self.block.key_head, key), scratch.at(t))

    def visit(self, piece: Piece) -> None:
        size, value_size, slot = self.problem.size, self.problem.value_size, piece.slot
        piece.score(self.weights, self.query_panel.at(slot))
        piece.multiply(
            self.grad_scores, self.chunk.values, self.grad_out_panel.at(slot), value_size
        )
        self.differentiate_softmax(piece)
        piece.accumulate(self.grad_query_panel.at(slot), self.grad_scores, self.chunk.keys, size)
        self.spread(piece, self.grad_keys, self.grad_scores, self.query_rows.at(slot), size)
        self.spread(piece, self.grad_values, self.weights, self.grad_out_rows.at(slot), value_size)

    def open_tile(self, tile: Expr, slot: Expr) -> None:
        v, block, problem, width = self.v, self.block, self.problem, index(self.block.width)
        queries, grad_outs = self.query_rows.at(slot), self.grad_out_rows.at(slot)
        live = block.live(tile)
        with loop(width) as lane:
            where = block.row(tile, lane)
            lse = let(T.if_then_else(lane < live, problem.lse[where], T.float32(math.inf)))
            query, grad_out = queries.at(lane), grad_outs.at(lane)

            def switch_off() -> None:
                v.fill_row(query, problem.size)
                v.fill_row(grad_out, problem.value_size)
                self.lse[slot, lane], self.delta[slot, lane] = math.inf, 0.0

            def load() -> None:
                v.read_row(query, problem.query.at(*where))
                with loop(steps(problem.size, v.lanes)) as d:
                    v.store(query, d * v.lanes, v.load(query, d * v.lanes) * v.splat(problem.scale))
                v.read_row(grad_out, self.grads.out.at(*where))
                v.read_row(self.rows.at(0), problem.out.at(*where))
                dot = v.dot(self.rows.at(0), grad_out, problem.value_size)
                self.lse[slot, lane] = lse
                self.delta[slot, lane] = dot - self.grads.of_lse(*where)

            branch(is_off(lse), switch_off, load)
        v.transpose_matrix(self.query_panel.at(slot), queries, width, problem.size)
        v.transpose_matrix(self.grad_out_panel.at(slot), grad_outs, width, problem.value_size)
        v.fill_row(self.grad_query_panel.at(slot), (problem.size + block.shape.rows) * block.width)

    def differentiate_softmax(self, piece: Piece) -> None:
        """Turn scores into dropped weights, and the weights' gradients into the scores'."""
        v, problem = self.v, self.problem
        lse = {c: let(v.load(self.lse, (piece.slot, c))) for c in piece.columns}
        delta = {c: let(v.load(self.delta, (piece.slot, c))) for c in piece.columns}

        def sweep(dropping: bool, capped: bool) -> None:
            dropout = piece.dropout_factors() if dropping else None

            def step(score: Expr, t: Expr, column: int) -> Expr:
                p = weight(v, score, lse[column])
                factor = dropout(t, column) if dropout else v.splat(1)
                grad = p * v.fma(v.load(self.grad_scores, (t, column)), factor, -delta[column])
                if capped:
                    grad = grad * problem.cap_slope(score)
                v.store(self.grad_scores, (t, column), grad)
                return p * factor

            piece.update(self.weights, step)

        branch(
            problem.capped,
            lambda: branch(problem.dropping, lambda: sweep(True, True), lambda: sweep(False, True)),
            lambda: branch(
                problem.dropping, lambda: sweep(True, False), lambda: sweep(False, False)
            ),
        )
        # `spread` runs past the last key, where it must add nothing.
        for scores in (self.weights, self.grad_scores):
            v.store_tile(scores.shifted(piece.last), v.zeros(self.block.shape.rows, len(lse)))

    def spread(self, piece: Piece, sums: Array, weights: Array, rows: Array, size: Expr) -> None:
        """Add to each key's row of `sums` the weighted sum of the tile's `rows`."""
        v, shape, live = self.v, self.block.shape, self.block.live(piece.tile)

        def strip(column: Expr, vectors: int) -> None:
            source = rows.shifted(0, column)
            with loop(steps(piece.last - piece.first, shape.rows)) as group:
                t = let(piece.first + group * shape.rows)
                factors, target = weights.shifted(t), sums.shifted(t, column)
                start = [
                    [v.load(target, (r, c * v.lanes)) for c in range(vectors)]
                    for r in range(shape.rows)
                ]
                tile = v.product(
                    start,
                    live,
                    lambda r, m: factors[r, m],
                    lambda m, c: v.load(source, (m, c * v.lanes)),
                )
                v.store_tile(target, tile)

        count = let(steps(size, v.lanes))
        wide = let(T.truncdiv(count, shape.vectors))
        with loop(wide) as step:
            strip(let(step * shape.vectors * v.lanes), shape.vectors)
        if shape.vectors > 1:
            with loop(wide * shape.vectors, count) as step:
                strip(let(step * v.lanes), 1)

    def close_tile(self, tile: Expr, slot: Expr) -> None:
        v, block, problem = self.v, self.block, self.problem
        panel = self.grad_query_panel.at(slot)
        v.transpose_matrix(self.rows, panel, problem.size, index(block.width), problem.scale)
        with loop(block.live(tile)) as lane:
            row, part = self.grads.query.at(*block.row(tile, lane)), self.rows.at(lane)
            with when(is_off(self.lse[slot, lane])):
                v.fill_row(part, problem.size)
            branch(
                self.fresh,
                lambda: v.write_row(row, lambda d: v.load(part, d)),
                lambda: self.add_row(row, part),
            )

    def skip_tile(self, tile: Expr) -> None:
        with when(self.fresh), loop(self.block.live(tile)) as lane:
            row = self.grads.query.at(*self.block.row(tile, lane))
            self.v.write_row(row, lambda d: self.v.splat(0))

    def add_row(self, row: Array, part: Array) -> None:
        v = self.v
        v.along(row.shape[0], lambda d, n: v.store(row, d, v.load(row, d, n) + v.load(part, d), n))
