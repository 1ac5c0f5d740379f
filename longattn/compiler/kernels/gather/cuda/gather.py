"""Attention along the edges of a graph: forward, and backward by queries and by keys.

The backward pass by keys walks the transposed index, so no result is summed with atomics.
Among the `sizes`, `threads` is that of a block, and `edges` how many a team has in flight.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from longattn._spec.signatures import attention as signatures
from longattn.compiler import ir, scoring
from longattn.compiler.cuda import primitives as cu
from longattn.compiler.cuda.primitives import Expr
from longattn.compiler.ir import Declared
from longattn.compiler.isa import scalars
from longattn.compiler.kernels.gather.cuda.teams import Edge, Part, Team, accumulate
from longattn.compiler.scoring import Bias, Scoring

_Query = tuple[Expr, Expr, Expr]  # Its batch, head and index.


@cu.generator(signatures.CUDA_GATHER_FORWARD)
def forward(kernel: cu.Definition, a: Declared, **sizes: int) -> None:
    """Write `out` and `lse`, with an online softmax over each query's edges."""
    kernel.require(a.suspend == 0, "only tiled attention can be suspended")
    s = Scoring(a, scalars)
    team = Team(kernel, s, a.query, **sizes)

    query, dropout = team.load(a.query), s.dropout(team.batch, team.head)
    sums = team.zeros("sums")
    top, total = (cu.Variable(x) for x in s.start(team.place))
    for n, column in enumerate(team.cells(a.dtype)):
        with cu.when(s.resumes, column < a.value_size):
            sums[n] = a.carried_sums[(*team.place, column)]
    with _keys_of(s, team, team.exists) as loaded:
        scores = []
        for (j, live), (key, _) in loaded:
            score, _ = _score(s, team.dot(query, key), team.place, j)
            scores.append(cu.let(cu.select(live, score, -math.inf)))
        previous = cu.let(top.value, "previous")
        for score in scores:
            top.value = cu.maximum(top.value, score)
        decay = scoring.decay(scalars, previous, top.value)
        total.value *= decay
        with cu.unrolled(team.elements) as n:
            sums[n] *= decay
        for (edge, (_, value)), score in zip(loaded, scores, strict=True):
            weight = scoring.weight(scalars, score, top.value)
            total.value += weight
            accumulate(sums, weight * s.kept(dropout, team.row, edge.position), value)

    factor, lse = s.finish(top.value, total.value)
    team.store(a.out, sums, factor)
    with cu.when(team.leads):
        a.lse[team.place] = lse


@cu.generator(signatures.CUDA_GATHER_BACKWARD_QUERIES)
def backward_queries(kernel: cu.Definition, a: Declared, **sizes: int) -> None:
    """Write `grad_query`, and `delta` for the pass by keys. A `grad_bias` limits it to a wave."""
    s = Scoring(a, scalars)
    team = Team(kernel, s, a.query, **sizes)
    place, biased = cu.let(team.row - a.first_query), ir.given(a.grad_bias)
    team.restrict(cu.any_of(cu.negate(biased), cu.all_of(place >= 0, place < a.bias_rows)))

    query, grad, lse = team.load(a.query), team.load(a.grad_out), cu.let(a.lse[team.place])
    delta = scoring.delta(a, team.place, team.dot(grad, team.load(a.out)))
    with cu.when(team.leads):
        a.delta[team.place] = delta
    dropout, sums = s.dropout(team.batch, team.head), team.zeros("sums")
    with _keys_of(s, team, cu.negate(scoring.is_off(lse))) as loaded:
        for edge, (key, value) in loaded:
            products = team.dot(query, key), team.dot(grad, value)
            j, known = edge.position, (lse, delta, s.kept(dropout, team.row, edge.position))
            _, change, slope = _differentiate(s, (team.place, j), edge.live, products, *known)
            accumulate(sums, change * slope, key)
            with cu.when(biased, team.leads, edge.live):
                bias = Bias(s, team.place)
                cell = team.batch, team.head, place, bias.index(j)
                a.grad_bias[cell] += change * bias.factor(j)
    team.store(a.grad_query, sums, a.scale)


@cu.generator(signatures.CUDA_GATHER_BACKWARD_KEYS)
def backward_keys(kernel: cu.Definition, a: Declared, **sizes: int) -> None:
    """Write `grad_key` and `grad_value`, summed over the query heads that share them."""
    s = Scoring(a, scalars)
    team = Team(kernel, s, a.key, **sizes)

    own = [Edge(team.row, team.exists)]
    ((key, value),) = team.gather(s.key_rows(team.batch, team.head), own)
    key_sums, value_sums = team.zeros("key_sums"), team.zeros("value_sums")
    with cu.loop(0, s.group, unroll=1) as member:
        where = team.batch, cu.let(team.head * s.group + member, "query_head")
        dropout, lses, deltas = s.dropout(*where), a.lse.at(*where), a.delta.at(*where)
        lists = a.transposed_lists, a.transposed_indices
        blocks = a.listed_size, a.block_size, a.queries
        with team.edges(*lists, where[1], blocks, team.exists) as step:
            # A dead edge is at position 0, which exists.
            on = [(i, cu.all_of(live, cu.negate(scoring.is_off(lses[i])))) for i, live in step]
            seen = [Edge(i, s.allows((*where, i), team.row, live)) for i, live in on]
            parts = team.gather([a.query.at(*where), a.grad_out.at(*where)], seen)
            for edge, (query, grad) in zip(seen, parts, strict=True):
                products, i = (team.dot(query, key), team.dot(grad, value)), edge.position
                known = lses[i], deltas[i], s.kept(dropout, i, team.row)
                pair = (*where, i), team.row
                weight, change, slope = _differentiate(s, pair, edge.live, products, *known)
                accumulate(key_sums, change * slope, query)
                accumulate(value_sums, weight, grad)
    team.store(a.grad_key, key_sums, a.scale)
    team.store(a.grad_value, value_sums, 1.0)


@contextmanager
def _keys_of(s: Scoring, team: Team, wanted: Expr) -> Iterator[list[tuple[Edge, list[Part]]]]:
    """Loop over a query's edges with their keys and values. A hidden key is never read."""
    rows = s.key_rows(team.batch, cu.div(team.head, s.group))
    blocks = s.a.block_size, s.a.listed_size, s.a.keys
    with team.edges(s.a.lists, s.a.indices, team.head, blocks, wanted) as step:
        seen = [Edge(j, s.allows(team.place, j, live)) for j, live in step]
        yield list(zip(seen, team.gather(rows, seen), strict=True))


def _score(s: Scoring, product: Expr, query: _Query, key: Expr) -> tuple[Expr, Expr]:
    return s.score(product, lambda: Bias(s, query).of(key))


def _differentiate(
    s: Scoring,
    pair: tuple[_Query, Expr],
    live: Expr,
    products: tuple[Expr, Expr],
    lse: Expr,
    delta: Expr,
    kept: Expr,
) -> tuple[Expr, ...]:
    """From `query . key` and `grad_out . value`: a kept weight, a score's gradient and slope."""
    (score, slope), kept = _score(s, products[0], *pair), cu.let(kept * s.a.boost, "kept")
    results = *scoring.differentiate(scalars, score, products[1], lse, delta, kept), slope
    return tuple(cu.let(cu.select(live, x, 0.0)) for x in results)
