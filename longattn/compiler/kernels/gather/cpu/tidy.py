"""Turns each row of a table into a list: ascending, without repeats, and from 0 to below `limit`.

A row sets a bit for each entry, and a summary bit for each word of those. Reading the bits back is
many times quicker than sorting. A row with more entries than words just reads them all.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from tvm.tirx.script import builder as T

from longattn._spec.signatures.attention import CPU_TIDY
from longattn.compiler import ir
from longattn.compiler.cpu.program import Array, index, tasks
from longattn.compiler.ir import Declared, Expr, Variable, let, loop, require, steps, when
from longattn.compiler.isa.vectors import Vectors, generator

_BITS, _SHIFT = 64, 6
_UNROLLED = 4  # So many bits of a word are taken without a branch, which would be mispredicted.


@generator(CPU_TIDY)
def generate(a: Declared, v: Vectors) -> None:
    """The spare slots of a row get -1."""
    words = let(steps(a.limit + 1, _BITS))  # The bit of `limit` takes the empty entries.
    summaries, count = let(steps(words, _BITS)), let(a.batch * a.heads * a.rows)
    require(words + summaries <= a.words, "marks must have room for the limit")
    share = let(steps(count, ir.maximum(a.tasks, 1)))
    with tasks(a.tasks) as task:
        marks = a.marks.at(task).dense_rows()
        summary = marks.moved(words)
        with loop(task * share, ir.minimum((task + 1) * share, count)) as row:
            where = ir.unravel(row, a.heads, a.rows)
            entries = a.table.at(*where)

            def mark(summarise: bool) -> None:
                with loop(a.slots) as slot:
                    entry = ir.cast(index(entries[slot]), "uint64")
                    entry = let(index(ir.minimum(entry, ir.cast(a.limit, "uint64"))))
                    _set(marks, entry)
                    if summarise:
                        _set(summary, let(entry >> _SHIFT))
                if not summarise:
                    with loop(summaries) as group:
                        rest = let(words - group * _BITS)
                        summary[group] = ir.select(rest < _BITS, _bit(rest) - 1, -1)

            ir.branch(words > a.slots, lambda: mark(True), lambda: mark(False))
            marks[a.limit >> _SHIFT] &= ~_bit(a.limit)
            found = _list(a.indices.at(*where).dense_rows(), marks, summary, summaries)
            a.lists[(*where, 0)], a.lists[(*where, 1)] = row * a.slots, row * a.slots + found


def _list(listed: Array, marks: Array, summary: Array, summaries: Expr) -> Expr:
    """Move the marks into a list, and return how many there were."""
    found, slots = Variable(0), listed.shape[0]
    with loop(summaries) as group, _each_bit(_take(summary, group)) as place:
        word = let(group * _BITS + place)
        bits = _take(marks, word)
        slot = Variable(found.value)
        found.value += T.call_llvm_pure_intrin("int64", "llvm.ctpop", bits.value)
        with when(slot.value + _UNROLLED <= slots):
            for _ in range(_UNROLLED):
                listed[slot.value] = word * _BITS + _lowest(bits.value)
                slot.value += 1
                bits.value &= bits.value - 1
        with _each_bit(bits) as bit:
            listed[slot.value] = word * _BITS + bit
            slot.value += 1
    with loop(found.value, slots) as spare:
        listed[spare] = -1
    return let(found.value)


@contextmanager
def _each_bit(bits: Variable) -> Iterator[Expr]:
    with ir.repeat_while(bits.value != 0):
        place = _lowest(bits.value)
        bits.value &= bits.value - 1
        yield place


def _take(words: Array, at: Expr) -> Variable:
    bits, words[at] = Variable(words[at]), 0
    return bits


def _set(words: Array, number: Expr) -> None:
    words[number >> _SHIFT] |= _bit(number)


def _bit(number: Expr) -> Expr:
    return index(1) << (number & (_BITS - 1))


def _lowest(bits: Expr) -> Expr:
    return let(T.call_llvm_pure_intrin("int64", "llvm.cttz", bits, ir.const(False)))
