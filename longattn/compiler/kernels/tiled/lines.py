"""How tiled attention groups the tokens of a head, on either back end.

The tokens of one line see the same kind of others: a line is a residue class of a dilated window,
or one block of a layout. A tile never mixes lines.
"""

from longattn.compiler.ir import Array, Expr, div, let, maximum, minimum, select, steps


class Lines:
    """The lines of the tokens `[begin, end)`. `block_size` is 0 for a window."""

    def __init__(self, block_size: Expr, dilation: Expr, begin: Expr, end: Expr) -> None:
        self._listed, self._size = block_size > 0, let(maximum(block_size, 1))
        self._begin, self._end, self.dilation = begin, end, dilation
        blocks, length = steps(end, self._size) - div(begin, self._size), let(end - begin)
        self.count = let(select(self._listed, blocks, minimum(dilation, length)), "lines")
        longest = select(self._listed, minimum(self._size, length), steps(length, dilation))
        self.longest = let(longest, "longest")

    def line(self, number: Expr) -> tuple[Expr, Expr]:
        """Return a line's first token, and how many it has."""
        start = let((div(self._begin, self._size) + number) * self._size)
        first = let(select(self._listed, maximum(start, self._begin), self._begin + number))
        end = select(self._listed, minimum(start + self._size, self._end), self._end)
        return first, let(steps(end - first, self.dilation))


def listed_blocks(
    pointers: Array, head: Expr, token: Expr, length: Expr, block_size: Expr
) -> tuple[Expr, Expr]:
    """Return the entries that list a token's blocks. A layout has one head, or one for each."""
    lines = let(steps(length, block_size))
    line = let(select(pointers.shape[0] > lines + 1, head * lines, 0) + div(token, block_size))
    return pointers[line], pointers[line + 1]
