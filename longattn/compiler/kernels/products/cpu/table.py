"""Slot products over an index table. `longattn.ops._backends.slots` defines them.

Neighbouring queries share no keys, so each row is on its own, with vectors along the channels.
Queries, keys and values need a last stride of 1.
"""

from longattn._spec.signatures import products as signatures
from longattn.compiler.cpu.program import index, tasks
from longattn.compiler.ir import Declared, Expr, branch, cast, let, loop, select, unravel
from longattn.compiler.isa.vectors import Vectors, generator
from longattn.compiler.kernels.products.slots import padding


@generator(signatures.TABLE_SCORES)
def scores(a: Declared, v: Vectors) -> None:
    """Take one dot product for each filled slot."""
    with tasks(a.batch * a.length) as task:
        batch, i = unravel(task, a.length)
        with loop(a.slots) as slot, loop(a.heads) as head:
            j, where = let(index(a.table[i, slot])), (batch, i, head, slot)
            query, key = a.queries.at(batch, i, head), a.keys.at(batch, j, head)
            branch(
                j >= 0,
                lambda: v.put(a.out, where, v.dot(query, key, a.size)),
                lambda: v.put(a.out, where, cast(a.fill, v.scalar)),
            )


@generator(signatures.TABLE_SUM)
def weighted_sum(a: Declared, v: Vectors, columns: int) -> None:
    """Add up each row's listed terms, `columns` vectors of channels at a time."""
    with tasks(a.batch * a.length * a.heads) as task:
        batch, i, head = unravel(task, a.length, a.heads)
        first = let(index(a.pointers[i]))
        terms = let(index(a.pointers[i + 1]) - first)
        extra = let(v.splat(padding(a.fill, a.slots - terms, a.dtype)))

        def weight(_: int, term: Expr) -> Expr:
            query = select(a.transposed != 0, index(a.sources[first + term]), i)
            return v.get(a.weights, (batch, query, head, a.term_slots[first + term]))

        def add_up(starts: list[Expr], count: Expr | None) -> None:
            def value(term: Expr, c: int) -> Expr:
                return v.load(a.values, (batch, a.sources[first + term], head, starts[c]), count)

            (totals,) = v.product(v.zeros(1, len(starts)), terms, weight, value)
            for at, total in zip(starts, totals, strict=True):
                v.store(a.out, (batch, i, head, at), total + extra, count)

        v.in_strips(a.size, columns, add_up)
