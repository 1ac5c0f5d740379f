"""`longattn.attention`: checks its arguments, lowers the pattern to data, calls the operator."""

from typing import Any, Literal, overload

import torch
from torch import Tensor
from torch._C import _is_any_autocast_enabled

from longattn import _checks
from longattn._biases import Alibi, RelativeBias, bias_fields
from longattn._masks import Masks, SegmentIds, split_ids
from longattn.ops._autocast import autocast, is_converted
from longattn.ops._call import Call, Options, new_seed
from longattn.ops._dispatch import DISPATCHED, RECORDED, way_down
from longattn.ops._plans import Kinds, keep, planned
from longattn.ops._tracing import frozen, frozen_float
from longattn.ops.attention import dispatched, run
from longattn.patterns import BlockSparse, Graph, Pattern, Window

__all__ = ["attention"]

_PLANNED = (Window, Graph, BlockSparse)
_Bias = Tensor | Alibi | RelativeBias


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
    segment_ids: SegmentIds | None = ...,
    q_offset: int | Tensor | None = ...,
    bias: _Bias | None = ...,
    masks: Masks | None = ...,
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
    segment_ids: SegmentIds | None = ...,
    q_offset: int | Tensor | None = ...,
    bias: _Bias | None = ...,
    masks: Masks | None = ...,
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
    segment_ids: SegmentIds | None = ...,
    q_offset: int | Tensor | None = ...,
    bias: _Bias | None = ...,
    masks: Masks | None = ...,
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
    segment_ids: SegmentIds | None = None,
    q_offset: int | Tensor | None = None,
    bias: _Bias | None = None,
    masks: Masks | None = None,
    dropout_p: float = 0.0,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, ...]:
    """Compute softmax attention over the keys that a pattern lets each query see.

    Args:
        query: (batch, heads, queries, size), with any strides.
        key: (batch, key_heads, keys, size). Key heads divide query heads.
        value: (batch, key_heads, keys, value_size).
        pattern: A `Window`, `Ranges`, `Select`, `Neighborhood`, `Graph` or `BlockSparse`.
        scale: Multiplies the dot products. The default is `size ** -0.5`.
        key_mask: (batch, keys), bool or 0/1. True is a real token. The others may hold anything.
        global_mask: (batch, keys), bool or 0/1. These tokens see, and are seen by, every token,
            whatever the pattern.
        segment_ids: (batch, keys) integers, or a pair of them for queries and for keys. Tokens
            see only those with the same id.
        q_offset: Query `i` has the key position `i + q_offset`. An integer, or a tensor of them,
            (), (batch,) or (batch, queries). The default is `keys - queries`.
        bias: Added to the scores after the soft cap: an `Alibi`, a `RelativeBias`, or a tensor
            that broadcasts to (batch, heads, queries, keys).
        masks: `key_mask`, `global_mask` and `segment_ids`, prepared once for many calls.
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
    converted = _is_any_autocast_enabled() and isinstance(query, Tensor) and is_converted(query)
    if converted:
        learns = _learns(query, key, value, sinks, bias_fields(bias)[0])
        (query,) = autocast(query)
        # Without autograd, a cache is left whole: the operator converts the part that it reads.
        key, value = autocast(key, value) if learns else (key, value)

    kinds: Kinds = ()
    if global_mask is bias is masks is None and type(pattern) in _PLANNED:
        results, kinds = planned(
            query, key, value, pattern, key_mask, segment_ids, sinks,
            scale, softcap, dropout_p, q_offset, converted, return_lse,
        )  # fmt: skip
        if results:
            return results if return_lse else results[0]

    source, bias_kind, origin = bias_fields(bias)
    inputs, learns = (query, key, value), _learns(query, key, value, sinks, source)
    _, heads, queries, keys = sizes = _checks.inputs(query, key, value, converted)
    if not isinstance(pattern, Pattern):
        raise TypeError(
            "pattern must be a Window, Ranges, Select, Neighborhood, Graph or BlockSparse, got "
            f"{type(pattern).__name__}. Graph.from_dense makes one from a mask."
        )
    offsets, from_end, traced = None, False, isinstance(keys, Tensor)
    if isinstance(q_offset, Tensor) and (q_offset.dim() or not traced):
        if q_offset.dim() < 2 and q_offset.numel() == 1:
            q_offset = q_offset.expand(sizes[0])
        _checks.offsets(q_offset, query)
        offsets, q_offset = q_offset, 0
    if traced:  # Under torch.jit.trace, sizes are tensors, as is any number made from them.
        from_end, q_offset = q_offset is None, frozen(q_offset, "q_offset")
        scale, softcap = frozen_float(scale, "scale"), frozen_float(softcap, "softcap")
    q_offset = _checks.offset(q_offset, queries, keys)
    traversal = pattern._traversal(heads, queries, keys, 0 if from_end else q_offset, query.device)
    if traversal.table is not None or traversal.grid:
        _checks.tables(query, sizes, traversal)

    scale, cap = _checks.scale_and_cap(scale, softcap)
    query_ids = key_ids = prepared = None
    if masks is not None:
        key_mask, global_mask, segment_ids = Masks._unpack(
            masks, key_mask, global_mask, segment_ids
        )
        prepared = masks._prepared_for(queries, q_offset) if offsets is None else None
    if segment_ids is not None:
        query_ids, key_ids = split_ids(segment_ids, query, keys, q_offset, offsets)
    if type(dropout_p) is not float or dropout_p != 0:
        dropout_p = _checks.real("dropout_p", dropout_p, "at least 0 and below 1", 0, 1)

    seed = new_seed(query, dropout_p)
    tensors = sinks, source, key_mask, global_mask, query_ids, key_ids, offsets, seed
    settings = from_end, pattern._causal_globals, bias_kind, origin, not (learns or traced)
    options = Options(*tensors, scale, cap, dropout_p, *settings)
    _checks.companions(query, sizes, q_offset, options)
    way = way_down(*inputs, *tensors, traversal.table, traversal.stops)
    if way == DISPATCHED:
        results = dispatched(inputs, traversal, options)
    else:
        with_lse = return_lse or way == RECORDED
        call = Call(inputs, traversal, options, prepared is not None, bool(kinds), with_lse)
        if kinds:
            keep(pattern._plans, kinds, call)
        results = run(way, call, inputs, tensors, prepared)
    return results if return_lse else results[0]


def _learns(query: Any, key: Any, value: Any, sinks: Any, bias: Any) -> bool:
    """Check that the inputs are tensors, and say whether autograd will want a backward pass."""
    _checks.dense("query", query)
    _checks.dense("key", key)
    _checks.dense("value", value)
    return torch.is_grad_enabled() and (
        query.requires_grad
        or key.requires_grad
        or value.requires_grad
        or getattr(sinks, "requires_grad", False)
        or getattr(bias, "requires_grad", False)
    )
