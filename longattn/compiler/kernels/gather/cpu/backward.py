"""The backward pass of gather attention, along the queries' lists and maybe the keys' too."""

from longattn._spec.signatures.attention import CPU_GATHER_BACKWARD
from longattn.compiler import ir, scoring
from longattn.compiler.cpu.program import Array, Workspace, index
from longattn.compiler.ir import Declared, Expr, Variable, let, loop, steps, when
from longattn.compiler.isa.vectors import Vectors, generator
from longattn.compiler.kernels.cpu_scoring import CpuScoring
from longattn.compiler.kernels.gather.cpu.neighbours import (
    OWN_AHEAD,
    Neighbours,
    block_of,
    prefetch_own,
)
from longattn.compiler.kernels.gather.cpu.zones import Part, Party, Zones, in_zones
from longattn.compiler.scoring import Bias


@generator(CPU_GATHER_BACKWARD)
def generate(a: Declared, v: Vectors, zone: int, **tile: int) -> None:
    """Write the gradients, in one of two ways that add the same terms in the same order.

    With `one_pass`, a task takes a whole key head, and each query adds to its keys' gradients.
    Otherwise a pass over queries fills `delta`, and a pass over keys computes the weights again.
    That is more work, but any number of threads can share it.
    """
    s, one_pass = CpuScoring(a, v), a.one_pass != 0
    # The queries of one run may share a row of `grad_bias`.
    rows = ir.select(ir.given(a.grad_bias), a.bias_rows, a.queries)

    def by_queries(zones: Zones) -> None:
        length = let(steps(steps(a.queries, ir.maximum(rows, 1)), zones.run) * zones.run)
        size = let(ir.select(one_pass, a.queries, length))
        with zones.tasks(a.key_heads, a.queries, size) as (batch, shared, run):
            work = _Backward(Neighbours(space := Workspace(), zones, **tile))
            for grad in a.grad_key, a.grad_value:
                with when(one_pass), loop(a.keys) as j:
                    v.write_row(grad.at(batch, shared, j), lambda d: v.splat(0))
            # Where the order is free, the heads take turns, and find a query's keys in the cache.
            with (
                ir.pieces(*run, let(ir.select(one_pass, size, zones.party))) as turn,
                loop(shared * s.group, (shared + 1) * s.group) as head,
            ):
                lists = s.of_head(a.lists, batch, head)
                with zones.parties(space, turn, 3) as party:
                    work.queries(party, (batch, head), lists, length, one_pass)

    def by_keys(zones: Zones) -> None:
        with zones.tasks(a.key_heads, a.keys, zones.run) as (batch, shared, run):
            work = _Backward(Neighbours(space := Workspace(), zones, **tile))
            with zones.parties(space, run, 4) as party:
                work.keys(party, (batch, shared))

    width, item = a.size + a.value_size, a.key.item_bytes
    with_grads = width * ir.select(one_pass, index(item + a.grad_key.item_bytes), item)
    # Zones and parties depend on the threads here, and would regroup the terms of `grad_bias`.
    visitors = ir.select(ir.given(a.grad_bias), 0, a.queries)
    in_zones(s, zone, (visitors, a.keys), with_grads, by_queries)
    with when(ir.negate(one_pass)):
        in_zones(s, zone, (a.keys, a.queries), width * item, by_keys)


class _Backward:
    """Computes the gradients of one party at a time."""

    def __init__(self, others: Neighbours) -> None:
        self.s, self.a, self.v, self.others = others.scoring, others.scoring.a, others.v, others
        self.weights, self.grad_scores, self.grad_biases, self.lses, self.deltas = (
            others.array() for _ in range(5)
        )

    def queries(
        self, party: Party, head: tuple[Expr, Expr], lists: Array, run: Expr, scatter: Expr
    ) -> None:
        s, a, v, keys, lses = self.s, self.a, self.v, self.others, self.a.lse.at(*head)
        shared, dropout = (head[0], let(ir.div(head[1], s.group))), s.dropout(*head)
        key_rows, value_rows = s.key_rows(*shared)

        def is_on(i: Expr) -> Expr:
            return ir.negate(scoring.is_off(lses[i]))

        with loop(*party.tokens) as i:
            where, (query, grad_out, sums) = (*head, i), party.rows(i)
            prefetch_own(where, a.query, a.out, a.grad_out, a.grad_query)
            keys.prefetch_next_head(shared, i)
            with when(is_on(i)):
                for row, tensor in (query, a.query), (grad_out, a.grad_out), (sums, a.out):
                    v.read_row(row, tensor.at(*where))
                a.delta[where] = scoring.delta(a, where, v.dot(sums, grad_out, a.value_size))
            v.fill_row(sums, a.size)
        with keys.of_queries(party, lists, head, is_on) as i:
            where, (query, grad_out, sums) = (*head, i), party.rows(i)
            lse, delta = let(lses[i]), let(a.delta[where])
            with when(s.biased):
                keys.fetch_biases(Bias(s, where).of)
            keys.dots([self.weights], [query], key_rows)
            keys.dots([self.grad_scores], [grad_out], value_rows)
            with v.each(keys.count) as t:
                kept = s.kept(dropout, ir.cast(i, "int32"), v.load(keys.positions, t))
                self._differentiate(t, lse, delta, kept)
            with when(ir.given(a.grad_bias)):
                self._add_bias_gradient(where, s.bias_row(where, ir.div(i, run)))
            keys.combine([sums], [self.grad_scores], key_rows)
            with when(scatter):
                keys.scatter(a.grad_key.at(*shared), self.grad_scores, query)
                keys.scatter(a.grad_value.at(*shared), self.weights, grad_out)
        with loop(*party.tokens) as i:
            sums = party.rows(i)[2]
            v.write_row(a.grad_query.at(*head, i), lambda d: v.load(sums, d))

    def keys(self, party: Party, shared: tuple[Expr, Expr]) -> None:
        s, a, v, (batch, key_head) = self.s, self.a, self.v, shared
        with loop(*party.tokens) as j:
            prefetch_own((*shared, j), a.grad_key, a.grad_value)
            own = party.rows(j)
            for row, sums, rows in zip(own[:2], own[2:], s.key_rows(*shared), strict=True):
                v.read_row(row, rows.at(j))
                v.fill_row(sums, rows.shape[1])
                rows.prefetch(j + OWN_AHEAD, level=1)
        with loop(key_head * s.group, (key_head + 1) * s.group) as head:
            self._add_queries(party, (batch, head))
        with loop(*party.tokens) as j:
            _, _, grad_key, grad_value = party.rows(j)
            v.write_row(a.grad_key.at(*shared, j), lambda d: v.load(grad_key, d))
            v.write_row(a.grad_value.at(*shared, j), lambda d: v.load(grad_value, d))

    def _add_queries(self, party: Party, head: tuple[Expr, Expr]) -> None:
        """Add one head's terms to a party of keys."""
        s, a, v, queries = self.s, self.a, self.v, self.others
        rows, grad_outs, lses, deltas = (x.at(*head) for x in (a.query, a.grad_out, a.lse, a.delta))
        lists, dropout = s.of_head(a.transposed_lists, *head), s.dropout(*head)

        def whole(j: Expr) -> Part:
            block, begin, end = block_of(j, a.listed_size), Variable(0), Variable(0)
            with when(block < a.transposed_list_rows, s.is_real(head[0], j)):
                begin.value, end.value = lists[block, 0], lists[block, 1]
            return Part(begin.value, end.value, a.queries)

        def keeps(i: Expr) -> Expr:
            return s.allows((*head, i), j, ir.negate(scoring.is_off(lses[i])))

        with (
            party.visits(a.transposed_indices, a.block_size, whole) as (j, part),
            queries.each(a.transposed_indices, a.block_size, part, ir.const(True), keeps),
        ):
            key, value, grad_key, grad_value = party.rows(j)
            with when(s.biased):
                queries.fetch_biases(lambda i: Bias(s, (*head, i)).of(j))
            queries.dots([self.weights], [key], rows)
            queries.dots([self.grad_scores], [value], grad_outs)
            with loop(queries.count) as t:
                self.lses[t], self.deltas[t] = (x[queries.positions[t]] for x in (lses, deltas))
            with v.each(queries.count) as t:
                kept = s.kept(dropout, v.load(queries.positions, t), ir.cast(j, "int32"))
                self._differentiate(t, v.load(self.lses, t), v.load(self.deltas, t), kept)
            queries.combine([grad_key], [self.grad_scores], rows)
            queries.combine([grad_value], [self.weights], grad_outs)

    def _add_bias_gradient(self, where: tuple[Expr, Expr, Expr], total: Array) -> None:
        """All far keys share a table's last entry. Added to it one by one, they would lose bits."""
        keys, bias = self.others, Bias(self.s, where)
        entry, part = Variable(index(bias.index(keys.positions[0]))), Variable(0.0)
        with loop(keys.count) as t:
            j = let(keys.positions[t])
            with when((own := let(index(bias.index(j)))) != entry.value):
                total[entry.value] += part.value
                entry.value, part.value = own, 0.0
            part.value += self.grad_biases[t] * bias.factor(j)
        total[entry.value] += part.value

    def _differentiate(self, t: Expr, lse: Expr, delta: Expr, kept: Expr) -> None:
        """Turn a vector of products into dropped weights, and their gradients into its own."""
        v, kept = self.v, let(kept * self.a.boost)
        score, slope = self.others.score(self.weights, t)
        known = v.load(self.grad_scores, t), lse, delta, kept
        weight, grad = scoring.differentiate(v, score, *known)
        v.store(self.grad_biases, t, grad)
        v.store(self.grad_scores, t, grad * self.s.scale(slope))
        v.store(self.weights, t, weight)
