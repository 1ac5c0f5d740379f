"""Slot products over an index table. `longattn.ops._backends.slots` defines them.

Neighbouring queries share no keys, so each row is on its own, with vectors along the channels.
Queries, keys and values need a last stride of 1.
"""

from typing import Any

from tvm.tirx.script import builder as T

from longattn._spec.targets import CpuTarget
from longattn.compiler.cpu.program import (
    Array,
    Expr,
    Function,
    Variable,
    branch,
    index,
    let,
    loop,
    tasks,
    unravel,
    when,
)
from longattn.compiler.cpu.vector import Vectors
from longattn.compiler.kernels.products.cpu.band import padding
from longattn.compiler.kernels.products.cpu.panels import vector_groups, vectors_for


def scores(name: str, target: CpuTarget, dtype: str) -> Any:
    """Take one dot product for each filled slot."""
    v = vectors_for(target, dtype)
    with Function(name) as function:
        queries = function.tensor("queries", dtype, ("batch", "length", "heads", "size"))
        keys = function.tensor("keys", dtype, ("batch", "key_length", "heads", "size"))
        out = function.tensor("out", dtype, ("batch", "length", "heads", "slots"))
        table = function.tensor("table", "int32", ("length", "slots"))
        fill = function.scalar("fill", "float64")
        batches, length, heads, slots = out.shape

        with tasks(batches * length) as task:
            batch, i = unravel(task, length)
            with loop(slots) as slot, loop(heads) as head:
                j, where = let(index(table[i, slot])), (batch, i, head, slot)
                query, key = queries.at(batch, i, head), keys.at(batch, j, head)
                branch(
                    j >= 0,
                    lambda: v.put(out, where, _dot(v, query, key)),
                    lambda: v.put(out, where, T.cast(fill, v.scalar)),
                )
    return function.result


def _dot(v: Vectors, a: Array, b: Array) -> Expr:
    total = Variable(v.splat(0), v.dtype)

    def add(at: Expr, count: Expr | None) -> None:
        total.set(v.fma(v.load(a, at, count), v.load(b, at, count), total.get()))

    v.along(a.shape[0], add)
    return v.sum(total.get())


def weighted_sum(name: str, target: CpuTarget, dtype: str, columns: int) -> Any:
    """Add up each row's listed terms, `columns` vectors of channels at a time."""
    v = vectors_for(target, dtype)
    with Function(name) as function:
        weights = function.tensor("weights", dtype, ("batch", "queries", "heads", "slot_count"))
        values = function.tensor("values", dtype, ("batch", "source_count", "heads", "size"))
        out = function.tensor("out", dtype, ("batch", "length", "heads", "size"))
        pointers = function.tensor("pointers", "int32", ("bounds",))
        sources = function.tensor("sources", "int32", ("terms",))
        slots = function.tensor("slots", "int32", ("terms",))
        transposed = function.scalar("transposed") != 0
        fill = function.scalar("fill", "float64")
        batches, length, heads, size = out.shape
        whole = let(T.truncdiv(size, v.lanes))

        with tasks(batches * length * heads) as task:
            batch, i, head = unravel(task, length, heads)
            first = let(index(pointers[i]))
            terms = let(index(pointers[i + 1]) - first)
            extra = v.splat(padding(fill, weights.shape[3] - terms))

            def weight(_: int, term: Expr) -> Expr:
                query = T.Select(transposed, index(sources[first + term]), i)
                return v.get(weights, (batch, query, head, slots[first + term]))

            def add_up(at: Expr, vectors: int, count: Expr | None = None) -> None:
                def value(term: Expr, c: int) -> Expr:
                    where = batch, sources[first + term], head, at + c * v.lanes
                    return v.load(values, where, count)

                (totals,) = v.product(v.zeros(1, vectors), terms, weight, value)
                for c, total in enumerate(totals):
                    v.store(out, (batch, i, head, at + c * v.lanes), total + extra, count)

            vector_groups(v, whole, columns, add_up)
            with when(whole * v.lanes < size):
                add_up(whole * v.lanes, 1, size - whole * v.lanes)
    return function.result
