"""Attention along the edges of a graph: forward, and backward by queries and by keys.

The backward pass by keys walks the transposed index, so no result is summed with atomics.
`threads` is the size of a block, and `edges` how many edges a team has in flight.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from longattn._spec.signatures import attention as signatures
from longattn.compiler import scoring
from longattn.compiler.cuda import primitives as cu
from longattn.compiler.cuda.primitives import Expr
from longattn.compiler.isa import scalars
from longattn.compiler.kernels.gather.cuda.teams import (
    ELEMENTS,
    Edge,
    Part,
    Team,
    accumulate,
    zeros,
)
from longattn.compiler.scoring import Scoring


def forward(name: str, dtype: str, threads: int, edges: int) -> Any:
    """Write `out` and `lse`, with an online softmax over each query's edges."""
    with cu.Definition(name) as kernel:
        a = kernel.declare(signatures.GATHER_FORWARD, dtype)
        kernel.require(a.suspend == 0, "only tiled attention can be suspended")
        s = Scoring(a, scalars)
        team = Team(kernel, a, a.query, threads)

        query, dropout, sums = team.load(a.query), s.dropout(team.batch, team.head), zeros("sums")
        top, total = (cu.Variable(x) for x in s.start(team.place))
        for n, column in enumerate(team.cells(dtype)):
            with cu.when(cu.all_of(s.resumes, column < a.value_size)):
                sums[n] = a.carried_sums[(*team.place, column)]
        with _keys_of(s, team, team.exists, edges) as loaded:
            scores = [
                cu.let(cu.select(edge.live, s.score(team.dot(query, key))[0], -math.inf), "score")
                for edge, (key, _) in loaded
            ]
            previous = cu.let(top.value, "previous")
            for score in scores:
                top.value = cu.maximum(top.value, score)
            decay = scoring.decay(scalars, previous, top.value)
            total.value *= decay
            with cu.unrolled(ELEMENTS) as n:
                sums[n] *= decay
            for (edge, (_, value)), score in zip(loaded, scores, strict=True):
                weight = scoring.weight(scalars, score, top.value)
                total.value += weight
                accumulate(sums, weight * s.kept(dropout, team.row, edge.position), value)

        factor, lse = s.finish(top.value, total.value)
        team.store(a.out, sums, factor)
        with cu.when(team.leads):
            a.lse[team.place] = lse
    return kernel.function


def backward_queries(name: str, dtype: str, threads: int, edges: int) -> Any:
    """Write `grad_query`, and `delta` for the pass by keys."""
    with cu.Definition(name) as kernel:
        a = kernel.declare(signatures.CUDA_GATHER_BACKWARD_QUERIES, dtype)
        s = Scoring(a, scalars)
        team = Team(kernel, a, a.query, threads)

        query, grad, lse = team.load(a.query), team.load(a.grad_out), cu.let(a.lse[team.place])
        delta = scoring.delta(a, team.place, team.dot(grad, team.load(a.out)))
        with cu.when(team.leads):
            a.delta[team.place] = delta
        dropout, sums = s.dropout(team.batch, team.head), zeros("sums")
        with _keys_of(s, team, cu.negate(scoring.is_off(lse)), edges) as loaded:
            for edge, (key, value) in loaded:
                products = team.dot(query, key), team.dot(grad, value)
                kept = s.kept(dropout, team.row, edge.position)
                accumulate(sums, _differentiate(s, edge, products, kept, lse, delta)[1], key)
        team.store(a.grad_query, sums, a.scale)
    return kernel.function


def backward_keys(name: str, dtype: str, threads: int, edges: int) -> Any:
    """Write `grad_key` and `grad_value`, summed over the query heads that share them."""
    with cu.Definition(name) as kernel:
        a = kernel.declare(signatures.CUDA_GATHER_BACKWARD_KEYS, dtype)
        s = Scoring(a, scalars)
        team = Team(kernel, a, a.key, threads)

        own = [Edge(team.row, team.exists)]
        ((key, value),) = team.gather(s.key_rows(team.batch, team.head), own)
        key_sums, value_sums = zeros("key_sums"), zeros("value_sums")
        with cu.loop(0, s.group, unroll=1) as member:
            where = team.batch, cu.let(team.head * s.group + member, "query_head")
            dropout, lses, deltas = s.dropout(*where), a.lse.at(*where), a.delta.at(*where)
            with team.edges(
                a.transposed_pointers, a.transposed_indices, team.exists, edges
            ) as step:
                # A dead edge is at position 0, which exists.
                on = [(i, cu.all_of(live, cu.negate(scoring.is_off(lses[i])))) for i, live in step]
                seen = [Edge(i, s.allows(team.batch, i, team.row, live)) for i, live in on]
                parts = team.gather([a.query.at(*where), a.grad_out.at(*where)], seen)
                for edge, (query, grad) in zip(seen, parts, strict=True):
                    products, i = (team.dot(query, key), team.dot(grad, value)), edge.position
                    kept = s.kept(dropout, i, team.row)
                    weight, change = _differentiate(s, edge, products, kept, lses[i], deltas[i])
                    accumulate(key_sums, change, query)
                    accumulate(value_sums, weight, grad)
        team.store(a.grad_key, key_sums, a.scale)
        team.store(a.grad_value, value_sums, 1.0)
    return kernel.function


@contextmanager
def _keys_of(
    s: Scoring, team: Team, wanted: Expr, count: int
) -> Iterator[list[tuple[Edge, list[Part]]]]:
    """Loop over a query's edges with their keys and values. A hidden key is never read."""
    rows = s.key_rows(team.batch, cu.div(team.head, s.group))
    with team.edges(s.a.pointers, s.a.indices, wanted, count) as step:
        seen = [Edge(j, s.allows(team.batch, team.row, j, live)) for j, live in step]
        yield list(zip(seen, team.gather(rows, seen), strict=True))


def _differentiate(
    s: Scoring, edge: Edge, products: tuple[Expr, Expr], kept: Expr, lse: Expr, delta: Expr
) -> tuple[Expr, Expr]:
    """Turn `query . key` and `grad_out . value` into a dropped weight and a score's gradient."""
    (score, slope), kept = s.score(products[0]), cu.let(kept * s.a.boost, "kept")
    weight = scoring.final_weight(scalars, score, lse)
    change = scoring.score_gradient(weight, products[1] * kept, delta) * slope
    return cu.select(edge.live, weight * kept, 0.0), cu.select(edge.live, change, 0.0)
