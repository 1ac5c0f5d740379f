"""Decoding on the CPU: all queries and heads that share a key head read each key once.

A task takes some rows, each one query of one head, across one split of the keys. Keys and values
are read where they lie, with vectors along the head, while the next ones are prefetched.
"""

import itertools
import math
from collections.abc import Sequence

from longattn._spec.signatures.attention import CPU_DECODE, TOP, TOTAL
from longattn.compiler import ir
from longattn.compiler.cpu.program import Array, Workspace, index
from longattn.compiler.ir import Declared, Expr, Variable, let, loop, maximum, minimum, steps, when
from longattn.compiler.isa.vector_cores import PITCH
from longattn.compiler.isa.vectors import Vectors, generator
from longattn.compiler.kernels.cpu_scoring import CpuScoring
from longattn.compiler.kernels.cpu_shares import Share, share_out
from longattn.compiler.kernels.decode.stream import Stream
from longattn.compiler.scoring import NOWHERE, Bias, Bounds

_ROWS = 64  # The most in one task.
_HEAD, _QUERY = len(Bounds._fields), len(Bounds._fields) + 1  # What else is known of a row.


@generator(CPU_DECODE)
def generate(a: Declared, v: Vectors, bundle: int, **tile: int) -> None:
    """Work on `bundle` rows at a time: on `keys` for their scores, and on `vectors` of a value."""
    s = CpuScoring(a, v)
    share_out(s, index(0), _ROWS, _ROWS, lambda share: _Bundles(s, bundle, share).attend(**tile))


class _Bundles:
    """A task's rows, in bundles. A vector of scores holds a bundle's rows for a few keys."""

    def __init__(self, s: CpuScoring, bundle: int, share: Share) -> None:
        self.s, self.v, self.bundle, self.space = s, s.v, bundle, Workspace()
        self.share, self.bundles = share, let(steps(share.count, bundle))
        self.queries, self.sums = (self.space.array((_ROWS, PITCH)) for _ in range(2))
        self.known = self.space.array((_ROWS // bundle, _QUERY + 1, s.v.lanes), "int32")
        self.softmax = self.space.array((_ROWS // bundle, 2, s.v.lanes))

    def attend(self, keys: int, vectors: int, chunk: int) -> None:
        s, share = self.s, self.share
        self._open()
        stream = Stream(share, self.space, chunk)
        scores = self.space.array((stream.capacity * self.bundle,))
        widths = steps(s.a.size, s.v.lanes) + steps(s.a.value_size, s.v.lanes)
        reads = let(self.bundles * math.ceil(chunk / keys) * keys * widths)
        with loop(s.laps) as lap:
            low, high = share.keys(*self._start_lap(lap))
            with stream.chunks(low, high, reads, self.bundles), loop(self.bundles) as bundle:
                self._score(stream, bundle, scores, keys)
                self._sum(stream, bundle, scores, self._weigh(stream, bundle, scores), vectors)
        self._close()

    def _sum(self, stream: Stream, bundle: Expr, weights: Array, decay: Array, most: int) -> None:
        v, rows = self.v, range(self.bundle)
        sums = [self.sums.at(bundle * self.bundle + r) for r in rows]

        def strip(columns: list[Expr], lanes: Expr | None) -> None:
            def value(t: Expr, c: int) -> Expr:
                if c == 0:
                    stream.ahead.advance(len(columns))
                return v.load(stream.value(t), columns[c], lanes)

            terms = stream.count, lambda r, t: weights[t * self.bundle + r], value
            v.accumulate(sums, columns, *terms, decays=[decay[r] for r in rows])

        v.in_strips(self.s.a.value_size, most, strip)

    def _where(self, row: Expr) -> tuple[Expr, Expr, Expr]:
        bundle, place = ir.unravel(row, self.bundle)
        head, query = (let(index(self.known[bundle, n, place])) for n in (_HEAD, _QUERY))
        return self.share.batch, head, query

    def _know(self, row: Expr, first_field: int, values: Sequence[Expr]) -> None:
        bundle, place = ir.unravel(row, self.bundle)
        for field, value in enumerate(values, first_field):
            for lane in range(0, self.v.lanes, self.bundle):
                self.known[bundle, field, place + lane] = value

    def _open(self) -> None:
        s, v = self.s, self.v
        with loop(self.bundles * self.bundle) as row:
            where, (bundle, place) = self.share.where(row), ir.unravel(row, self.bundle)
            self._know(row, _HEAD, where[1:])
            v.read_row(self.queries.at(row), s.a.query.at(*where))
            v.fill_row(self.sums.at(row), s.a.value_size)
            top, total = self.share.start(where)
            with when(self.share.resumes):
                v.read_row(self.sums.at(row), s.a.carried_sums.at(*where))
            for lane in range(0, v.lanes, self.bundle):
                self.softmax[bundle, TOP, place + lane] = top
                self.softmax[bundle, TOTAL, place + lane] = 0.0 if lane else total

    def _start_lap(self, lap: Expr) -> tuple[Expr, Expr]:
        """Find the rows' bounds, and return the first and the last key that any may see."""
        low, high = Variable(NOWHERE), Variable(-1)
        with loop(self.bundles * self.bundle) as row:
            bounds = self.s.bounds(self._where(row), self.share.line.dilation, lap)
            self._know(row, 0, bounds)
            with when(bounds.low <= bounds.high):
                low.value = minimum(low.value, bounds.low)
                high.value = maximum(high.value, bounds.high)
        return let(low.value), let(high.value)

    def _score(self, stream: Stream, bundle: Expr, scores: Array, keys: int) -> None:
        """Take the products first and add up their lanes later, so that neither waits."""
        s, v = self.s, self.v
        own = [self.queries.at(bundle * self.bundle + r) for r in range(self.bundle)]
        partial = self.space.array((stream.capacity * self.bundle, v.lanes))
        with loop(steps(stream.count, keys)) as step:
            t, dots = let(step * keys), v.registers(v.zeros(keys, self.bundle))
            rows = [stream.key(t + n) for n in range(keys)]
            v.add_dots(dots, rows, own, s.a.size, lambda: stream.ahead.advance(keys))
            for n, r in itertools.product(range(keys), range(self.bundle)):
                v.store(partial, ((t + n) * self.bundle + r, 0), dots[n, r])
        v.sum_rows(scores, partial, stream.count * self.bundle)

    def _weigh(self, stream: Stream, bundle: Expr, scores: Array) -> Array:
        """Turn products into weights, and return what each row's sums must be multiplied by."""
        s, v, count = self.s, self.v, let(stream.count * self.bundle)
        *bounds, heads, queries = (
            let(v.load(self.known, (bundle, n, 0))) for n in range(_QUERY + 1)
        )

        def of_keys(table: Array, at: Expr) -> Expr:
            return v.repeat(v.load(table, ir.div(at, self.bundle)), self.bundle)

        def score(at: Expr) -> Expr:
            score, _ = s.score(v.load(scores, at), lambda: v.load(biases, at))
            seen = Bounds(*bounds).hold(of_keys(stream.positions, at), of_keys(stream.labels, at))
            return let(ir.select(seen, score, -math.inf))

        biases = self.space.array((stream.capacity * self.bundle,))
        with when(s.biased), loop(self.bundle) as r:
            bias = Bias(s, self._where(bundle * self.bundle + r))
            with loop(stream.count) as t:
                biases[t * self.bundle + r] = bias.of(stream.positions[t])
        decay = s.update_softmax(scores, count, score, self.softmax.at(bundle), self.bundle)
        with when(s.dropping), v.each(count) as at:
            dropout = s.dropout(self.share.batch, heads)
            kept = s.kept(dropout, queries, of_keys(stream.positions, at))
            v.store(scores, at, v.load(scores, at) * kept)
        v.store(decays := self.space.array((v.lanes,)), 0, decay)
        return decays

    def _close(self) -> None:
        s, v = self.s, self.v
        with loop(self.share.count) as row:
            where, (bundle, place) = self._where(row), ir.unravel(row, self.bundle)
            own = self.softmax.at(bundle).moved(0, place)
            parts = [own[TOTAL, lane] for lane in range(0, v.lanes, self.bundle)]
            top, total, sums = own[TOP, 0], sum(parts[1:], parts[0]), self.sums.at(row)
            self.share.close(row, sums, (top, total), lambda: s.finish_row(where, sums, top, total))
