"""Products over a band of diagonals."""

import math
from collections.abc import Sequence
from numbers import Integral

import torch
from torch import Tensor

from longattn._spec.limits import MAX_LENGTH
from longattn.compat._operands import INDEX_DTYPES, check_layout, operands, padded_product
from longattn.ops._dispatch import DISPATCHED, way_down
from longattn.ops._sharding import beside
from longattn.ops._tracing import frozen, recheck
from longattn.ops.slots import SCORES, check_dilations, dilations, empty_band_slots, slot_product

Dilation = int | Sequence[int] | Tensor


def diagonaled_mm(
    t1: Tensor,
    t2: Tensor,
    w: int,
    d: Dilation,
    is_t1_diagonaled: bool = False,
    padding: float = 0,
    autoregressive: bool = False,
) -> Tensor:
    """Return a band of `t1 @ t2.T`, or multiply such a band by `t2`.

    Slot `s` of row `i` stands for row `i + d * (s - w)` of `t2`. There are `2 * w + 1` slots, or
    `w + 1` if `autoregressive`.

    Args:
        t1: (batch, length, heads, size), or (batch, length, heads, slots) if `is_t1_diagonaled`.
        t2: (batch, length, heads, size).
        w: The number of slots before a row's own.
        d: The dilation: an int, or one for each head.
        padding: A slot beyond either end scores `padding * size`. If `is_t1_diagonaled`, each
            such slot adds `padding` to every channel of its row, and its weight is not read.

    Returns:
        (batch, length, heads, slots), or (batch, length, heads, size) if `is_t1_diagonaled`.
    """
    w = checked_window(w)
    slots = w + 1 if autoregressive else 2 * w + 1
    t1, t2 = operands(t1, t2, slots if is_t1_diagonaled else None)
    dilation = _dilation_tensor(d, heads=t1.shape[2])
    return padded_product(t1, t2, dilation, w, slots, is_t1_diagonaled, padding)


def mask_invalid_locations(input_tensor: Tensor, w: int, d: Dilation, autoregressive: bool) -> None:
    """Write -inf, in place, to the slots of `diagonaled_mm` scores that lie beyond either end."""
    w = checked_window(w)
    check_layout("input_tensor", input_tensor)
    _, length, heads, slots = input_tensor.shape
    expected = w + 1 if autoregressive else 2 * w + 1
    if slots != expected:
        raise ValueError(
            f"input_tensor must have {expected} slots for w={w} and "
            f"autoregressive={autoregressive}, got {slots}. Pass what diagonaled_mm was given."
        )
    dilation = _dilation_tensor(d, heads)
    if torch.jit.is_tracing():  # It would fix the length, and it cannot record a device.
        recheck(slots == expected, f"input_tensor must have {expected} slots")
        nothing = input_tensor.detach()[..., :0]  # Its scores are 0, and its empty slots hold 1.
        marks = slot_product(nothing, nothing, SCORES, dilation, w, expected, length, 1.0)
        input_tensor.masked_fill_(marks.bool(), -math.inf)
        return
    outside = empty_band_slots(dilation, length, w, slots, input_tensor.device)
    if way_down(input_tensor, dilation) == DISPATCHED:  # A tracer does not know the dilations.
        input_tensor.masked_fill_(beside(input_tensor, outside), -math.inf)
        return
    # Only rows near the ends have such slots.
    reach = min(w * max(dilations(dilation), default=1), length)
    ends = [slice(0, reach), slice(max(reach, length - reach), length)]
    for rows in ends[: 1 if autoregressive else 2]:
        input_tensor[:, rows].masked_fill_(outside[rows], -math.inf)


def checked_window(w: int, name: str = "w", least: int = 0) -> int:
    """Return a one-sided window as an int."""
    w = frozen(w, name) if torch.jit.is_tracing() else w  # It may come from a shape.
    if isinstance(w, bool) or not isinstance(w, Integral):
        raise TypeError(f"{name} must be an int, got {w!r}. Pass the keys on each side of a query.")
    if not least <= w <= MAX_LENGTH // 2:
        raise ValueError(
            f"{name} must be from {least} to {MAX_LENGTH // 2}, got {w}. "
            "Pass the keys on each side of a query."
        )
    return int(w)


def _dilation_tensor(d: Dilation, heads: int) -> Tensor:
    """Return one dilation, or one for each head, as a 1-D tensor for the operators to check."""
    if not isinstance(d, Tensor):
        values = list(d) if isinstance(d, Sequence) else [d]
        if not all(isinstance(value, Integral) for value in values):
            raise TypeError(f"d must be an int or one int for each head, got {d!r}. Use int().")
        check_dilations(values)
        d = torch.tensor(values, dtype=torch.int64, device="cpu")
    if d.dtype not in INDEX_DTYPES:
        raise TypeError(f"d must hold integers, got {d.dtype}. Convert it with .int().")
    if d.dim() > 1 or d.numel() not in (1, heads):
        raise ValueError(
            f"d must hold one dilation, or one for each of the {heads} heads, got the shape "
            f"{tuple(d.shape)}. Pass an int to use the same for all."
        )
    return d.reshape(-1)
