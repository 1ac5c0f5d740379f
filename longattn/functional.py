"""`longattn.attention`: checks its arguments, lowers the pattern to data, calls the operator."""

from typing import Literal, overload

import torch
from torch import Tensor

from longattn import _checks
from longattn.ops import attention as _ways
from longattn.ops._autocast import autocast, is_converted
from longattn.ops._call import Options
from longattn.ops._tracing import frozen, frozen_float
from longattn.patterns import Pattern, Window

__all__ = ["attention"]

_FLOAT32 = torch.finfo(torch.float32)
_SegmentIds = Tensor | tuple[Tensor, Tensor]


@overload
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    pattern: Pattern,
    *,
    scale: float | None = ...,
    key_mask: Tensor | None = ...,
    global_mask: Tensor | None = ...,
    segment_ids: _SegmentIds | None = ...,
    q_offset: int | None = ...,
    dropout_p: float = ...,
    softcap: float | None = ...,
    sinks: Tensor | None = ...,
    return_lse: Literal[False] = ...,
) -> Tensor: ...
@overload
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    pattern: Pattern,
    *,
    scale: float | None = ...,
    key_mask: Tensor | None = ...,
    global_mask: Tensor | None = ...,
    segment_ids: _SegmentIds | None = ...,
    q_offset: int | None = ...,
    dropout_p: float = ...,
    softcap: float | None = ...,
    sinks: Tensor | None = ...,
    return_lse: Literal[True],
) -> tuple[Tensor, Tensor]: ...
@overload
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    pattern: Pattern,
    *,
    scale: float | None = ...,
    key_mask: Tensor | None = ...,
    global_mask: Tensor | None = ...,
    segment_ids: _SegmentIds | None = ...,
    q_offset: int | None = ...,
    dropout_p: float = ...,
    softcap: float | None = ...,
    sinks: Tensor | None = ...,
    return_lse: bool,
) -> Tensor | tuple[Tensor, Tensor]: ...
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    pattern: Pattern,
    *,
    scale: float | None = None,
    key_mask: Tensor | None = None,
    global_mask: Tensor | None = None,
    segment_ids: _SegmentIds | None = None,
    q_offset: int | None = None,
    dropout_p: float = 0.0,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Compute softmax attention over the keys that a pattern lets each query see.

    Args:
        query: (batch, heads, queries, size), with any strides.
        key: (batch, key_heads, keys, size). Key heads divide query heads.
        value: (batch, key_heads, keys, value_size).
        pattern: A `Window`, `Graph` or `BlockSparse`.
        scale: Multiplies the dot products. The default is `size ** -0.5`.
        key_mask: (batch, keys), bool or 0/1. True is a real token. The others may hold anything.
        global_mask: (batch, keys), bool or 0/1. These tokens see, and are seen by, every token,
            whatever the pattern.
        segment_ids: (batch, keys) integers, or a pair of them for queries and for keys. Tokens
            see only those with the same id.
        q_offset: The key position of query 0. The default is `keys - queries`.
        dropout_p: The chance that a weight is dropped after the softmax. Follows torch's seed.
        softcap: Turns a score s into `softcap * tanh(s / softcap)`.
        sinks: (heads,) logits that join each softmax's denominator and have no value.
        return_lse: Also return the differentiable log-sum-exp, float32 (batch, heads, queries).

    Returns:
        (batch, heads, queries, value_size). A query that sees no key gives zeros.

    >>> import longattn
    >>> x = torch.randn(1, 2, 100, 16)
    >>> torch.equal(longattn.attention(x, x, x, longattn.Window(0, 0)), x)
    True
    """
    plan = None
    if key_mask is global_mask is segment_ids is sinks is None and type(pattern) is Window:
        numbers = scale, softcap, dropout_p
        plan, results = _ways.planned((query, key, value), pattern._band, q_offset, numbers)
        if results is not None:
            return results if return_lse else results[0]

    _checks.dense("query", query)
    _checks.dense("key", key)
    _checks.dense("value", value)
    converted = torch._C._is_any_autocast_enabled() and is_converted(query)
    if converted:
        (query,) = autocast(query)
        # Without autograd, a cache is left whole: the operator converts the part that it reads.
        if torch.is_grad_enabled() and any(
            getattr(x, "requires_grad", False) for x in (query, key, value, sinks)
        ):
            key, value = autocast(key, value)
    _, heads, queries, keys = sizes = _checks.inputs(query, key, value, converted)
    if not isinstance(pattern, Pattern):
        raise TypeError(
            f"pattern must be a Window, Graph or BlockSparse, got {type(pattern).__name__}. "
            "Graph.from_dense makes one from a mask."
        )
    from_end = False
    if isinstance(keys, Tensor):  # Under torch.jit.trace, as is any number made from sizes.
        from_end, q_offset = q_offset is None, frozen(q_offset, "q_offset")
        scale, softcap = frozen_float(scale, "scale"), frozen_float(softcap, "softcap")
    q_offset = keys - queries if q_offset is None else _checks.offset(q_offset, queries, keys)
    traversal = pattern._traversal(heads, queries, keys, 0 if from_end else q_offset, query.device)

    if scale is not None:
        scale = _checks.real("scale", scale, "finite", _FLOAT32.min)
    cap = 0.0 if softcap is None else _checks.real("softcap", softcap, "positive", _FLOAT32.tiny)
    _checks.companions(query, sizes, q_offset, sinks, key_mask, global_mask)
    query_ids = key_ids = seed = None
    if segment_ids is not None:
        query_ids, key_ids = _split_ids(segment_ids, query, keys, q_offset)
    if type(dropout_p) is not float or dropout_p != 0:
        dropout_p = _checks.real("dropout_p", dropout_p, "at least 0 and below 1", 0, 1)
        if dropout_p > 0:
            seed = torch.randint(2**63 - 1, (1,), device=query.device)

    tensors = sinks, key_mask, global_mask, query_ids, key_ids, seed
    options = Options(*tensors, scale, cap, dropout_p, from_end, pattern._causal_globals)
    out, lse = _ways.attention((query, key, value), traversal, options, plan)
    return (out, lse) if return_lse else out


def _split_ids(ids: _SegmentIds, query: Tensor, keys: int, q_offset: int) -> tuple[Tensor, Tensor]:
    batch, _, queries, _ = query.shape
    if isinstance(ids, tuple) and len(ids) == 2:
        _checks.ids("segment_ids[0]", ids[0], query, "(batch, queries)", (batch, queries))
        _checks.ids("segment_ids[1]", ids[1], query, "(batch, keys)", (batch, keys))
        return ids
    _checks.ids("segment_ids", ids, query, "(batch, keys)", (batch, keys))
    _checks.queries_among_keys("segment_ids", q_offset, queries, keys)
    return ids.narrow(1, q_offset, queries), ids
