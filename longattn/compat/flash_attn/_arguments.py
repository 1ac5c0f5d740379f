"""Checks of flash-attn's tensors. Those of values never wait for a GPU."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from longattn import _checks
from longattn._spec.signatures import GRAIN_BYTES

BATCHED, PACKED = ("batch", "length", "heads", "size"), ("total", "heads", "size")
PAGED = ("pages", "page_size", "heads", "size")


def layout(axes: Sequence[str], **tensors: Any) -> None:
    """Check that tensors have these axes. One that is named by a number has that length."""
    for name, tensor in tensors.items():
        _checks.dense(name, tensor)
        pairs = zip(axes, tensor.shape, strict=False)
        if tensor.dim() != len(axes) or any(x.isdigit() and int(x) != n for x, n in pairs):
            raise ValueError(
                f"{name} must have shape ({', '.join(axes)}), got {tuple(tensor.shape)}. "
                "Reshape it."
            )


def together(q: Tensor, k: Tensor, v: Tensor, batched: bool = False) -> None:
    """Check what all layouts ask of queries, keys and values."""
    heads, key_heads = q.shape[-2], k.shape[-2]
    agree = k.shape[:-1] == v.shape[:-1] and q.shape[-1] == k.shape[-1]
    if not agree or not key_heads or heads % key_heads or (batched and q.shape[0] != k.shape[0]):
        raise ValueError(
            "Keys and values must differ only in size, with the queries' batch and size, and heads "
            f"that divide theirs, got {tuple(q.shape)}, {tuple(k.shape)} and {tuple(v.shape)}. "
            "If heads come before the length, use .transpose(-3, -2)."
        )
    if not q.dtype == k.dtype == v.dtype and not torch._C._is_any_autocast_enabled():
        raise TypeError(
            f"Queries, keys and values must have one dtype, got {q.dtype}, {k.dtype} and "
            f"{v.dtype}. Convert them with .to()."
        )


def per_sequence(name: str, tensor: Any, q: Tensor, batch: int) -> Tensor:
    """Return a checked integer for each sequence."""
    _checks.ids(name, tensor, q, "(batch,)", (batch,))
    return tensor.long()


def is_traced() -> bool:
    return torch.compiler.is_compiling() or torch.jit.is_tracing()


def is_readable(tensor: Tensor) -> bool:
    """Say whether Python can have a tensor's values at no cost, and without freezing them."""
    return tensor.is_cpu and not is_traced() and type(tensor) is Tensor


def is_read_in_place(keys: Tensor) -> bool:
    """The CUDA back end copies all of a tensor whose rows are not whole vectors."""
    lanes, (*strides, last) = GRAIN_BYTES // keys.element_size(), keys.stride()
    return keys.is_cpu or (last == 1 and all(n % lanes == 0 for n in (*strides, keys.shape[-1])))


def require(holds: Tensor, rule: str, values: Tensor) -> None:
    """Raise unless a rule holds for all the values. A GPU or a compiled graph asserts it."""
    if not is_readable(holds):
        torch._assert_async(holds.all(), rule)
    elif not holds.all():
        place = (~holds).nonzero()[0].tolist()
        raise ValueError(f"{rule}, got {values[tuple(place)].item()} at {place}.")


def without_autocast(like: Tensor) -> contextlib.AbstractContextManager[Any]:
    """Autocast would convert a whole cache at each step."""
    if torch._C._is_any_autocast_enabled():
        return torch.autocast(like.device.type, enabled=False)
    return contextlib.nullcontext()
