"""Attention along the edges of a graph: forward, and backward by queries and by keys.

The backward pass by keys walks the transposed index, so no result is summed with atomics. Rows
are whole, aligned 16-byte vectors. `threads` is the size of a block, and `edges` how many edges a
team has in flight.
"""

import math
from typing import Any

from longattn.compiler.cuda import primitives as cu
from longattn.compiler.cuda import scoring
from longattn.compiler.cuda.primitives import Array, Expr
from longattn.compiler.kernels.gather.cuda.teams import (
    ELEMENTS,
    Edge,
    Part,
    Team,
    accumulate,
    unpack,
    zeros,
)

_LOWEST = -3e38  # A running maximum that starts finite never subtracts infinity from itself.


class _Problem:
    """The arguments that all three kernels start with, and what they compute from them."""

    def __init__(self, dtype: str) -> None:
        batch, heads, self.kv_heads, queries, keys = cu.sizes("batch heads kv_heads queries keys")
        self.size, self.value_size = cu.sizes("size value_size")
        self.by_query, self.by_key = (batch, heads, queries), (batch, self.kv_heads, keys)
        self.dtype = dtype
        self.query = self.rows("query", self.by_query, self.size)
        self.key = self.rows("key", self.by_key, self.size)
        self.value = self.rows("value", self.by_key, self.value_size)

        self._pointer_count, edges = cu.sizes("pointer_count edges")
        self._pointers = cu.tensor("pointers", (self._pointer_count,), "int32", "contiguous")
        self._indices = cu.tensor("indices", (edges,), "int32", "contiguous")
        # An absent argument is empty.
        mask, segments = cu.sizes("masked mask_keys"), cu.sizes("packed packed_q packed_k fields")
        self._masked, self._packed = mask[0] > 0, segments[0] > 0
        self._key_mask = cu.tensor("key_mask", mask, "bool")
        self._segments = {
            side: cu.tensor(f"{side}_segments", (segments[0], n, segments[3]), "int32")
            for side, n in (("query", segments[1]), ("key", segments[2]))
        }
        self._seed = cu.tensor("seed", cu.sizes("seeds"), "int64", "contiguous")
        self.scale, self._cap = cu.scalar("scale", "float32"), cu.scalar("softcap", "float32")
        self._threshold = cu.scalar("threshold", "int64")
        self._keep_factor = cu.scalar("keep_factor", "float32")
        self.shift = cu.scalar("shift")

    def rows(self, name: str, shape: tuple[Expr, ...], size: Expr) -> Array:
        return cu.tensor(name, (*shape, size), self.dtype, "rows")

    def per_query(self, name: str) -> Array:
        return cu.tensor(name, self.by_query, "float32", "contiguous")

    def group(self) -> Expr:
        return cu.let(cu.div(self.by_query[1], self.kv_heads), "group")

    def edges(self, team: Team, wanted: Expr, count: int) -> Any:
        return team.edges(self._pointers, self._pointer_count - 1, self._indices, wanted, count)

    def sees(self, batch: Expr, query: Expr, key: Expr, linked: Expr) -> Expr:
        """Return whether a linked pair is in one segment, with a key that is not padding."""
        seen = cu.Variable(cu.select(linked, 1, 0), name="seen")
        with cu.when(cu.all_of(self._masked, seen.value != 0)):
            seen.value = self._key_mask[batch, key]
        with cu.when(cu.all_of(self._packed, seen.value != 0)):
            same = self._segments["query"][batch, query, 0] == self._segments["key"][batch, key, 0]
            seen.value = cu.select(same, 1, 0)
        return seen.value != 0

    def score(self, team: Team, query: Part, key: Part) -> tuple[Expr, Expr]:
        """Return a pair's score, and the slope of the soft cap there."""
        score = cu.Variable(team.dot(query, key) * self.scale, name="score")
        slope = cu.Variable(1.0, name="slope")
        with cu.when(self._cap > 0.0):
            score.value, slope.value = scoring.softcap(score.value, self._cap)
        return score.value, slope.value

    def dropout(self, batch: Expr, head: Expr) -> scoring.Dropout:
        return scoring.Dropout(self._seed, batch * self.by_query[1] + head, self._threshold)

    def kept(self, dropout: scoring.Dropout, query: Expr, key: Expr) -> Expr:
        """Return what dropout multiplies a pair's weight by."""
        factor = cu.Variable(1.0, name="kept")
        with cu.when(dropout.active):
            keeps = dropout.keeps(dropout.query(query), dropout.key(key))
            factor.value = cu.select(keeps, self._keep_factor, 0.0)
        return factor.value

    def keys_and_values(
        self, team: Team, shared: Expr, edges: list[Edge]
    ) -> list[tuple[Edge, Part, Part]]:
        """Load what a query's edges lead to, in head `shared`. A hidden key is never read."""
        seen = [Edge(at, self.sees(team.batch, team.row, at, live)) for at, live in edges]
        return self.gather(team, self.key, self.value, shared, seen)

    def gather(
        self, team: Team, first: Array, second: Array, head: Expr, edges: list[Edge]
    ) -> list[tuple[Edge, Part, Part]]:
        """Load each edge's row of a tensor as wide as the keys, and of one like the values."""
        sources = [(first.at(team.batch, head), self.size)]
        sources += [(second.at(team.batch, head), self.value_size)]
        words = [[team.fetch(rows, at, size, live) for rows, size in sources] for at, live in edges]
        return [
            (edge, unpack(a, self.dtype), unpack(b, self.dtype))
            for edge, (a, b) in zip(edges, words, strict=True)
        ]


def _weight(edge: Edge, score: Expr, reference: Expr) -> Expr:
    weight = scoring.exp2((score - reference) * scoring.LOG2_E)
    return cu.let(cu.select(edge.live, weight, 0.0), "weight")


def _is_on(lse: Expr) -> Expr:
    """An infinite log-sum-exp marks a query that sees nothing, or that is switched off."""
    return cu.call("float32", "fabsf", lse) != math.inf


def forward(name: str, dtype: str, threads: int, edges: int) -> Any:
    """Write `out` and `lse`, with an online softmax over each query's edges."""
    with cu.Definition(name) as kernel:
        problem = _Problem(dtype)
        out = problem.rows("out", problem.by_query, problem.value_size)
        lse = problem.per_query("lse")
        team = Team(kernel, problem.by_query, problem.shift, threads)

        query = team.load(problem.query, problem.size)
        shared = cu.let(cu.div(team.head, problem.group()), "shared")
        dropout = problem.dropout(team.batch, team.head)
        top, total, sums = cu.Variable(_LOWEST), cu.Variable(0.0), zeros("sums")
        with problem.edges(team, team.exists, edges) as step:
            loaded = problem.keys_and_values(team, shared, step)
            scores = [problem.score(team, query, key)[0] for _, key, _ in loaded]
            previous = cu.let(top.value, "previous")
            for (edge, _, _), score in zip(loaded, scores, strict=True):
                top.value = cu.maximum(top.value, cu.select(edge.live, score, _LOWEST))
            decay = scoring.exp2((previous - top.value) * scoring.LOG2_E)
            total.value *= decay
            with cu.unrolled(ELEMENTS) as n:
                sums[n] *= decay
            for (edge, _, value), score in zip(loaded, scores, strict=True):
                weight = _weight(edge, score, top.value)
                total.value += weight
                accumulate(sums, weight * problem.kept(dropout, team.row, edge.position), value)

        inverse = cu.let(cu.select(total.value == 0.0, 0.0, 1.0 / total.value), "inverse")
        team.store(out, problem.value_size, sums, inverse)
        with cu.when(team.leads):
            lse[team.place] = top.value + scoring.log2(total.value) * scoring.LN_2
    return kernel.function


def backward_queries(name: str, dtype: str, threads: int, edges: int) -> Any:
    """Write `grad_query`, and `delta = grad_out . out - grad_lse` for the pass by keys."""
    with cu.Definition(name) as kernel:
        problem = _Problem(dtype)
        grad_out = problem.rows("grad_out", problem.by_query, problem.value_size)
        lse, delta = problem.per_query("lse"), problem.per_query("delta")
        out = problem.rows("out", problem.by_query, problem.value_size)
        given = cu.sizes("lse_batch lse_heads lse_queries")
        grad_lse = cu.tensor("grad_lse", given, "float32")
        grad_query = problem.rows("grad_query", problem.by_query, problem.size)
        team = Team(kernel, problem.by_query, problem.shift, threads)

        query, grad = (
            team.load(problem.query, problem.size),
            team.load(grad_out, problem.value_size),
        )
        own_lse = cu.let(lse[team.place], "own_lse")
        own_delta = cu.Variable(
            team.dot(grad, team.load(out, problem.value_size)), name="own_delta"
        )
        with cu.when(given[0] > 0):
            own_delta.value -= grad_lse[team.place]
        with cu.when(team.leads):
            delta[team.place] = own_delta.value

        shared = cu.let(cu.div(team.head, problem.group()), "shared")
        dropout, sums = problem.dropout(team.batch, team.head), zeros("sums")
        with problem.edges(team, _is_on(own_lse), edges) as step:
            for edge, key, value in problem.keys_and_values(team, shared, step):
                score, slope = problem.score(team, query, key)
                kept = problem.kept(dropout, team.row, edge.position)
                change = (kept * team.dot(grad, value) - own_delta.value) * slope
                weight = _weight(edge, score, own_lse)
                accumulate(sums, cu.select(edge.live, weight * change, 0.0), key)
        team.store(grad_query, problem.size, sums, problem.scale)
    return kernel.function


def backward_keys(name: str, dtype: str, threads: int, edges: int) -> Any:
    """Write `grad_key` and `grad_value`, summed over the query heads that share them."""
    with cu.Definition(name) as kernel:
        problem = _Problem(dtype)
        grad_out = problem.rows("grad_out", problem.by_query, problem.value_size)
        lse, delta = problem.per_query("lse"), problem.per_query("delta")
        grad_key = problem.rows("grad_key", problem.by_key, problem.size)
        grad_value = problem.rows("grad_value", problem.by_key, problem.value_size)
        team = Team(kernel, problem.by_key, problem.shift, threads)

        key = team.load(problem.key, problem.size)
        value = team.load(problem.value, problem.value_size)
        key_sums, value_sums, group = zeros("key_sums"), zeros("value_sums"), problem.group()
        with cu.loop(0, cu.cast(group, "int32"), unroll=1) as member:
            head = cu.let(team.head * group + member, "query_head")
            dropout = problem.dropout(team.batch, head)
            lses, deltas = lse.at(team.batch, head), delta.at(team.batch, head)
            with problem.edges(team, team.exists, edges) as step:
                # A dead edge is at position 0, which exists.
                linked = [(at, cu.all_of(live, _is_on(lses[at]))) for at, live in step]
                seen = [Edge(at, problem.sees(team.batch, at, team.row, on)) for at, on in linked]
                for edge, query, grad in problem.gather(team, problem.query, grad_out, head, seen):
                    score, slope = problem.score(team, query, key)
                    kept = problem.kept(dropout, edge.position, team.row)
                    change = (kept * team.dot(grad, value) - deltas[edge.position]) * slope
                    weight = _weight(edge, score, lses[edge.position])
                    accumulate(key_sums, cu.select(edge.live, weight * change, 0.0), query)
                    accumulate(value_sums, weight * kept, grad)
        team.store(grad_key, problem.size, key_sums, problem.scale)
        team.store(grad_value, problem.value_size, value_sums, 1.0)
    return kernel.function
