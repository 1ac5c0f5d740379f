"""Inputs in flash-attn's layouts, and dense attention on one sequence at a time."""

import itertools
import math

import torch

NAN = math.nan


def dense(sequence, q, k, v, options):
    """Take (length, heads, size), and return the output and the (heads, queries) log-sum-exp."""
    k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scale = options.get("softmax_scale", q.shape[2] ** -0.5)
    scores = torch.einsum("qhd,khd->hqk", q.double(), k) * scale
    if cap := options.get("softcap"):
        scores = cap * (scores / cap).tanh()
    ahead = torch.arange(len(k)) - torch.arange(len(k) - len(q), len(k))[:, None]
    if (slopes := options.get("alibi_slopes")) is not None:
        slopes = slopes[sequence] if slopes.dim() == 2 else slopes
        scores = scores - slopes[:, None, None] * ahead.abs()
    left, right = (math.inf if x < 0 else x for x in options.get("window_size", (-1, -1)))
    seen = (ahead >= -left) & (ahead <= (0 if options.get("causal") else right))
    scores = scores.masked_fill(~seen, -1e30)
    out = torch.einsum("hqk,khd->qhd", scores.softmax(2) * seen, v)
    return out, scores.logsumexp(2).masked_fill(~seen.any(1), math.inf)


def dense_packed(q, k, v, cu_q, cu_k, options):
    bounds = zip(*(itertools.pairwise(x.tolist()) for x in (cu_q, cu_k)), strict=True)
    each = [dense(n, q[a:b], k[c:d], v[c:d], options) for n, ((a, b), (c, d)) in enumerate(bounds)]
    return torch.cat([x[0] for x in each]), torch.cat([x[1] for x in each], 1)


def on(device, values):
    if isinstance(values, dict):
        return dict(zip(values, on(device, values.values()), strict=True))
    return [x.detach().to(device, copy=True) if torch.is_tensor(x) else x for x in values]


def close(got, wanted, bound=2e-5):
    got, wanted = ([x.detach().cpu().double() for x in each] for each in (got, wanted))
    torch.testing.assert_close(got, wanted, atol=bound, rtol=bound, equal_nan=True)


def with_gradients(results, inputs):
    slope = torch.randn(results[0].shape, generator=torch.Generator().manual_seed(1))
    return (*results[:2], *torch.autograd.grad(results[0], inputs, slope.to(results[0])))


def learning(tensors):
    return [x.requires_grad_() for x in tensors]


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def packed(queries=(19, 1, 30), keys=(7, 40, 30)):
    inputs = [torch.randn(sum(n), heads, 16) for n, heads in ((queries, 4), (keys, 2), (keys, 2))]
    return inputs, [ints(0, *itertools.accumulate(x)) for x in (queries, keys)]


def stored(kind, sequences):
    """Return a cache that holds (3, 48, 2, heads, size) keys and values, and how to find them."""
    if "pages" not in kind:
        rows = ints(4, 0, 2) if kind == "rows" else ints(0, 1, 2)
        cache = torch.full((5, *sequences.shape[1:]), NAN).to(sequences)
        cache[rows] = sequences
        return cache.unbind(2), {"cache_batch_idx": rows} if kind == "rows" else {}
    table, cache = torch.randperm(11)[:9].view(3, 3), torch.full((11, 16, 2, 2, 16), NAN)
    cache = cache.to(sequences)
    cache[table] = sequences.unflatten(1, (3, 16))
    keys, values = cache.unbind(2)
    if kind == "pages-heads-first":
        keys, values = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in (keys, values))
    if kind == "pages-unalike":
        keys, values = keys.contiguous(), values.transpose(0, 1).contiguous().transpose(0, 1)
    return (keys, values), {"block_table": table.int()}
