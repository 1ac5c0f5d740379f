"""Keeps a `Call` that has passed all checks, for the next one that differs in values alone."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from longattn._spec.limits import MAX_LENGTH
from longattn.ops._call import Call, new_seed
from longattn.ops._dispatch import DIRECT, DISPATCHED, way_down
from longattn.ops.attention import run

_NUMBERS = {int, float, type(None)}
_MOST_PLANS = 256

#: All that the checks and a `Call` read of the arguments. A second kind leaves out the length.
Kinds = tuple[Hashable, ...]


def planned(
    query: Any, key: Any, value: Any, pattern: Any, key_mask: Any, ids: Any, sinks: Any,
    scale: Any, softcap: Any, dropout_p: Any, q_offset: Any, converted: bool, return_lse: bool,
) -> tuple[tuple[Tensor, ...] | None, Kinds]:  # fmt: skip
    """Return the results if there is a plan, and otherwise the kinds under which to `keep` one."""
    bare = key_mask is ids is sinks is None
    way = way_down(query, key, value) if bare else way_down(query, key, value, key_mask, ids, sinks)
    if way == DISPATCHED or query is None or key is None or value is None:
        return None, ()
    numbers = None
    if not (scale is softcap is q_offset is None and type(dropout_p) is float):
        types = type(scale), type(softcap), type(dropout_p), type(q_offset)
        if not _NUMBERS.issuperset(types):
            return None, ()
        numbers = scale, softcap, q_offset, types
    if key_mask is not None and key_mask.requires_grad:  # Then `way` would mean two things.
        return None, ()
    try:
        options = None if bare else (_of_option(key_mask), _of_option(ids), _of_option(sinks))
        on_cpu = query.is_cpu and key.is_cpu and value.is_cpu
        kind: Any = (
            way, not return_lse, pattern._band, converted, dropout_p, numbers,
            query.shape, query.stride(), query.dtype, key.dtype, value.dtype,
            on_cpu or (query.device, key.device, value.device),
            key.shape, key.stride(), value.shape, value.stride(), options,
        )  # fmt: skip
    except RuntimeError:  # A nested tensor has no shape. The checks will say so.
        return None, ()
    inputs, call, loose = (query, key, value), pattern._plans.get(kind), None
    if call is None:
        if way != DIRECT or not pattern._band or q_offset is not None or ids is not None:
            return None, (kind,)
        loose = _for_any_length(kind)
        if (call := pattern._plans.get(loose)) is None:
            return None, (kind, loose) if loose else (kind,)
    tensors: tuple[Any, ...] = ()
    if options or dropout_p:
        own = None if ids is None else ids.narrow(1, call.traversal.q_offset, query.shape[2])
        tensors = sinks, None, key_mask, None, own, ids, None, new_seed(query, dropout_p)
    if loose:
        return call.forward_grown(inputs, call.given(tensors) if tensors else {}), ()
    return run(way, call, inputs, tensors) if way or tensors else call.forward(inputs), ()


def _of_option(tensor: Tensor | None) -> Hashable:
    """Strides do not count, as kernels get these contiguous."""
    return None if tensor is None else (tensor.shape, tensor.dtype, tensor.is_cpu or tensor.device)


def _for_any_length(kind: Any) -> Hashable:
    """Return what stays as a cache grows, or None if the lengths are wrong."""
    *same, key, key_strides, value, value_strides, options = kind
    mask, _, sinks = options or (None,) * 3
    if len(key) != 4 or len(value) != 4 or not 0 < key[2] == value[2] <= MAX_LENGTH:
        return None
    if mask:
        if mask[:2] != ((key[0], key[2]), torch.bool):
            return None
        mask = mask[1:]
    sizes = key[0], key[1], key[3], value[0], value[1], value[3]
    return *same, sizes, key_strides[3], value_strides[3], mask, sinks


def keep(plans: dict[Hashable, Call], kinds: Kinds, call: Call) -> None:
    if len(plans) >= _MOST_PLANS:
        plans.clear()
    plans.update(dict.fromkeys(kinds if call.grows else kinds[:1], call))
