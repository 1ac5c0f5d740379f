"""How a launch of tiled attention shares its lines among blocks.

A line with few rows cannot fill a GPU, so its columns are split as well. Each split leaves float32
sums in slots of its own, which `merge` adds up in their order. A line's length may be data.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from longattn._spec.signatures.attention import CUDA_SPLIT_ROWS
from longattn.compiler.cuda import primitives as cu
from longattn.compiler.cuda.primitives import Expr
from longattn.compiler.ir import Declared, as_index
from longattn.compiler.kernels.tiled.lines import Line, Lines


@dataclass(frozen=True)
class Share:
    """One line of one unit of heads."""

    batch: Expr
    head: Expr  # The unit's first.
    line: Line
    rows: Expr
    splits: Expr
    first_slot: Expr

    @property
    def may_split(self) -> bool:
        return not isinstance(self.splits, int)

    def slot(self, split: Expr, row: Expr) -> Expr:
        return self.first_slot + split * self.rows + row


class Grid:
    """Make this before the launch."""

    def __init__(self, kernel: cu.Definition, a: Declared, length: Expr) -> None:
        self._kernel, self._a, zero = kernel, a, cu.const(0, "int32")
        self._lines = Lines(a, a.block_size, a.dilation, zero, cu.let(cu.cast(length, "int32")))
        self.most_rows = cu.let(self._lines.longest * a.fold, "most_rows")
        self.split_rows = cu.let(cu.minimum(self.most_rows, CUDA_SPLIT_ROWS), "split_rows")

    def launch(
        self, per_line: Expr, threads: int, resident: int = 1, divisors: Sequence[Expr] = ()
    ) -> tuple[Share, Expr, Expr]:
        """Start the device code. Return a block's share, its number in that, and the thread."""
        a, lines, per_line = self._a, self._lines, as_index(per_line)
        count = a.batch * a.unit_count * lines.count
        if hasattr(a, "slots"):
            fits = count * a.spread * self.split_rows <= a.slots
            self._kernel.require(cu.any_of(a.spread <= 1, fits), "split_sums has too few slots")
        # Neighbouring blocks take neighbouring tiles, and so meet the same columns in the cache.
        divisors = *divisors, per_line, a.unit_count, lines.count, a.dilation, a.fold
        block, thread = self._kernel.launch(count * per_line, threads, resident, divisors)
        number, own = cu.unravel(block, per_line)
        batch, unit, place = cu.unravel(number, a.unit_count, lines.count)
        line = lines.line(batch, place)
        rows = cu.let(line.count * a.fold, "rows")
        wanted = cu.div(a.spread, cu.maximum(cu.ceil_div(rows, CUDA_SPLIT_ROWS), 1))
        splits, head = cu.let(cu.maximum(wanted, 1)), cu.let(a.first_head + unit * a.fold, "head")
        first_slot = number * a.spread * self.split_rows
        splits = 1 if a.is_fixed("spread") else splits
        return Share(batch, head, line, rows, splits, first_slot), own, thread
