"""How tiled attention groups the tokens of a head, on either back end.

The tokens of one line see the same kind of others: a line is a residue class of a dilated window,
one block of a layout, or a run of the table `order`. A tile never mixes lines. Its rows count
through the line's tokens, and for each of them through `fold` heads.
"""

from dataclasses import dataclass

from longattn.compiler import ir
from longattn.compiler.ir import Declared, Expr, Variable, div, let, maximum, minimum, select, steps


@dataclass(frozen=True)
class Line:
    """`count` tokens, in ascending order."""

    a: Declared
    number: Expr  # Its row of the lists.
    first: Expr
    count: Expr
    dilation: Expr

    def token(self, n: Expr) -> Expr:
        place = let(self.first + n * self.dilation)
        return let(ir.read(ir.given(self.a.lines), lambda: self.a.order[place], place))

    def row(self, row: Expr, first_head: Expr) -> tuple[Expr, Expr]:
        """Return the head and the token of a row."""
        n, member = ir.unravel(row, self.a.fold)
        return let(first_head + member), self.token(n)


class Lines:
    """The lines of the tokens `[begin, end)`. `block_size` is 0 for a window."""

    def __init__(
        self,
        a: Declared,
        block_size: Expr,
        dilation: Expr,
        begin: Expr,
        end: Expr,
        part: tuple[Expr, Expr] = (0, 1),
    ) -> None:
        """`part` says which of how many equal parts of the table `lines` serves."""
        self._a, self._ordered = a, ir.given(a.lines)
        self._blocked, self._size = block_size > 0, let(maximum(block_size, 1))
        self._begin, self._end, self._dilation = begin, end, dilation
        blocks, length = steps(end, self._size) - div(begin, self._size), let(end - begin)
        count = select(self._blocked, blocks, minimum(dilation, length))
        longest = select(self._blocked, minimum(self._size, length), steps(length, dilation))
        listed = div(ir.as_index(a.line_count), part[1])
        self._skipped = let(part[0] * listed)
        self.count = let(select(self._ordered, listed, count), "lines")
        self.longest = let(select(self._ordered, a.longest, longest), "longest")

    def line(self, batch: Expr, number: Expr, whole: bool = True) -> Line:
        """Unless `whole`, the table `order` may hold tokens outside `[begin, end)`."""
        a, block = self._a, let(div(self._begin, self._size) + number)
        start = let(block * self._size)
        first = Variable(select(self._blocked, maximum(start, self._begin), self._begin + number))
        end = Variable(select(self._blocked, minimum(start + self._size, self._end), self._end))
        with ir.when(self._ordered):
            first.value, end.value = (a.lines[batch, self._skipped + number, n] for n in (0, 1))
            if not whole:
                first.value = ir.bisect(first.value, end.value, lambda n: a.order[n] < self._begin)
                end.value = ir.bisect(first.value, end.value, lambda n: a.order[n] < self._end)
        count = let(steps(end.value - first.value, self._dilation))
        number = let(select(self._ordered, number, block))
        return Line(a, number, let(first.value), count, self._dilation)
