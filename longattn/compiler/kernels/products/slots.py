"""What the slot products share across back ends. `longattn.ops._backends.slots` defines them.

In a band, positions that are equal modulo a head's dilation form a sequence of their own, in which
the band has no gaps. The kernels work on such sequences, a run of output rows at a time.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from longattn.compiler import ir
from longattn.compiler.ir import Declared, Expr, as_index, cast, clamp, let, select, steps


@dataclass(frozen=True)
class Run:
    """Output rows `first` up to `stop` of one sequence."""

    start: tuple[Expr, Expr, Expr]  # The batch item, the residue and the head.
    dilation: Expr
    first: Expr
    stop: Expr

    def sequence(self, tensor: Any) -> Any:
        """Return this sequence's rows of a (batch, length, heads, size) tensor."""
        (_, length, _, size), (_, row, _, column) = tensor.shape, tensor.strides
        shape = as_index(steps(length - self.start[1], self.dilation)), size
        return tensor.at(*self.start).view(0, shape, (row * self.dilation, column))


@contextmanager
def runs(a: Declared, batch: Expr, head: Expr, share: Expr, size: int) -> Iterator[Run]:
    """Loop over one of a head's `steps(length, size)` shares, whatever its dilation."""
    shares, dilation = let(steps(a.length, size)), let(cast(a.dilations[head], "int64"))
    runs_each = let(steps(steps(a.length, dilation), size))
    count = let(ir.minimum(dilation, a.length) * runs_each)
    with ir.loop(ir.div(share * count, shares), ir.div((share + 1) * count, shares), unroll=1) as n:
        residue, run = ir.unravel(n, runs_each)
        first = as_index(run * size)
        stop = as_index(ir.minimum(first + size, steps(a.length - residue, dilation)))
        with ir.when(first < stop):
            yield Run((batch, residue, head), dilation, first, stop)


class Band:
    """Output row `i` meets the source rows from `i - back` up to `i - back + slots`."""

    def __init__(self, a: Declared, transposed: Expr = False) -> None:
        self._left, self._transposed = a.left, cast(transposed, "bool")
        self.slots = as_index(a.slots)
        self.back = let(select(self._transposed, self.slots - 1 - a.left, a.left))

    def sources(self, first: Expr, last: Expr, low: Expr, high: Expr) -> tuple[Expr, Expr]:
        """Return the range, within `low` to `high`, that rows `first` to `last` meet."""
        return clamp(first - self.back, low, high), clamp(last - self.back + self.slots, low, high)

    def outputs(self, begin: Expr, end: Expr, run: Run) -> tuple[Expr, Expr]:
        """Return the range of a run's rows that meet a source from `begin` up to `end`."""
        low, high = begin + self.back - self.slots + 1, end + self.back
        return clamp(low, run.first, run.stop), clamp(high, run.first, run.stop)

    def empty_slots(self, i: Expr, sources: Expr) -> Expr:
        begin, end = self.sources(i, i, 0, sources)
        return self.slots - (end - begin)

    def by_output_and_source(self, weights: Any) -> Any:
        """View `weights[query, key - query + left]` with the output row as the first index."""
        per_key, per_query = weights.strides[1], weights.strides[0] - weights.strides[1]
        pairs = (per_key, per_query), (per_query, per_key)
        return weights.view(self._left * per_key, (), [select(self._transposed, *x) for x in pairs])


def padding(fill: Expr, empty_slots: Expr, dtype: str) -> Expr:
    """Return what empty slots add to a sum. With none it is zero, even for an infinite `fill`."""
    fill, count = (cast(x, ir.compute_type(dtype)) for x in (fill, empty_slots))
    return select(empty_slots > 0, fill * count, 0)
