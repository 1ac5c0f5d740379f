"""The backward pass of tiled attention: five products per tile, with scores computed once.

A task adds to the gradients of keys and values as well as queries. The launcher therefore hands
over portions that touch different keys, in phases whose order is fixed: no atomics are needed.
"""

import math
from collections.abc import Callable

from longattn._spec.signatures.attention import CPU_TILED_BACKWARD
from longattn.compiler import ir, scoring
from longattn.compiler.cpu.program import Array, Variable, Workspace, index, tasks
from longattn.compiler.ir import Declared, Expr, branch, let, loop, when
from longattn.compiler.isa.vectors import Vectors, generator
from longattn.compiler.kernels.cpu_shares import Share
from longattn.compiler.kernels.tiled.cpu.piece import Piece
from longattn.compiler.kernels.tiled.cpu.stretch import Stretch, Tiling
from longattn.compiler.kernels.tiled.cpu.sweep import Sweep


@generator(CPU_TILED_BACKWARD)
def generate(a: Declared, v: Vectors, **tile: int) -> None:
    """Run one phase."""
    tiling = Tiling(a, v, **tile)
    group = tiling.scoring.group

    with tasks(a.batch * a.key_heads * a.count) as task:
        batch, key_head, portion = ir.unravel(task, a.key_heads, a.count)
        begin, end, key_begin, key_end, clear_begin, clear_end, fresh = (
            let(a.portions[portion, field]) for field in range(7)
        )
        space = Workspace()
        cleared = Variable(clear_begin)

        def clear_before(key: Expr) -> None:
            """Rows are zeroed as late as can be. In a plain band, they have been prefetched."""
            start, stop = let(cleared.value), let(ir.minimum(key, clear_end))
            for grad in (a.grad_key, a.grad_value):
                with loop(start, stop) as row:
                    v.write_row(grad.at(batch, key_head, row), lambda d: v.splat(0))
            cleared.value = ir.maximum(start, stop)

        with loop(ir.div(group, a.fold)) as unit:
            head = batch, let(key_head * group + unit * a.fold)
            lines = tiling.scoring.lines(head[1], a.block_size, begin, end)
            with loop(lines.count) as number:
                line = lines.line(batch, number, whole=False)
                rows = Variable(line.count * a.fold)
                with when(ir.equal(fresh, 0), ir.given(a.lists)):
                    listed = tiling.scoring.of_head(a.lists, *head).at(line.number)
                    rows.value *= index(_meets(a, listed, key_begin, key_end))
                with ir.pieces(0, rows.value, tiling.longest) as (first, stop):
                    share = Share(tiling.scoring, *head, line, first, let(stop - first))
                    stretch = Stretch(tiling, space, share, (key_begin, key_end))
                    _Backward(stretch, portion, fresh != 0, clear_before).run()
        clear_before(clear_end)


def _meets(a: Declared, listed: Array, begin: Expr, end: Expr) -> Expr:
    """Tell whether the keys of a list, from its first to its last, overlap a range."""

    def overlaps() -> Expr:
        first, last = (index(a.indices[n]) for n in (listed[0], listed[1] - 1))
        return ir.all_of(first * a.listed_size < end, (last + 1) * a.listed_size > begin)

    return ir.read(listed[0] < listed[1], overlaps, index(0))


class _Backward(Sweep):
    """One stretch's inputs and running sums."""

    def __init__(
        self, stretch: Stretch, portion: Expr, fresh: Expr, clear_before: Callable[[Expr], None]
    ) -> None:
        """If `fresh`, no earlier phase has written the gradients of the stretch's queries."""
        super().__init__(stretch)
        a, cores, space, self.fresh = self.a, self.cores, stretch.space, fresh
        self.portion, self.clear_before = portion, clear_before
        self.query_inputs, self.query_outputs = [a.query, a.out, a.grad_out], [a.grad_query]
        self.key_outputs = [a.grad_key, a.grad_value]
        bays, width, keys = stretch.most_tiles, cores.width, self.chunk.capacity
        self.query_panel, self.grad_out_panel, self.grad_query_panel = (
            cores.panels(space, bays) for _ in range(3)
        )
        self.query_rows, self.grad_out_rows = (cores.rows(space, bays, width) for _ in range(2))
        self.lse, self.delta = (space.array((bays, width)) for _ in range(2))
        self.weights, self.grad_scores, self.slopes = (space.array((keys, width)) for _ in range(3))
        self.grad_keys, self.grad_values = (cores.rows(space, keys) for _ in range(2))
        self.rows = cores.rows(space, width)
        self.key_terms, self.grad_terms = (
            cores.twin(space, x) for x in (self.chunk.keys, self.grad_scores)
        )
        self.scales = cores.split_scale(a.scale)

    def visit_chunk(self, visit_pieces: Callable[[], None]) -> None:
        a, cores, chunk = self.a, self.cores, self.chunk
        cores.to_terms(self.key_terms, chunk.keys, chunk.count, a.size)
        for rows, size in (chunk.keys, a.size), (chunk.values, a.value_size):
            cores.to_factors(rows, rows, chunk.count, size)
        sums = (self.grad_keys, self.a.grad_key), (self.grad_values, self.a.grad_value)
        for scratch, grad in sums:
            cores.clear_rows(scratch, 0, chunk.count + cores.height, grad.shape[3])
        visit_pieces()
        with when(chunk.count > 0):
            self.clear_before(index(chunk.positions[chunk.count - 1]) + 1)
        for (scratch, grad), factor in zip(sums, (self.scales[1], None), strict=True):
            rows = grad.at(self.stretch.batch, self.stretch.key_head)
            with loop(self.chunk.count) as t:
                self.add_row(rows.at(self.chunk.positions[t]), scratch.at(t), factor)

    def visit(self, piece: Piece) -> None:
        cores, bay, span, live = self.cores, piece.bay, piece.span, self.stretch.live(piece.tile)
        size, value_size = self.a.size, self.a.value_size
        piece.score(self.weights, self.query_panel.at(bay), self.slopes)
        cores.multiply(
            self.grad_scores, piece.values, self.grad_out_panel.at(bay), span, value_size
        )
        self.differentiate_softmax(piece)
        piece.to_terms(self.grad_terms, self.grad_scores)
        keys = self.key_terms.moved(piece.first)
        cores.accumulate(self.grad_query_panel.at(bay), self.grad_terms, keys, span, size)
        for sums, weights, rows, columns in (
            (self.grad_keys, self.grad_scores, self.query_rows, size),
            (self.grad_values, self.weights, self.grad_out_rows, value_size),
        ):
            cores.to_factors(weights, weights, piece.count, cores.width)
            cores.spread(sums.moved(piece.first), weights, rows.at(bay), span, columns, live)

    def open_tile(self, tile: Expr, bay: Expr) -> None:
        a, v, stretch, live = self.a, self.v, self.stretch, self.stretch.live(tile)
        queries, grad_outs = self.query_rows.at(bay), self.grad_out_rows.at(bay)
        with loop(stretch.width) as lane:
            where = stretch.row(tile, lane)
            lse = let(ir.select(lane < live, a.lse[where], math.inf))
            query, grad_out = queries.at(lane), grad_outs.at(lane)

            def switch_off() -> None:
                v.fill_row(query, a.size)
                v.fill_row(grad_out, a.value_size)
                self.lse[bay, lane], self.delta[bay, lane] = math.inf, 0.0

            def load() -> None:
                v.read_row(query, a.query.at(*where))
                if self.scales[0] is not None:
                    with v.each(a.size) as d:
                        v.store(query, d, self.scoring.scale(v.load(query, d)))
                v.read_row(grad_out, a.grad_out.at(*where))
                v.read_row(self.rows.at(0), a.out.at(*where))
                dot = v.dot(self.rows.at(0), grad_out, a.value_size)
                self.lse[bay, lane], self.delta[bay, lane] = lse, scoring.delta(a, where, dot)

            branch(scoring.is_off(lse), switch_off, load)
        for panel, rows, size in (
            (self.query_panel.at(bay), queries, a.size),
            (self.grad_out_panel.at(bay), grad_outs, a.value_size),
        ):
            self.cores.to_panel(panel, rows, size)
            self.cores.to_terms(panel, panel, size, stretch.width)
            self.cores.to_terms(rows, rows, stretch.width, size)
        self.cores.clear(self.grad_query_panel.at(bay), a.size)
        self.bias.open_tile(tile, bay, lambda where: self.scoring.bias_row(where, self.portion))

    def differentiate_softmax(self, piece: Piece) -> None:
        """Turn scores into dropped weights, and the weights' gradients into the products'."""
        v, grads = self.v, self.grad_scores
        lse = {c: let(v.load(self.lse, (piece.bay, c))) for c in self.cores.columns}
        delta = {c: let(v.load(self.delta, (piece.bay, c))) for c in self.cores.columns}

        def sweep(keeps: Callable[[Expr, int], Expr] | None) -> None:
            def step(score: Expr, t: Expr, c: int) -> Expr:
                kept = let(ir.select(keeps(t, c), self.a.boost, 0)) if keeps else v.splat(1)
                known = v.load(grads, (t, c)), lse[c], delta[c], kept
                weight, grad = scoring.differentiate(v, score, *known)
                v.store(grads, (t, c), grad)
                return weight

            piece.update(self.weights, step)

        branch(self.scoring.dropping, lambda: sweep(piece.dropout_keeps()), lambda: sweep(None))
        with when(ir.given(self.a.grad_bias)):
            live = self.stretch.live(piece.tile)
            self.bias.add_gradient(grads, piece.bay, piece.positions, piece.count, live)
        with when(self.scoring.capped):
            piece.update(grads, lambda grad, t, c: grad * v.load(self.slopes, (t, c)))

    def close_tile(self, tile: Expr, bay: Expr) -> None:
        a, v = self.a, self.v
        self.cores.to_rows(self.rows, self.grad_query_panel.at(bay), a.size, a.scale)
        with loop(self.stretch.live(tile)) as lane:
            row, part = a.grad_query.at(*self.stretch.row(tile, lane)), self.rows.at(lane)
            with when(scoring.is_off(self.lse[bay, lane])):
                v.fill_row(part, a.size)
            branch(
                self.fresh,
                lambda: v.write_row(row, lambda d: v.load(part, d)),
                lambda: self.add_row(row, part),
            )

    def skip_tile(self, tile: Expr) -> None:
        with when(self.fresh), loop(self.stretch.live(tile)) as lane:
            row = self.a.grad_query.at(*self.stretch.row(tile, lane))
            self.v.write_row(row, lambda d: self.v.splat(0))

    def add_row(self, row: Array, part: Array, factor: Expr = None) -> None:
        v = self.v

        def add(d: Expr, count: Expr | None) -> None:
            term = v.load(part, d) if factor is None else v.load(part, d) * factor
            v.store(row, d, v.load(row, d, count) + term, count)

        v.along(row.shape[0], add)
