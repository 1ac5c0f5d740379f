"""Gather attention: each query walks a list of keys, and each key the transposed list."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from longattn._spec.signatures.attention import CPU_GATHER_BACKWARD, CPU_GATHER_FORWARD, TOP, TOTAL
from longattn.compiler import ir, scoring
from longattn.compiler.cpu.program import Array, Workspace, index, local, tasks
from longattn.compiler.ir import Declared, Expr, Variable, let, loop, steps, unravel, when
from longattn.compiler.isa.vector_cores import PITCH
from longattn.compiler.isa.vectors import Vectors, generator
from longattn.compiler.kernels.cpu_scoring import CpuScoring
from longattn.compiler.kernels.gather.cpu.neighbours import Entries, Neighbours
from longattn.compiler.scoring import Bias

_RUN = 64  # Tokens per task.
_OWN_AHEAD = 4  # How many tokens lie between a prefetch of their own rows and its use.


@generator(CPU_GATHER_FORWARD)
def forward(a: Declared, v: Vectors, heads: int, **tile: int) -> None:
    """Write `out` and `lse`. `heads` query heads of one unit read each key once."""
    s = CpuScoring(a, v)
    bundles, units = let(steps(a.fold, heads)), let(ir.div(a.heads, a.fold))
    with _runs(a.batch, units * bundles, a.queries) as (batch, bundle, run):
        unit, bundle = unravel(bundle, bundles)
        key_head = let(ir.div(unit * a.fold, s.group))
        # Spare members of a unit's last bundle repeat its last head.
        places = (ir.minimum(bundle * heads + n, a.fold - 1) for n in range(heads))
        members = [let(unit * a.fold + place) for place in places]
        space = Workspace()
        keys = Neighbours(s, space, heads=heads, **tile)
        lists = s.of_head(a.lists, batch, members[0])
        with loop(*run) as i:
            _attend(keys, space, lists, (batch, key_head), members, i)


def _attend(
    keys: Neighbours,
    space: Workspace,
    lists: Array,
    shared: tuple[Expr, Expr],
    heads: list[Expr],
    i: Expr,
) -> None:
    """Compute one query's results for some heads with the same (batch, key head)."""
    v, s, batch = keys.v, keys.scoring, shared[0]
    queries, sums = ([space.array((PITCH,)) for _ in heads] for _ in range(2))
    scores = [keys.array() for _ in heads]
    softmaxes = [local((2, v.lanes), "float32") for _ in heads]
    for head, query, row, softmax in zip(heads, queries, sums, softmaxes, strict=True):
        top, total = s.start((batch, head, i))
        v.store_tile(softmax, [[v.splat(top)], [v.splat(total * (1 / v.lanes))]])
        v.read_row(query, s.a.query.at(batch, head, i))
        v.fill_row(row, s.a.value_size)
        with when(s.resumes):
            v.read_row(row, s.a.carried_sums.at(batch, head, i))
        _prefetch_own((batch, head, i), s.a.query, s.a.out)
    _prefetch_next_head(s, shared, i)
    key_rows, value_rows = s.key_rows(*shared)
    with _keys_of(keys, lists, (batch, heads[0], i)):
        keys.dots(scores, queries, key_rows)
        decays = []
        for head, row, softmax in zip(heads, scores, softmaxes, strict=True):
            with when(s.biased):
                keys.fetch_biases(Bias(s, (batch, head, i)).of)
            decays.append(keys.weigh(row, softmax))
        with when(s.dropping), v.each(keys.count) as t:
            pair = ir.cast(i, "int32"), v.load(keys.positions, t)
            for head, row in zip(heads, scores, strict=True):
                v.store(row, t, v.load(row, t) * s.kept(s.dropout(batch, head), *pair))
        keys.combine(sums, scores, value_rows, decays)
    for head, row, softmax in zip(heads, sums, softmaxes, strict=True):
        s.finish_row((batch, head, i), row, softmax[TOP, 0], v.sum(v.load(softmax, (TOTAL, 0))))


@generator(CPU_GATHER_BACKWARD)
def backward(a: Declared, v: Vectors, **tile: int) -> None:
    """Write the gradients, in one of two ways that add the same terms in the same order.

    With `one_pass`, a task takes a whole key head, and each query adds to its keys' gradients.
    Otherwise a pass over queries fills `delta`, and a pass over keys computes the weights again.
    That is more work, but any number of threads can share it.
    """
    s = CpuScoring(a, v)
    one_pass = a.one_pass != 0
    # The queries of one run may share a row of `grad_bias`.
    rows = ir.select(ir.given(a.grad_bias), a.bias_rows, a.queries)
    length = let(steps(steps(a.queries, ir.maximum(rows, 1)), _RUN) * _RUN)
    size = let(ir.select(one_pass, a.queries, length))
    with _runs(a.batch, a.key_heads, a.queries, size) as (batch, shared, run):
        token = _Backward(s, tile)
        for grad in a.grad_key, a.grad_value:
            with when(one_pass), loop(a.keys) as j:
                v.write_row(grad.at(batch, shared, j), lambda d: v.splat(0))
        # Where the order is free, the heads take turns, and find a query's keys in the cache.
        turn = let(ir.select(one_pass, size, 1))
        with (
            ir.pieces(*run, turn) as part,
            loop(shared * s.group, (shared + 1) * s.group) as head,
        ):
            lists = s.of_head(a.lists, batch, head)
            with loop(*part) as i:
                token.query((batch, head, i), lists, length, one_pass)
    with when(ir.negate(one_pass)), _runs(a.batch, a.key_heads, a.keys) as (batch, head, run):
        token = _Backward(s, tile)
        with loop(*run) as j:
            token.key(batch, head, j)


@contextmanager
def _runs(
    batch: Expr, heads: Expr, length: Expr, size: Expr = _RUN
) -> Iterator[tuple[Expr, Expr, tuple[Expr, Expr]]]:
    """Share tokens among tasks, each with a batch, a head and a range."""
    runs = let(steps(length, size))
    with tasks(batch * heads * runs) as task:
        b, h, run = unravel(task, heads, runs)
        yield b, h, (run * size, ir.minimum((run + 1) * size, length))


def _keys_of(keys: Neighbours, lists: Array, where: tuple[Expr, Expr, Expr]) -> Any:
    """Loop over the chunks of keys that a query sees. Only documents hide a list's start."""
    s, a = keys.scoring, keys.scoring.a
    row, size = lists.at(_block(where[2], a.block_size)), a.listed_size
    begin, end, length = let(index(row[0])), Variable(index(row[1])), Variable(a.keys)
    with when(s.hides):
        length.value = s.bounds(where, 1).high + 1
        end.value = ir.bisect(begin, end.value, lambda n: a.indices[n] * size < length.value)

    def keeps(j: Expr) -> Expr:
        real = index(s.is_real(where[0], j))
        return ir.read(s.segmented, lambda: s.allows(where, j), real) != 0

    filters = ir.any_of(s.masked, s.segmented)
    return keys.each(
        Entries(a.indices, begin, let(end.value), size, let(length.value), filters, keeps)
    )


def _block(token: Expr, size: Expr) -> Expr:
    return let(ir.read(size > 1, lambda: ir.div(token, size), token))


def _prefetch_own(where: tuple[Expr, Expr, Expr], *tensors: Array) -> None:
    for tensor in tensors:
        tensor.prefetch(where[0], where[1], where[2] + _OWN_AHEAD, level=1)


def _prefetch_next_head(s: CpuScoring, head: tuple[Expr, Expr], i: Expr) -> None:
    """Stream the next head's keys out of main memory, before a graph asks for them at random."""
    with when(head[1] + 1 < s.a.key_heads, i < s.a.keys):
        for rows in s.key_rows(head[0], head[1] + 1):
            rows.prefetch(i)


class _Backward:
    """Computes the gradients of one token at a time."""

    def __init__(self, s: CpuScoring, tile: dict[str, int]) -> None:
        self.s, self.a, self.v, space = s, s.a, s.v, Workspace()
        self.others = Neighbours(s, space, **tile)
        self.rows = [space.array((PITCH,)) for _ in range(4)]
        self.weights, self.grad_scores, self.grad_biases, self.lses, self.deltas = (
            self.others.array() for _ in range(5)
        )

    def query(self, where: tuple[Expr, Expr, Expr], lists: Array, run: Expr, scatter: Expr) -> None:
        a, v, keys, (batch, head, i) = self.a, self.v, self.others, where
        query, grad_out, out, grad_query = self.rows
        shared, lse = (batch, let(ir.div(head, self.s.group))), let(a.lse[where])
        key_rows, value_rows = self.s.key_rows(*shared)
        v.fill_row(grad_query, a.size)
        _prefetch_own(where, a.query, a.out, a.grad_out, a.grad_query)
        _prefetch_next_head(self.s, shared, i)
        with when(ir.negate(scoring.is_off(lse))):
            for row, tensor in (query, a.query), (grad_out, a.grad_out), (out, a.out):
                v.read_row(row, tensor.at(*where))
            a.delta[where] = delta = scoring.delta(a, where, v.dot(out, grad_out, a.value_size))
            dropout = self.s.dropout(batch, head)
            with _keys_of(keys, lists, where):
                with when(self.s.biased):
                    keys.fetch_biases(Bias(self.s, where).of)
                keys.dots([self.weights], [query], key_rows)
                keys.dots([self.grad_scores], [grad_out], value_rows)
                with v.each(keys.count) as t:
                    kept = self.s.kept(dropout, ir.cast(i, "int32"), v.load(keys.positions, t))
                    self._differentiate(t, lse, delta, kept)
                with when(ir.given(a.grad_bias)):
                    self._add_bias_gradient(where, self.s.bias_row(where, ir.div(i, run)))
                keys.combine([grad_query], [self.grad_scores], key_rows)
                with when(scatter):
                    keys.scatter(a.grad_key.at(*shared), self.grad_scores, query)
                    keys.scatter(a.grad_value.at(*shared), self.weights, grad_out)
        v.write_row(a.grad_query.at(*where), lambda d: v.load(grad_query, d))

    def key(self, batch: Expr, key_head: Expr, j: Expr) -> None:
        s, a, v, queries, where = self.s, self.a, self.v, self.others, (batch, key_head, j)
        key, value, grad_key, grad_value = self.rows
        _prefetch_own(where, a.grad_key, a.grad_value)
        v.fill_row(grad_key, a.size)
        v.fill_row(grad_value, a.value_size)
        for row, rows in zip((key, value), s.key_rows(batch, key_head), strict=True):
            v.read_row(row, rows.at(j))
            rows.prefetch(j + _OWN_AHEAD, level=1)
        block = _block(j, a.listed_size)
        linked = ir.all_of(block < a.transposed_list_rows, s.is_real(batch, j))
        with when(linked), loop(key_head * s.group, (key_head + 1) * s.group) as head:

            def keeps(i: Expr) -> Expr:
                return s.allows(
                    (batch, head, i), j, ir.negate(scoring.is_off(a.lse[batch, head, i]))
                )

            own = s.of_head(a.transposed_lists, batch, head).at(block)
            span = let(index(own[0])), let(index(own[1])), a.block_size, a.queries
            dropout = s.dropout(batch, head)
            with queries.each(Entries(a.transposed_indices, *span, ir.const(True), keeps)):
                with when(s.biased):
                    queries.fetch_biases(lambda i: Bias(s, (batch, head, i)).of(j))
                rows, grad_outs = a.query.at(batch, head), a.grad_out.at(batch, head)
                queries.dots([self.weights], [key], rows)
                queries.dots([self.grad_scores], [value], grad_outs)
                with loop(queries.count) as t:
                    self.lses[t] = a.lse[batch, head, queries.positions[t]]
                    self.deltas[t] = a.delta[batch, head, queries.positions[t]]
                with v.each(queries.count) as t:
                    kept = s.kept(dropout, v.load(queries.positions, t), ir.cast(j, "int32"))
                    self._differentiate(t, v.load(self.lses, t), v.load(self.deltas, t), kept)
                queries.combine([grad_key], [self.grad_scores], rows)
                queries.combine([grad_value], [self.weights], grad_outs)
        v.write_row(a.grad_key.at(*where), lambda d: v.load(grad_key, d))
        v.write_row(a.grad_value.at(*where), lambda d: v.load(grad_value, d))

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
