"""How the gather kernels share out their work.

A team of 1 to 32 neighbouring lanes owns one row of one head, and each lane holds ELEMENTS of it.
The size of a team is an argument, so one kernel serves every head size. Neighbouring teams own the
heads of one row: they walk the same edges, and so a warp rarely waits for its longest list.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tvm.tirx.script import builder as T

from longattn.compiler.cuda import primitives as cu
from longattn.compiler.cuda.primitives import Array, Expr

ELEMENTS = 8  # `longattn.ops._backends.cuda.gather` sizes the teams by this.
_WORDS = 4  # Of 32 bits, in one load or store.

Part = Sequence[Expr]  # One lane's ELEMENTS of a row, in float32.


class Edge(NamedTuple):
    """The far end of an edge. Unless `live` holds, nothing may be read at `position`."""

    position: Expr
    live: Expr


class Team:
    """Starts the device code, with one team for each (batch, row, head)."""

    def __init__(
        self, kernel: cu.Definition, shape: Sequence[Expr], shift: Expr, threads: int
    ) -> None:
        """`shape` is (batch, heads, rows), and a team has `2 ** shift` lanes."""
        batch, heads, rows = shape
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

    @contextlib.contextmanager
    def edges(
        self, pointers: Array, rows: Expr, indices: Array, wanted: Expr, count: int
    ) -> Iterator[list[Edge]]:
        """Loop over this row's edges, `count` at a time. Rows from `rows` on have none."""
        first, degree = cu.Variable(0, name="first"), cu.Variable(0, name="degree")
        with cu.when(cu.all_of(self.exists, wanted, self.row < rows)):
            first.value = pointers[self.row]
            degree.value = pointers[self.row + 1] - first.value
        with cu.loop(0, cu.warp_max(degree.value), count, unroll=1) as step:
            edges = []
            for n in range(count):
                position, live = cu.Variable(0, name="position"), step + n < degree.value
                with cu.when(live):
                    position.value = indices[first.value + step + n]
                edges.append(Edge(position.value, live))
            yield edges

    def fetch(self, matrix: Array, row: Expr, size: Expr, wanted: Expr) -> Array:
        """Load this lane's part of a row as it is stored, or zeros. `unpack` makes it usable.

        Keeping the two apart lets the loads for several edges be in flight at once.
        """
        columns = self._columns(matrix.dtype)
        words = cu.registers((len(columns) * _WORDS,), "uint32", fill=0, name="words")
        for n, column in enumerate(columns):
            with cu.when(cu.all_of(wanted, column < size)):
                for at, word in enumerate(_words(matrix, row, column).load_vector(0, _WORDS)):
                    words[n * _WORDS + at] = word
        return words

    def load(self, tensor: Array, size: Expr) -> Part:
        """Return this lane's part of the team's own row."""
        matrix = tensor.at(self.batch, self.head)
        return unpack(self.fetch(matrix, self.row, size, self.exists), tensor.dtype)

    def store(self, tensor: Array, size: Expr, sums: Array, factor: Expr) -> None:
        """Write `sums * factor` to the team's own row."""
        matrix = tensor.at(self.batch, self.head)
        words = _pack([sums[n] * factor for n in range(ELEMENTS)], tensor.dtype)
        for n, column in enumerate(self._columns(tensor.dtype)):
            with cu.when(cu.all_of(self.exists, column < size)):
                vector = words[n * _WORDS : (n + 1) * _WORDS]
                _words(matrix, self.row, column).store_vector(0, vector)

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
        return [(self._lanes * n + self._lane) * width for n in range(ELEMENTS // width)]


def zeros(name: str) -> Array:
    """Return registers in which to sum a lane's part of a row."""
    return cu.registers((ELEMENTS,), "float32", fill=0, name=name)


def accumulate(sums: Array, factor: Expr, part: Part) -> None:
    factor = cu.let(factor, "factor")
    for n, element in enumerate(part):
        sums[n] += factor * element


def unpack(words: Array, dtype: str) -> Part:
    if dtype == "float32":
        return [cu.let(cu.call("float32", "__uint_as_float", words[n])) for n in range(ELEMENTS)]
    halves = [words[n // 2] >> cu.const(n % 2 * 16, "uint32") for n in range(ELEMENTS)]
    return [cu.let(cu.widen(cu.cast(half, "uint16"), dtype)) for half in halves]


def _pack(part: Part, dtype: str) -> list[Expr]:
    if dtype == "float32":
        return [cu.call("uint32", "__float_as_uint", element) for element in part]
    halves = [cu.cast(cu.narrow(element, dtype), "uint32") for element in part]
    return [halves[n] | halves[n + 1] << cu.const(16, "uint32") for n in range(0, ELEMENTS, 2)]


def _words(matrix: Array, row: Expr, column: Expr) -> Array:
    """View the 16 aligned bytes at an element as words."""
    pointer = cu.let(matrix.address(row, column), "pointer")
    view = T.decl_buffer((_WORDS,), "uint32", data=pointer, scope="global", layout=None)
    return Array(view, "uint32", (1,))
