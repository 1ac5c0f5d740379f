"""How the gather kernels share out their work.

A team of 1 to 32 neighbouring lanes owns one row of one head, and each lane holds `elements` of it.
The size of a team is set at launch, so one kernel serves many head sizes. Neighbouring teams own
the heads of one row: they walk the same edges, and so a warp rarely waits for its longest list.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from longattn.compiler import ir
from longattn.compiler.cuda import primitives as cu
from longattn.compiler.cuda.primitives import Array, Expr
from longattn.compiler.scoring import Scoring

_WORDS = 4  # Of 32 bits, in one load or store.

Part = Sequence[Expr]  # One lane's elements of a row, in float32.


class Edge(NamedTuple):
    """The far end of an edge. Unless `live` holds, nothing may be read at `position`."""

    position: Expr
    live: Expr


class Team:
    """Starts the device code, with one team for each (batch, row, head)."""

    def __init__(
        self, kernel: cu.Definition, s: Scoring, own: Array, threads: int, edges: int, elements: int
    ) -> None:
        """Take the rows of `own`. A team has `2 ** shift` lanes, enough for the widest row."""
        self._s, a, (batch, heads, rows, _) = s, s.a, own.shape
        self._edges, self.elements = edges, elements
        widest = cu.maximum(a.size, a.value_size)
        shift = cu.let(sum(cu.select(widest > elements << n, 1, 0) for n in range(5)), "shift")
        teams, wide_shift = batch * heads * rows, cu.cast(shift, "int64")
        block, thread = kernel.launch(cu.ceil_div(teams << wide_shift, threads), threads)
        self._lanes = cu.let(cu.const(1, "int32") << shift, "lanes")
        self._lane = cu.let(thread & (self._lanes - 1), "lane")
        number = cu.let((cu.cast(block, "int64") * threads + thread) >> wide_shift, "team")
        # Teams past the end still take part in shuffles. They have no edges, and store nothing.
        self.exists = number < teams
        self.leads = cu.all_of(self.exists, self._lane == 0)
        number = cu.let(cu.minimum(number, teams - 1))
        self.head = cu.let(cu.mod(number, heads), "head")
        self.row = cu.let(cu.mod(cu.div(number, heads), rows), "row")
        self.batch = cu.let(cu.div(number, heads * rows), "batch")
        self.place = (self.batch, self.head, self.row)

    def restrict(self, condition: Expr) -> None:
        """Treat the teams for which this does not hold as those past the end."""
        self.exists, self.leads = (cu.all_of(x, condition) for x in (self.exists, self.leads))

    @contextlib.contextmanager
    def edges(
        self, lists: Array, indices: Array, head: Expr, sizes: tuple[Expr, ...], wanted: Expr
    ) -> Iterator[list[Edge]]:
        """Loop over this row's edges, a few at a time. Rows past the lists have none.

        `sizes` are those of this side's blocks, of the other side's, and of the other side.
        """
        first, degree = cu.Variable(0, name="first"), cu.Variable(0, name="degree")
        block, (_, size, length) = cu.let(cu.div(self.row, sizes[0])), sizes
        with cu.when(self.exists, wanted, block < lists.shape[2]):
            own = self._s.of_head(lists, self.batch, head).at(block)
            first.value = own[0]
            degree.value = (own[1] - first.value) * size
        with cu.loop(0, cu.warp_max(degree.value), self._edges, unroll=1) as step:
            edges = []
            for n in range(self._edges):
                position, number = cu.Variable(-1, name="position"), cu.let(step + n)
                with cu.when(number < degree.value):
                    entry = ir.read(size > 1, lambda: cu.div(number, size), number)  # noqa: B023
                    position.value = (indices[first.value + entry] - entry) * size + number
                live = cu.let(cu.all_of(position.value >= 0, position.value < length))
                edges.append(Edge(cu.let(cu.select(live, position.value, 0)), live))
            yield edges

    def gather(self, tensors: Sequence[Array], edges: list[Edge]) -> list[list[Part]]:
        """Load this lane's part of each edge's row in each (length, size) tensor, or zeros.

        All loads are in flight before the first is unpacked.
        """
        words = [[self._fetch(rows, *edge) for rows in tensors] for edge in edges]
        return [[cu.unpack(part, tensors[0].dtype) for part in parts] for parts in words]

    def load(self, tensor: Array) -> Part:
        """Return this lane's part of the team's own row."""
        rows = tensor.at(self.batch, self.head)
        return self.gather([rows], [Edge(self.row, self.exists)])[0][0]

    def store(self, tensor: Array, sums: Array, factor: Expr) -> None:
        """Write `sums * factor` to the team's own row."""
        words = cu.pack([sums[n] * factor for n in range(self.elements)], tensor.dtype)
        for n, column in enumerate(self._columns(tensor.dtype)):
            with cu.when(self.exists, column < tensor.shape[3]):
                vector = words[n * _WORDS : (n + 1) * _WORDS]
                tensor.words(*self.place, column).store_vector(0, vector)

    def zeros(self, name: str) -> Array:
        """Return registers in which to sum this lane's part of a row."""
        return cu.registers((self.elements,), "float32", fill=0, name=name)

    def cells(self, dtype: str) -> list[Expr]:
        """Return the column of each of this lane's elements."""
        starts = self._columns(dtype)
        return [start + n for start in starts for n in range(self.elements // len(starts))]

    def _fetch(self, rows: Array, row: Expr, wanted: Expr) -> list[Expr]:
        columns = self._columns(rows.dtype)
        words = cu.registers((len(columns) * _WORDS,), "uint32", fill=0, name="words")
        for n, column in enumerate(columns):
            with cu.when(wanted, column < rows.shape[1]):
                for at, word in enumerate(rows.words(row, column).load_vector(0, _WORDS)):
                    words[n * _WORDS + at] = word
        return [words[n] for n in range(words.shape[0])]

    def dot(self, left: Part, right: Part) -> Expr:
        """Return the product of two rows. Every lane of the team gets the same bits."""
        products = [a * b for a, b in zip(left, right, strict=True)]
        total = cu.Variable(sum(products[1:], products[0]), name="dot")
        for distance in (1, 2, 4, 8, 16):
            with cu.when(distance < self._lanes):
                total.value += cu.shuffle_xor(total.value, distance)
        return total.value

    def _columns(self, dtype: str) -> list[Expr]:
        """Return where this lane's vectors start. A team's lanes read neighbouring ones."""
        width = 4 * _WORDS // cu.ITEM_BYTES[dtype]
        return [(self._lanes * n + self._lane) * width for n in range(self.elements // width)]


def accumulate(sums: Array, factor: Expr, part: Part) -> None:
    factor = cu.let(factor, "factor")
    for n, element in enumerate(part):
        sums[n] += factor * element
