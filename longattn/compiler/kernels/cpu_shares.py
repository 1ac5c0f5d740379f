"""How the CPU's forward kernels cut a call into tasks: rows of a line, and a split of the keys.

Splits have a fixed size and are merged in their order, so the bits do not depend on the threads.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from longattn._spec.signatures.attention import DECODE_SPLIT, TOP, TOTAL
from longattn.compiler import ir, scoring
from longattn.compiler.cpu.program import Array, index, local, tasks
from longattn.compiler.ir import Expr, Variable, let, loop, maximum, minimum, steps, when
from longattn.compiler.isa.vector_cores import PITCH
from longattn.compiler.kernels.cpu_scoring import CpuScoring
from longattn.compiler.kernels.tiled.lines import Line, Lines
from longattn.compiler.scoring import NOWHERE


@dataclass(frozen=True)
class Share:
    """A task's `count` rows, after the first `skipped` of a line."""

    s: CpuScoring
    batch: Expr
    head: Expr
    line: Line
    skipped: Expr
    count: Expr
    split: Expr = 0

    def where(self, row: Expr) -> tuple[Expr, Expr, Expr]:
        """Spare rows repeat the last one."""
        return self.batch, *self.line.row(self.skipped + minimum(row, self.count - 1), self.head)

    def keys(self, low: Expr, high: Expr) -> tuple[Expr, Expr]:
        """Return this split's first and last key, given all. The last split takes what is left."""
        size = let(self.line.dilation * DECODE_SPLIT)
        first = let(low + self.split * size)
        last = ir.select(self.split + 1 < self.s.a.splits, minimum(first + size - 1, high), high)
        return let(minimum(first, NOWHERE)), let(last)

    @property
    def resumes(self) -> Expr:
        """Whether the sums start from those of another launch."""
        return ir.all_of(ir.equal(self.split, 0), self.s.resumes)

    def start(self, where: tuple[Expr, Expr, Expr]) -> tuple[Expr, Expr]:
        """Return the maximum and the total with which a row's softmax starts in this split."""
        top, total = Variable(scoring.LOWEST), Variable(0.0)
        with when(ir.equal(self.split, 0)):
            top.value, total.value = self.s.start(where)
        return top.value, total.value

    def close(
        self, row: Expr, sums: Array, softmax: Sequence[Expr], write: Callable[[], None]
    ) -> None:
        """Leave a row's sums, maximum and total for the merge, or with one split `write` them."""
        v = self.s.v

        def leave() -> None:
            own_sums, own_softmax = (table.at(self.split) for table in self._partial(row))
            v.write_row(own_sums, lambda d: v.load(sums, d))
            own_softmax[TOP], own_softmax[TOTAL] = softmax[:2]

        ir.branch(self.s.a.splits > 1, leave, write)

    def merge(self, row: Expr) -> None:
        s, v, (parts, softmax) = self.s, self.s.v, self._partial(row)
        sums, part = (local((PITCH,), "float32") for _ in range(2))
        top, total = Variable(scoring.LOWEST), Variable(v.splat(0))
        with loop(s.a.splits) as split:
            top.value = maximum(top.value, softmax[split, TOP])
        v.fill_row(sums, s.a.value_size)
        with loop(s.a.splits) as split:
            decay = scoring.decay(v, v.splat(softmax[split, TOP]), v.splat(top.value))
            total.value = v.fma(decay, softmax[split, TOTAL], total.value)
            v.read_row(part, parts.at(split))
            with v.each(s.a.value_size) as at:
                v.store(sums, at, v.fma(decay, v.load(part, at), v.load(sums, at)))
        s.finish_row(self.where(row), sums, top.value, v.first_lane(total.value))

    def _partial(self, row: Expr) -> list[Array]:
        """Return a row's part of the tables of splits, which hold `longest` tokens a line."""
        a, line = self.s.a, self.line
        n, member = ir.unravel(self.skipped + row, a.fold)
        first = ir.select(ir.given(a.lines), line.number * a.longest, line.first)
        where = self.batch, self.head + member, let(first + n * line.dilation)
        return [table.at(*where) for table in (a.split_sums, a.split_softmax)]


def share_out(
    s: CpuScoring, block_size: Expr, most_rows: Expr, step: int, attend: Callable[[Share], None]
) -> None:
    """Run `attend` on all shares, on all threads, and then merge the splits.

    So that threads end together, a line's shares are as short as their count allows, in whole
    steps of rows.
    """
    a, units = s.a, let(ir.div(s.a.heads, s.a.fold))

    def lines_of(head: Expr) -> tuple[Lines, Expr]:
        """Return the lines, and how many shares the longest has."""
        lines = s.lines(head, block_size, index(0), a.queries)
        return lines, let(steps(lines.longest * a.fold, most_rows))

    most = Variable(0)
    with loop(a.steps) as head:
        lines, each = lines_of(head)
        most.value = maximum(most.value, lines.count * each)
    parts = let(most.value)

    @contextmanager
    def shares(splits: Expr) -> Iterator[Share]:
        with tasks(a.batch * units * parts * splits) as task:
            batch, unit, part, split = ir.unravel(task, units, parts, splits)
            lines, each = lines_of(head := let(unit * a.fold))
            # Late causal queries see the most keys, so the last unit runs backwards, and short
            # tasks fill in. Units alternate, or one thread would get the short share of each.
            backwards = ir.equal(((a.batch - batch) * units - unit) & 1, 1)
            number, part = ir.unravel(ir.select(backwards, parts - 1 - part, part), each)
            size = let(minimum(steps(lines.longest * a.fold, each * step) * step, most_rows))
            line = lines.line(batch, let(minimum(number, lines.count - 1)))
            count = let(minimum(line.count * a.fold - part * size, size))
            with when(number < lines.count, count > 0):
                yield Share(s, batch, head, line, let(part * size), count, split)

    with shares(maximum(a.splits, 1)) as share:
        attend(share)
    with when(a.splits > 1), shares(1) as share, loop(share.count) as row:
        share.merge(row)
