"""How a launch of tiled attention shares its lines among blocks.

A line's columns may be split among blocks. Each split leaves float32 sums in slots of its own,
which `merge` adds up in their order. There are two reasons, and a launch has at most one:

- Lines with few rows cannot fill a GPU, so each is `spread` over blocks. Its length may be data.
- A list that is far longer than the others would keep the GPU waiting for one block. A unit's
  lists, end to end, get evenly spaced `cuts`. If a list has several, each takes a split of it.

A line's longest blocks start first. The last line's would still start late, so `woven` lines take
turns.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from longattn._spec.signatures.attention import CUDA_SPLIT_ROWS
from longattn.compiler.cuda import primitives as cu
from longattn.compiler.cuda.primitives import WARP, Expr
from longattn.compiler.ir import Declared, as_index, read
from longattn.compiler.kernels.tiled.lines import Line, Lines


@dataclass(frozen=True)
class Share:
    """One line of one unit of heads, and the `taken` of its splits that these blocks have.

    That is all of them, or one for a cut. It is none for a cut that is spare, or for a cut line's
    own blocks.
    """

    batch: Expr
    head: Expr  # The unit's first.
    line: Line
    rows: Expr
    splits: Expr
    first_split: Expr
    taken: Expr
    first_slot: Expr

    def slot(self, split: Expr, row: Expr) -> Expr:
        return self.first_slot + split * self.rows + row


class Grid:
    """Make this before the launch. The results have `heads` heads of `length` rows."""

    def __init__(self, kernel: cu.Definition, a: Declared, length: Expr, heads: Expr) -> None:
        self._kernel, self._a, self._heads, zero = kernel, a, heads, cu.const(0, "int32")
        self._lines = Lines(a, a.block_size, a.dilation, zero, cu.let(cu.cast(length, "int32")))
        self.most_rows = cu.let(self._lines.longest * a.fold, "most_rows")
        self.split_rows = cu.let(cu.minimum(self.most_rows, CUDA_SPLIT_ROWS), "split_rows")

    def launch(
        self,
        per_line: Expr,
        threads: int,
        resident: int = 1,
        divisors: Sequence[Expr] = (),
        merging: bool = False,
    ) -> tuple[Share, Expr, Expr]:
        """Start the device code. Return a block's share, its number in that, and the thread."""
        a, lines, per_line = self._a, self._lines, as_index(per_line)
        units = a.batch * a.unit_count
        all_cuts, whole = units * a.cuts, units * lines.count
        if hasattr(a, "slots"):
            slots = cu.select(a.spread > 1, whole * a.spread * self.split_rows, 0)
            fits = slots + all_cuts * self.most_rows <= a.slots
            self._kernel.require(fits, "split_sums has too few slots")
        count = cu.let(all_cuts + (cu.select(a.cuts > 0, 0, whole) if merging else whole))
        blocks = cu.ceil_div(count, a.woven) * a.woven * per_line
        count, all_cuts = as_index(count), as_index(all_cuts)
        divisors = *divisors, per_line, a.woven, a.unit_count, lines.count, a.dilation, a.fold
        block, thread = self._kernel.launch(blocks, threads, resident, divisors)
        # Neighbouring blocks take neighbouring tiles, and so meet the same columns in the cache.
        bunch, own, member = cu.unravel(block, per_line, a.woven)
        number = cu.let(bunch * a.woven + member, "number")
        self._kernel.leave_unless(number < count)

        # The cuts of all units come first, as they are long. A place is a unit's cut, or its line.
        is_cut = cu.let(number < all_cuts)
        unit, place = map(cu.Variable, cu.unravel(cu.maximum(number - all_cuts, 0), lines.count))
        with cu.when(is_cut):
            unit.value, place.value = cu.unravel(number, a.cuts)
        batch, head = cu.unravel(unit.value, a.unit_count)
        head, at = cu.let(a.first_head + head * a.fold, "head"), cu.let(place.value, "place")
        starts = at, 1, 0, 1, number * a.spread * self.split_rows
        which, splits, first_split, taken, first_slot = (cu.Variable(x, "int32") for x in starts)
        with cu.when(a.cuts > 0):
            which.value, first, end = self._cuts_of(batch, head, at, is_cut, thread & (WARP - 1))
            splits.value, long = cu.maximum(end - first, 1), cu.let(end - first > 1)
            first_split.value = cu.select(is_cut, at - first, 0)
            works = cu.select(is_cut, cu.all_of(long, at < end), cu.negate(long))
            taken.value = cu.select(works, 1, 0)
            first_slot.value = (unit.value * a.cuts + first) * self.most_rows
        line = lines.line(batch, cu.let(which.value))
        rows = cu.let(line.count * a.fold, "rows")
        with cu.when(a.spread > 1):
            wanted = cu.div(a.spread, cu.maximum(cu.ceil_div(rows, CUDA_SPLIT_ROWS), 1))
            splits.value = taken.value = cu.let(cu.maximum(wanted, 1))
        found = (cu.let(x.value) for x in (splits, first_split, taken, first_slot))
        return Share(batch, head, line, rows, *found), own, thread

    def _cuts_of(
        self, batch: Expr, head: Expr, place: Expr, is_cut: Expr, lane: Expr
    ) -> tuple[Expr, ...]:
        """Return a place's line, and the range of that line's cuts.

        Of the query heads that a key head sums over, the first decides how all are split.
        """
        a, last = self._a, self._lines.count - 1
        lists = a.lists.at(batch, cu.div(head * a.lists.shape[1], self._heads))
        start, line = cu.let(lists[0, 0]), cu.Variable(cu.select(is_cut, 0, place))
        gap = cu.let(cu.div(cu.maximum(lists[last, 1] - start - 1, 0), a.cuts) + 1, "gap")
        entry, span = cu.cast(place, "int64") * gap + start, cu.Variable(last + 1)
        with cu.repeat_while(cu.all_of(is_cut, span.value > 1)):  # The lanes search together.
            span.value = cu.ceil_div(span.value, WARP)
            probe = cu.let(line.value + (lane + 1) * span.value - 1)
            before = read(probe < last, lambda: cu.cast(lists[probe, 1] <= entry, "int32"), 0)
            line.value += cu.call("int32", "__popc", cu.ballot(before != 0)) * span.value
        ends = [cu.let(lists[line.value, n] - start) for n in (0, 1)]
        return line.value, *(cu.let(cu.select(x > 0, cu.div(x - 1, gap) + 1, 0)) for x in ends)
