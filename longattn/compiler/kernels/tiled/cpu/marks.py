"""Turns each row of a table into a row of bits, one for each key from 0 to below `limit`."""

from typing import Any

from longattn._spec.signatures.attention import CPU_MARK, MARK_SHIFT
from longattn._spec.targets import CpuTarget
from longattn.compiler import ir
from longattn.compiler.cpu.program import Function, index, tasks
from longattn.compiler.ir import let, loop, steps
from longattn.compiler.scoring import mark_of

_ROWS = 64  # Per task.


def generate(name: str, target: CpuTarget, dtype: str) -> Any:
    with Function(name) as function:
        a = function.declare(CPU_MARK, dtype)
        count, spare = let(a.batch * a.heads * a.rows), let(a.words - 1 << MARK_SHIFT)
        function.require(a.limit <= spare, "marks must have room for the limit")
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
    return function.result
