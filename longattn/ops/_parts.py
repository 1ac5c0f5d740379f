"""One attention call as kernel launches over disjoint parts of the scores, for any back end.

Parts are merged by their log-sum-exp. Given the merged output and log-sum-exp, each part's
gradients are independent of the others', and simply add up.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from longattn._spec.limits import MAX_LENGTH
from longattn.ops import _backends, _masks
from longattn.ops._backends.interface import AttentionLauncher, Scoring, Traversal, empty_output

_EVERYTHING = Traversal(MAX_LENGTH, MAX_LENGTH)
#: Parts number their tokens differently, so each needs a dropout stream of its own.
_GLOBAL_KEYS_SALT, _GLOBAL_QUERIES_SALT = 0x2545F4914F6CDD1D, 0x5851F42D4C957F2D

Triple = tuple[Tensor, Tensor, Tensor]


class Options(NamedTuple):
    """The operator's arguments after query, key and value. Values in masks are not yet checked."""

    sinks: Tensor | None
    key_mask: Tensor | None
    global_mask: Tensor | None
    query_ids: Tensor | None
    key_ids: Tensor | None
    seed: Tensor | None
    scale: float | None
    softcap: float
    dropout_p: float


def forward(
    query: Tensor, key: Tensor, value: Tensor, traversal: Traversal, options: Options
) -> tuple[Tensor, Tensor]:
    """Return the output and the log-sum-exp."""
    key_mask = options.key_mask
    if options.key_ids is not None or (key_mask is not None and key_mask.dtype != torch.bool):
        key, value, traversal, options = _within_reach(query, key, value, traversal, options)
    if not (query.numel() and key.numel()):
        out = empty_output(query, value.shape[3]).zero_()
        lse = query.new_full(query.shape[:3], -math.inf, dtype=torch.float32)
    elif options.global_mask is None:
        scoring = _scoring(query, options)
        out, lse = _launcher(query, traversal).forward(query, key, value, traversal, scoring)
    else:
        out, lse = _Globals(query, key, value, traversal, options).forward()
    if options.sinks is not None:
        total = torch.logaddexp(lse, options.sinks.float()[:, None])
        out, lse = out.mul_(_share(lse, total)[..., None]), total
    return out, lse


def backward(
    inputs: Triple,
    results: tuple[Tensor, Tensor, Tensor, Tensor | None],
    traversal: Traversal,
    options: Options,
) -> Triple:
    """Return the gradients of query, key and value, given out, lse and their gradients."""
    query, key, value = inputs
    if not (query.numel() and key.numel()):
        grad_query, grad_key, grad_value = (empty_output(x, x.shape[3]).zero_() for x in inputs)
        return grad_query, grad_key, grad_value
    if options.global_mask is not None:
        return _Globals(query, key, value, traversal, options).backward(*results)
    return _backward(inputs, results, traversal, _scoring(query, options))


def sink_gradient(
    sinks: Tensor, out: Tensor, lse: Tensor, grad_out: Tensor, grad_lse: Tensor | None
) -> Tensor:
    """Return the gradient of the sinks, which act as keys whose values are zero."""
    slope = -(out.float() * grad_out).sum(-1)
    if grad_lse is not None:
        slope = slope + grad_lse
    terms = torch.where(lse == -math.inf, 0, _share(sinks.float()[:, None], lse) * slope)
    return _ordered_sum(terms.transpose(0, 1).flatten(1)).to(sinks.dtype)


def _within_reach(
    query: Tensor, key: Tensor, value: Tensor, traversal: Traversal, options: Options
) -> tuple[Tensor, Tensor, Traversal, Options]:
    """Drop the keys that a window cannot reach, so that preparing masks costs the window too."""
    if traversal.adjacency is not None or options.global_mask is not None or options.dropout_p:
        return key, value, traversal, options  # These name keys by their position.
    step = max(traversal.dilation)
    first = max(traversal.q_offset - traversal.left * step, 0)
    reach = slice(first, max(traversal.q_offset + query.shape[2] + traversal.right * step, 0))
    key_mask, key_ids = (
        x if x is None else x[:, reach] for x in (options.key_mask, options.key_ids)
    )
    return (
        key[:, :, reach],
        value[:, :, reach],
        traversal._replace(q_offset=traversal.q_offset - first),
        options._replace(key_mask=key_mask, key_ids=key_ids),
    )


def _ordered_sum(rows: Tensor) -> Tensor:
    """Add up each row. With just one row, torch would split the sum by the thread count."""
    return torch.cat([rows, rows]).sum(1)[: len(rows)]


def _share(part: Tensor, total: Tensor) -> Tensor:
    return (part - total).exp().masked_fill(total == -math.inf, 0)


def _launcher(query: Tensor, traversal: Traversal) -> AttentionLauncher:
    tiled = traversal.adjacency is None or traversal.block_size
    return _backends.launcher(query.device, "tiled" if tiled else "gather")


def _backward(
    inputs: Triple,
    results: tuple[Tensor, Tensor, Tensor, Tensor | None],
    traversal: Traversal,
    scoring: Scoring,
) -> Triple:
    adjacency = traversal.adjacency
    if adjacency is not None and not traversal.block_size:
        # A graph's transposed index stops at the last key that has an edge.
        pointers = adjacency.transposed_pointers
        if missing := inputs[1].shape[2] + 1 - len(pointers):
            pointers = torch.cat([pointers, pointers[-1:].expand(missing)])
            traversal = traversal._replace(
                adjacency=adjacency._replace(transposed_pointers=pointers)
            )
    query, key, value = inputs
    return _launcher(query, traversal).backward(query, key, value, *results, traversal, scoring)


def _scoring(query: Tensor, options: Options) -> Scoring:
    _, key_mask, _, query_ids, key_ids, seed, scale, softcap, dropout_p = options
    return Scoring(
        query.shape[3] ** -0.5 if scale is None else scale,
        softcap,
        None if key_mask is None else _masks.flags("key_mask", key_mask),
        None if query_ids is None or key_ids is None else _masks.segments(query_ids, key_ids),
        dropout_p,
        seed,
    )


class _Chosen:
    """The marked tokens of each sample, filled up to one count with distinct unmarked ones."""

    def __init__(self, marked: Tensor) -> None:
        # A CUDA graph cannot wait for the count, so it makes room for every token.
        capturing = marked.is_cuda and torch.cuda.is_current_stream_capturing()
        self.count = marked.shape[1] if capturing else int(marked.sum(1).max())
        self.positions = marked.sort(descending=True, stable=True).indices[:, : self.count]
        self.real = marked.gather(1, self.positions)

    def of_tokens(self, tokens: Tensor | None) -> Tensor | None:
        """Select from (batch, length)."""
        return None if tokens is None else tokens.gather(1, self.positions)

    def take(self, tensor: Tensor) -> Tensor:
        """Select from (batch, heads, length, ...)."""
        return tensor.gather(2, self._spread(self.positions, tensor))

    def put(self, tensor: Tensor, rows: Tensor) -> None:
        """Overwrite the marked tokens' rows."""
        rows = torch.where(self._spread(self.real, tensor), rows, self.take(tensor))
        tensor.scatter_(2, self._spread(self.positions, tensor), rows)

    def add(self, tensor: Tensor, rows: Tensor) -> None:
        """Add to the marked tokens' rows."""
        self.put(tensor, self.take(tensor) + rows)

    def _spread(self, tokens: Tensor, like: Tensor) -> Tensor:
        batch, heads, _, *size = like.shape
        return tokens.view(batch, 1, self.count, *[1] * len(size)).expand(-1, heads, -1, *size)


class _Globals:
    """Attention with global tokens, in three parts.

    Ordinary queries see ordinary keys through the pattern, and then the global keys. Global
    queries see every key.
    """

    def __init__(
        self, query: Tensor, key: Tensor, value: Tensor, traversal: Traversal, options: Options
    ) -> None:
        assert options.global_mask is not None
        self.query, self.key, self.value = query, key, value
        self.traversal, self.options = traversal, options
        marked = _masks.flags("global_mask", options.global_mask)
        real = torch.ones_like(marked)
        if options.key_mask is not None:
            real = _masks.flags("key_mask", options.key_mask)
        self.is_global_query = marked.narrow(1, traversal.q_offset, query.shape[2])
        self.queries, self.keys = _Chosen(self.is_global_query), _Chosen(marked & real)
        self.ordinary = _scoring(query, options._replace(key_mask=real & ~marked))

    def forward(self) -> tuple[Tensor, Tensor]:
        query, key, value, traversal = self.query, self.key, self.value, self.traversal
        out, lse = _launcher(query, traversal).forward(query, key, value, traversal, self.ordinary)
        dense = _launcher(query, _EVERYTHING)
        if self.keys.count:
            inputs, scoring = self._global_keys()
            more, more_lse = dense.forward(*inputs, _EVERYTHING, scoring)
            total = torch.logaddexp(lse, more_lse)
            share = _share(lse, total)[..., None]
            kept = out.mul_(share) if out.dtype == share.dtype else out * share
            torch.addcmul(kept, more, _share(more_lse, total)[..., None], out=out)
            lse = total
        if self.queries.count:
            inputs, scoring = self._global_queries()
            rows, rows_lse = dense.forward(*inputs, _EVERYTHING, scoring)
            self.queries.put(out, rows)
            self.queries.put(lse, rows_lse)
        return out, lse

    def backward(
        self, out: Tensor, lse: Tensor, grad_out: Tensor, grad_lse: Tensor | None
    ) -> Triple:
        results = out, lse.masked_fill(self.is_global_query[:, None], math.inf), grad_out, grad_lse
        grad_query, grad_key, grad_value = _backward(
            (self.query, self.key, self.value), results, self.traversal, self.ordinary
        )
        if self.keys.count:
            inputs, scoring = self._global_keys()
            more = _backward(inputs, results, _EVERYTHING, scoring)
            grad_query += more[0]
            self.keys.add(grad_key, more[1])
            self.keys.add(grad_value, more[2])
            del more
        if self.queries.count:
            take = self.queries.take
            rows_lse = take(lse).masked_fill(~self.queries.real[:, None], math.inf)
            rows = take(out), rows_lse, take(grad_out), None if grad_lse is None else take(grad_lse)
            inputs, scoring = self._global_queries()
            more = _backward(inputs, rows, _EVERYTHING, scoring)
            self.queries.add(grad_query, more[0])
            grad_key += more[1]
            grad_value += more[2]
        return grad_query, grad_key, grad_value

    def _global_keys(self) -> tuple[Triple, Scoring]:
        key_ids = self.keys.of_tokens(self.options.key_ids)
        options = self._salted(_GLOBAL_KEYS_SALT)._replace(key_mask=self.keys.real, key_ids=key_ids)
        inputs = self.query, self.keys.take(self.key), self.keys.take(self.value)
        return inputs, _scoring(self.query, options)

    def _global_queries(self) -> tuple[Triple, Scoring]:
        query_ids = self.queries.of_tokens(self.options.query_ids)
        options = self._salted(_GLOBAL_QUERIES_SALT)._replace(query_ids=query_ids)
        inputs = self.queries.take(self.query), self.key, self.value
        return inputs, _scoring(self.query, options)

    def _salted(self, salt: int) -> Options:
        seed = self.options.seed
        return self.options._replace(seed=None if seed is None else seed ^ salt)
