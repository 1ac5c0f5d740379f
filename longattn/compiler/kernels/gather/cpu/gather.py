"""Gather attention: each query walks a list of keys, and each key the transposed list.

Without a list, the forward pass walks the band. That serves calls with too few queries to fill
a tile, as in decoding.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tvm import tirx
from tvm.tirx.script import builder as T

from longattn._spec.targets import CpuTarget
from longattn.compiler.cpu.functions import exp
from longattn.compiler.cpu.program import (
    Array,
    Expr,
    Function,
    Variable,
    Workspace,
    index,
    let,
    loop,
    steps,
    tasks,
    unravel,
    when,
)
from longattn.compiler.cpu.vector import Vectors
from longattn.compiler.kernels.attention import (
    END,
    FIRST,
    LABEL,
    LOWEST,
    PITCH,
    QUERY_ROWS,
    Attention,
    Dropout,
    Gradients,
    is_off,
    normaliser,
    weight,
)
from longattn.compiler.kernels.gather.cpu.neighbours import Neighbours, Walk

_RUN = 64  # Tokens per task.
_AHEAD = 4  # How many tokens lie between a prefetch of their own rows and its use.


def forward(name: str, target: CpuTarget, dtype: str, heads: int, **tile: int) -> Any:
    """Return the forward kernel, for `heads` query heads of one group at a time.

    Several heads read each key once between them, so they must have the same dilation.
    """
    with Function(name) as function:
        problem = Attention(function, Vectors(target), dtype)
        problem.check(function)
        teams = let(steps(problem.group, heads))
        with _runs(problem.batch, problem.key_heads * teams, problem.queries) as (batch, team, run):
            key_head, team = unravel(team, teams)
            # Spare members of a group's last team repeat its last head.
            places = (T.min(team * heads + n, problem.group - 1) for n in range(heads))
            members = [let(key_head * problem.group + place) for place in places]
            space = Workspace()
            keys = Neighbours(problem, space, heads=heads, **tile)
            with loop(*run) as i:
                _attend(keys, space, (batch, key_head), members, i)
    return function.result


def _attend(
    keys: Neighbours, space: Workspace, shared: tuple[Expr, Expr], heads: list[Expr], i: Expr
) -> None:
    """Compute one query's results for some heads with the same (batch, key head)."""
    v, problem, batch = keys.v, keys.problem, shared[0]
    queries, sums = ([space.array((PITCH,)) for _ in heads] for _ in range(2))
    scores = [keys.array() for _ in heads]
    tops, totals = ([Variable(v.splat(start), v.dtype) for _ in heads] for start in (LOWEST, 0))
    for head, query, row in zip(heads, queries, sums, strict=True):
        v.read_row(query, problem.query.at(batch, head, i))
        v.fill_row(row, problem.value_size)
        _prefetch_own((batch, head, i), problem.query, problem.out)
    _prefetch_next_head(problem, shared, i)
    with _keys_of(keys, batch, heads[0], i):
        keys.score(scores, queries, problem.key.at(*shared))
        decays = [_update_softmax(keys, *each) for each in zip(scores, tops, totals, strict=True)]
        with when(problem.dropping), keys.vectors() as t:
            pair = v.splat(i, "int32"), v.load(keys.positions, t)
            for head, row in zip(heads, scores, strict=True):
                v.store(row, t, v.load(row, t) * _dropout(Dropout(problem, batch, head), *pair))
        keys.prefetch(problem.value.at(*shared), 0, keys.count)
        keys.combine(sums, scores, problem.value.at(*shared), decays)

    def finish(head: Expr, row: Array, top: Variable, total: Variable) -> None:
        factor, lse = normaliser(v, top.get(), v.splat(v.sum(total.get())))
        v.write_row(problem.out.at(batch, head, i), lambda d: v.load(row, d) * factor)
        problem.lse[batch, head, i] = v.first_lane(lse)

    for each in zip(heads, sums, tops, totals, strict=True):
        finish(*each)


def backward(name: str, target: CpuTarget, dtype: str, **tile: int) -> Any:
    """Return the backward kernel, whose two ways add the same terms in the same order.

    With `one_pass`, a task takes a whole key head, and each query adds to its keys' gradients.
    Otherwise a pass over queries fills `delta`, and a pass over keys computes the weights again.
    That is more work, but any number of threads can share it.
    """
    v = Vectors(target)
    with Function(name) as function:
        problem = Attention(function, v, dtype)
        grads = Gradients(function, dtype, "float32")
        pointers = function.tensor("transposed_pointers", "int32", ("transposed_rows",))
        indices = function.tensor("transposed_indices", "int32", ("index_count",))
        delta = function.tensor("delta", "float32", QUERY_ROWS)
        one_pass = function.scalar("one_pass") != 0
        problem.check(function)
        size = let(T.Select(one_pass, problem.queries, index(_RUN)))
        with _runs(problem.batch, problem.key_heads, problem.queries, size) as (batch, shared, run):
            token = _Backward(problem, grads, delta, tile)
            for grad in grads.key, grads.value:
                with when(one_pass), loop(problem.keys) as j:
                    v.write_row(grad.at(batch, shared, j), lambda d: v.splat(0))
            heads = shared * problem.group, (shared + 1) * problem.group
            with loop(*heads) as head, loop(*run) as i:
                token.query(batch, head, i, one_pass)
        with when(T.Not(one_pass)), _runs(*problem.key.shape[:3]) as (batch, head, run):
            token = _Backward(problem, grads, delta, tile)
            with loop(*run) as j:
                token.key(batch, head, j, pointers, indices)
    return function.result


@contextmanager
def _runs(
    batch: Expr, heads: Expr, length: Expr, size: Expr = _RUN
) -> Iterator[tuple[Expr, Expr, tuple[Expr, Expr]]]:
    """Share tokens among tasks, each with a batch, a head and a range."""
    runs = let(steps(length, size))
    with tasks(batch * heads * runs) as task:
        b, h, run = unravel(task, heads, runs)
        yield b, h, (run * size, T.min((run + 1) * size, length))


@contextmanager
def _keys_of(keys: Neighbours, batch: Expr, head: Expr, i: Expr) -> Iterator[None]:
    """Loop over the chunks of keys that a query sees."""
    problem = keys.problem
    first, last, label = Variable(0), Variable(problem.keys), Variable(0, "int32")
    with when(problem.packed):
        segment = problem.query_segments.at(batch, i)
        label.set(segment[LABEL])
        first.set(segment[FIRST])
        last.set(segment[END])
    centre, dilation = let(i + problem.q_offset), problem.dilation(head)
    begin = Variable(T.max(-T.floordiv(centre - first.get(), dilation), -problem.left))
    end = Variable(T.min(T.floordiv(last.get() - 1 - centre, dilation), problem.right) + 1)
    with when(problem.listed):
        begin.set(problem.pointers[i])
        end.set(problem.pointers[i + 1])

    def keep(j: Expr) -> Expr:
        same = problem.key_segments[batch, j, LABEL] == label.get()
        return problem.is_real(batch, j) & T.if_then_else(problem.packed, index(same), index(1))

    entries, filters = (let(begin.get()), let(end.get())), tirx.any(problem.masked, problem.packed)
    with keys.each(Walk(problem, problem.indices, *entries, filters, keep, centre, dilation)):
        yield


def _update_softmax(keys: Neighbours, scores: Array, top: Variable, total: Variable) -> Expr:
    """Turn scores into weights, and return what earlier sums must be multiplied by."""
    v, old = keys.v, let(top.get())
    with keys.vectors() as t:
        top.set(T.max(let(v.load(scores, t)), top.get()))
    top.set(v.splat(v.reduce(top.get(), T.max)))
    decay = exp(v, old - top.get())
    total.set(total.get() * decay)
    with keys.vectors() as t:
        weights = exp(v, v.load(scores, t) - top.get())
        v.store(scores, t, weights)
        total.set(total.get() + weights)
    return decay


def _prefetch_own(where: tuple[Expr, Expr, Expr], *tensors: Array) -> None:
    for tensor in tensors:
        tensor.prefetch(where[0], where[1], where[2] + _AHEAD, level=1)


def _prefetch_next_head(problem: Attention, head: tuple[Expr, Expr], i: Expr) -> None:
    """Stream the next head's keys out of main memory, before a graph asks for them at random."""
    with when(tirx.all(problem.listed, head[1] + 1 < problem.key_heads, i < problem.keys)):
        for tensor in problem.key, problem.value:
            tensor.prefetch(head[0], head[1] + 1, i)


def _dropout(dropout: Dropout, queries: Expr, keys: Expr) -> Expr:
    return dropout.factor(dropout.rows(queries), dropout.columns(keys))


class _Backward:
    """Computes the gradients of one token at a time."""

    def __init__(
        self, problem: Attention, grads: Gradients, delta: Array, tile: dict[str, int]
    ) -> None:
        self.problem, self.grads, self.delta, self.v = problem, grads, delta, problem.v
        space = Workspace()
        self.others = Neighbours(problem, space, **tile)
        self.rows = [space.array((PITCH,)) for _ in range(4)]
        self.weights, self.grad_scores, self.lses, self.deltas = (
            self.others.array() for _ in range(4)
        )

    def query(self, batch: Expr, head: Expr, i: Expr, scatter: Expr) -> None:
        v, problem, keys, where = self.v, self.problem, self.others, (batch, head, i)
        query, grad_out, out, grad_query = self.rows
        shared, lse = (batch, let(T.truncdiv(head, problem.group))), let(problem.lse[where])
        v.fill_row(grad_query, problem.size)
        _prefetch_own(where, problem.query, problem.out, self.grads.out, self.grads.query)
        _prefetch_next_head(problem, shared, i)
        with when(T.Not(is_off(lse))):
            v.read_row(query, problem.query.at(*where))
            v.read_row(grad_out, self.grads.out.at(*where))
            v.read_row(out, problem.out.at(*where))
            delta = let(v.dot(out, grad_out, problem.value_size) - self.grads.of_lse(*where))
            self.delta[where] = delta
            with _keys_of(keys, *where):
                keys.score([self.weights], [query], problem.key.at(*shared))
                keys.dots([self.grad_scores], [grad_out], problem.value.at(*shared))
                with when(scatter), loop(keys.count) as t:
                    for grad in self.grads.key, self.grads.value:
                        grad.prefetch(*shared, keys.positions[t], level=1)
                with keys.vectors() as t:
                    pair = v.splat(i, "int32"), v.load(keys.positions, t)
                    self._differentiate(t, v.splat(lse), v.splat(delta), (batch, head), pair)
                keys.combine([grad_query], [self.grad_scores], problem.key.at(*shared))
                with when(scatter):
                    for grad, weights, own in (
                        (self.grads.key, self.grad_scores, query),
                        (self.grads.value, self.weights, grad_out),
                    ):
                        keys.scatter(grad.at(*shared), weights, own)
        v.write_row(self.grads.query.at(*where), lambda d: v.load(grad_query, d))

    def key(self, batch: Expr, key_head: Expr, j: Expr, pointers: Array, indices: Array) -> None:
        v, problem, queries, where = self.v, self.problem, self.others, (batch, key_head, j)
        key, value, grad_key, grad_value = self.rows
        v.fill_row(grad_key, problem.size)
        _prefetch_own(where, problem.key, problem.value, self.grads.key, self.grads.value)
        v.fill_row(grad_value, problem.value_size)
        v.read_row(key, problem.key.at(*where))
        v.read_row(value, problem.value.at(*where))
        heads = key_head * problem.group, (key_head + 1) * problem.group
        with when(problem.is_real(batch, j) != 0), loop(*heads) as head:

            def keep(i: Expr) -> Expr:
                label = problem.key_segments[batch, j, LABEL]
                same = index(problem.query_segments[batch, i, LABEL] == label)
                on = 1 - index(is_off(problem.lse[batch, head, i]))
                return on & T.if_then_else(problem.packed, same, index(1))

            entries = let(index(pointers[j])), let(index(pointers[j + 1]))
            with queries.each(Walk(problem, indices, *entries, T.bool(True), keep)):
                rows, grad_outs = problem.query.at(batch, head), self.grads.out.at(batch, head)
                queries.score([self.weights], [key], rows)
                queries.dots([self.grad_scores], [value], grad_outs)
                with loop(queries.count) as t:
                    self.lses[t] = problem.lse[batch, head, queries.positions[t]]
                    self.deltas[t] = self.delta[batch, head, queries.positions[t]]
                with queries.vectors() as t:
                    pair = v.load(queries.positions, t), v.splat(j, "int32")
                    lse, delta = v.load(self.lses, t), v.load(self.deltas, t)
                    self._differentiate(t, lse, delta, (batch, head), pair)
                queries.combine([grad_key], [self.grad_scores], rows)
                queries.combine([grad_value], [self.weights], grad_outs)
        v.write_row(self.grads.key.at(*where), lambda d: v.load(grad_key, d))
        v.write_row(self.grads.value.at(*where), lambda d: v.load(grad_value, d))

    def _differentiate(
        self, t: Expr, lse: Expr, delta: Expr, head: tuple[Expr, Expr], pair: tuple[Expr, Expr]
    ) -> None:
        """Turn a vector of scores into dropped weights, and their gradients into the products'."""
        v, problem = self.v, self.problem
        score = let(v.load(self.weights, t))
        factor, slope = Variable(v.splat(1), v.dtype), Variable(v.splat(problem.scale), v.dtype)
        with when(problem.dropping):
            factor.set(_dropout(Dropout(problem, *head), *pair))
        with when(problem.capped):
            slope.set(slope.get() * problem.cap_slope(score))
        p = weight(v, score, lse)
        grad = p * (v.load(self.grad_scores, t) * factor.get() - delta)
        v.store(self.grad_scores, t, grad * slope.get())
        v.store(self.weights, t, p * factor.get())
