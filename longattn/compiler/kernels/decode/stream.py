"""Passes one head's keys and values by in chunks, and fetches the next rows meanwhile."""

from collections.abc import Iterator
from contextlib import contextmanager

from longattn._spec.signatures.attention import LABEL
from longattn.compiler import ir
from longattn.compiler.cpu.program import Array, Workspace
from longattn.compiler.ir import Expr, Variable, let, loop, when
from longattn.compiler.kernels.cpu_scoring import append
from longattn.compiler.kernels.cpu_shares import Share
from longattn.compiler.kernels.decode.ahead import Ahead
from longattn.compiler.scoring import NOWHERE


class Stream:
    """The keys of a share's residue class, less the padding. Their last stride must be 1."""

    def __init__(self, share: Share, space: Workspace, chunk: int) -> None:
        s, dilation = share.s, share.line.dilation
        self._s, self._batch, self._chunk, self._dilation = s, share.batch, chunk, dilation
        self._residue = let((share.line.first + s.a.q_offset) % dilation)
        self._rows = s.key_rows(share.batch, ir.div(share.head, s.group))
        self.capacity = chunk + 4 * s.v.lanes
        self.positions, self.labels, self._read = (
            space.array((self.capacity,), "int32") for _ in range(3)
        )
        self.ahead = Ahead(space, self._rows, chunk, dilation, s.v.lanes)

    def key(self, t: Expr) -> Array:
        return self._rows[0].at(self._read[t])

    def value(self, t: Expr) -> Array:
        return self._rows[1].at(self._read[t])

    @contextmanager
    def chunks(self, low: Expr, high: Expr, vectors: Expr, passes: Expr) -> Iterator[None]:
        """Loop over the chunks that have a key, among those from `low` to `high`.

        The body makes `passes` over the keys and then the values. In all it reads at most so many
        `vectors`, and tells `ahead` as it goes. Vectors run past the last key. There, the position
        is NOWHERE and the row is the first.
        """
        s, v = self._s, self._s.v
        begin, end = (let(ir.steps(key - self._residue, self._dilation)) for key in (low, high + 1))
        self.ahead.plan(vectors, passes)
        with ir.pieces(begin, end, self._chunk) as (start, stop):
            count = Variable(0)

            def filtered() -> None:
                with loop(start, stop) as number:
                    key = let(self._position(number))
                    append(self.positions, count, key, s.is_real(self._batch, key))

            def whole() -> None:
                count.value = stop - start
                first, gap = (v.splat(x, "int32") for x in (self._position(start), self._dilation))
                for t in range(0, self._chunk, v.lanes):
                    v.store(self.positions, t, first + v.ramp(t) * gap)

            ir.branch(s.masked, filtered, whole)
            self.count = let(count.value)
            with when(self.count > 0):
                self._describe()
                self.ahead.start(self._position(start))
                yield

    def _position(self, number: Expr) -> Expr:
        return self._residue + number * self._dilation

    def _describe(self) -> None:
        s, v = self._s, self._s.v
        for t in range(0, self._chunk, v.lanes):
            v.store(self._read, t, v.load(self.positions, t))
            v.store(self.labels, t, v.splat(0, "int32"))
        for t in range(0, 2 * v.lanes, v.lanes):
            v.store(self._read, self.count + t, v.splat(self.positions[0], "int32"))
        v.store(self.positions, self.count, v.splat(NOWHERE, "int32"))
        with when(s.segmented), loop(self.count) as t:
            self.labels[t] = s.a.key_segments[self._batch, self.positions[t], LABEL]
