"""The forward pass of tiled attention: an online softmax over a stretch's chunks of keys."""

import math
from collections.abc import Callable

from longattn._spec.signatures.attention import CPU_TILED_FORWARD
from longattn.compiler import ir, scoring
from longattn.compiler.cpu.program import Array, Workspace
from longattn.compiler.ir import Declared, Expr, Variable, let, loop, maximum, minimum, steps, when
from longattn.compiler.isa.vectors import Vectors, generator
from longattn.compiler.kernels.cpu_shares import Share, share_out
from longattn.compiler.kernels.tiled.cpu.piece import Piece
from longattn.compiler.kernels.tiled.cpu.stretch import Stretch, Tiling
from longattn.compiler.kernels.tiled.cpu.sweep import Sweep


@generator(CPU_TILED_FORWARD)
def generate(a: Declared, v: Vectors, **tile: int) -> None:
    """Give each task one stretch."""
    tiling = Tiling(a, v, **tile)
    width = tiling.cores.width
    size = let(minimum(steps(a.share_rows, width) * width, tiling.longest))

    def attend(share: Share) -> None:
        _Forward(Stretch(tiling, Workspace(), share, (0, a.keys))).run()

    share_out(tiling.scoring, a.block_size, size, width, attend)


class _Forward(Sweep):
    """One stretch's running sums."""

    is_cut_by_threads = True

    def __init__(self, stretch: Stretch) -> None:
        super().__init__(stretch)
        self.share = stretch.share
        a, cores, space, bays = self.a, self.cores, stretch.space, stretch.most_tiles
        self.query_inputs, self.query_outputs = [a.query], [a.out]
        self.opens_all = ir.any_of(ir.given(a.sinks), ir.given(a.carried_sums), a.splits > 1)
        self.queries, self.sums = cores.panels(space, bays), cores.panels(space, bays)
        self.top, self.total = (space.array((bays, cores.width)) for _ in range(2))
        self.scores = space.array((self.chunk.capacity, cores.width))
        self.rows = cores.rows(space, cores.width)

    def start_lap(self, lap: Expr) -> tuple[Expr, Expr]:
        keys = self.share.keys(*self.stretch.start_lap(lap))
        with when(self.a.splits > 1):
            self.stretch.narrow(*keys)
        return keys

    def visit_chunk(self, visit_pieces: Callable[[], None]) -> None:
        keys, values, count = self.chunk.keys, self.chunk.values, self.chunk.count
        self.cores.to_factors(keys, keys, count, self.a.size)
        self.cores.to_terms(values, values, count, self.a.value_size)
        visit_pieces()

    def visit(self, piece: Piece) -> None:
        piece.score(self.scores, self.queries.at(piece.bay))
        decay = self.update_softmax(piece)
        with when(self.scoring.dropping):
            piece.hide(self.scores, piece.dropout_keeps(), 0)
        sums = self.sums.at(piece.bay)
        piece.to_terms(self.scores, self.scores)
        self.cores.accumulate(sums, self.scores, piece.values, piece.span, self.a.value_size, decay)

    def open_tile(self, tile: Expr, bay: Expr) -> None:
        a, stretch, cores, live = self.a, self.stretch, self.cores, self.stretch.live(tile)

        def load(panel: Array, tensor: Array, factor: Expr = None) -> None:
            size = tensor.shape[3]
            with loop(live) as lane:
                cores.load_row(self.rows.at(lane), tensor.at(*stretch.row(tile, lane)))
            cores.clear_rows(self.rows, live, cores.width, size)
            cores.to_panel(panel.at(bay), self.rows, size, factor)

        load(self.queries, a.query, cores.split_scale(a.scale)[0])
        cores.to_terms(self.queries.at(bay), self.queries.at(bay), a.size, cores.width)
        cores.clear(self.sums.at(bay), a.value_size)
        with when(self.share.resumes):
            load(self.sums, a.carried_sums)
        with loop(cores.width) as lane:
            start = self.share.start(stretch.row(tile, lane))
            self.top[bay, lane], self.total[bay, lane] = start
        self.bias.open_tile(tile, bay, None)

    def update_softmax(self, piece: Piece) -> list[Expr]:
        """Turn scores into weights, and return what earlier sums must be multiplied by."""
        v, bay, columns = self.v, piece.bay, self.cores.columns
        old = {c: let(v.load(self.top, (bay, c))) for c in columns}
        top = {c: Variable(old[c]) for c in columns}
        with loop(steps(piece.count, 2)) as pair:
            t, u = let(pair * 2), let(minimum(pair * 2 + 1, piece.count - 1))
            for c in columns:
                larger = maximum(let(v.load(self.scores, (t, c))), let(v.load(self.scores, (u, c))))
                top[c].value = maximum(let(larger), top[c].value)
        new = {c: let(top[c].value) for c in columns}
        total = {c: Variable(v.splat(0)) for c in columns}

        def weigh(score: Expr, t: Expr, column: int) -> Expr:
            weight = scoring.weight(v, score, new[column])
            total[column].value += weight
            return weight

        piece.update(self.scores, weigh)
        decay = {c: scoring.decay(v, old[c], new[c]) for c in columns}
        for c in columns:
            v.store(self.top, (bay, c), new[c])
            earlier = v.load(self.total, (bay, c))
            v.store(self.total, (bay, c), v.fma(earlier, decay[c], total[c].value))
        return list(decay.values())

    def close_tile(self, tile: Expr, bay: Expr) -> None:
        v, top, total = self.v, self.top.at(bay), self.total.at(bay)
        results = self.scores.at(0), self.scores.at(1)
        for c in self.cores.columns:
            values = self.scoring.finish(v.load(top, c), v.load(total, c))
            for row, value in zip(results, values, strict=True):
                v.store(row, c, value)
        self.cores.to_rows(self.rows, self.sums.at(bay), self.a.value_size)
        with loop(self.stretch.live(tile)) as lane:
            softmax = [row[lane] for row in (top, total, *results)]
            where, sums = self.stretch.row(tile, lane), self.rows.at(lane)
            row = tile * self.cores.width + lane
            self.share.close(row, sums, softmax, lambda: self.scoring.write(where, sums, softmax))

    def skip_tile(self, tile: Expr) -> None:
        with loop(self.stretch.live(tile)) as lane:
            query = self.stretch.row(tile, lane)
            self.v.write_row(self.a.out.at(*query), lambda d: self.v.splat(0))
            with when(ir.given(self.a.lse)):
                self.a.lse[query] = -math.inf
