"""Turns each row of a table into a row of bits, one for each key from 0 to below `limit`."""

from longattn._spec.signatures.attention import CPU_MARK, MARK_SHIFT
from longattn.compiler import ir
from longattn.compiler.cpu.program import index, tasks
from longattn.compiler.ir import Declared, let, loop, require, steps
from longattn.compiler.isa.vectors import Vectors, generator
from longattn.compiler.scoring import mark_of

_ROWS = 64  # Per task.


@generator(CPU_MARK)
def generate(a: Declared, v: Vectors) -> None:
    count, spare = let(a.batch * a.heads * a.rows), let(a.words - 1 << MARK_SHIFT)
    require(a.limit <= spare, "marks must have room for the limit")
    with (
        tasks(steps(count, _ROWS)) as task,
        loop(task * _ROWS, ir.minimum((task + 1) * _ROWS, count)) as row,
    ):
        where = ir.unravel(row, a.heads, a.rows)
        entries, marks = a.table.at(*where), a.marks.at(*where).dense_rows()
        with loop(a.words) as word:
            marks[word] = 0
        with loop(a.slots) as slot:
            entry = let(index(entries[slot]))
            is_key = ir.cast(entry, "uint64") < ir.cast(a.limit, "uint64")
            word, bit = mark_of(ir.select(is_key, entry, spare))
            marks[word] |= bit
