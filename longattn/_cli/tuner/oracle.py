"""Attention and its gradients in float64, a few queries at a time, in memory linear in length."""

import torch
from torch import Tensor

from longattn.ops._backends.interface import Traversal
from longattn.patterns._runs import Runs, distinct_heads, runs, spread

_QUERIES_AT_ONCE = 64


def attention(
    query: Tensor, key: Tensor, value: Tensor, grad_out: Tensor | None, traversal: Traversal
) -> list[Tensor]:
    """Return the output and log-sum-exp, and with `grad_out` the three gradients too."""
    _, heads, queries, _ = query.shape
    out = torch.zeros(*query.shape[:3], value.shape[3], dtype=torch.float64)
    lse = torch.full(query.shape[:3], -torch.inf, dtype=torch.float64)
    inputs = (query, key, value)
    grads = [] if grad_out is None else [torch.zeros(t.shape, dtype=torch.float64) for t in inputs]
    distinct = distinct_heads(traversal, queries)
    for start in range(0, queries, _QUERIES_AT_ONCE):
        part = range(start, min(start + _QUERIES_AT_ONCE, queries))
        for head in range(heads):
            group, member = divmod(head, heads // distinct)
            if not member:
                rows, columns, mask = _compact(runs(traversal, group, part, queries, key.shape[2]))
            shared = head * key.shape[1] // heads
            places = [(slice(None), head, rows), *[(slice(None), shared, columns)] * 2]
            parts = [t[at].double().requires_grad_() for t, at in zip(inputs, places, strict=True)]
            result, total = _dense(mask, *parts)
            out[places[0]], lse[places[0]] = result.detach(), total.detach()
            if grad_out is not None:
                pieces = torch.autograd.grad(result, parts, grad_out[places[0]].double())
                for grad, at, piece in zip(grads, places, pieces, strict=True):
                    grad[at] += piece
    return [out, lse, *grads]


def _compact(found: Runs) -> tuple[Tensor, Tensor, Tensor]:
    """Return the queries that see a key, the keys that are seen, and the mask between them."""
    run, offset = spread(found.size)
    rows, row = found.query.unique(return_inverse=True)
    columns, column = (found.first[run] + offset * found.step).unique(return_inverse=True)
    mask = torch.zeros(len(rows), len(columns), dtype=torch.bool)
    mask[row[run], column] = True
    return rows, columns, mask


def _dense(mask: Tensor, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    scores = (query @ key.mT * query.shape[-1] ** -0.5).masked_fill(~mask, -torch.inf)
    return scores.softmax(-1) @ value, scores.logsumexp(-1)
