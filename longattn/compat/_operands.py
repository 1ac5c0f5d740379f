"""Checks that `diagonaled_mm` and `graph_mm` share."""

from numbers import Real

import torch
from torch import Tensor

from longattn._spec.limits import MAX_LENGTH, MAX_PRODUCT_SIZE
from longattn.ops._autocast import autocast
from longattn.ops._tracing import frozen, recheck
from longattn.ops.slots import SCORES, SUM, slot_product

INDEX_DTYPES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def check_layout(name: str, tensor: Tensor) -> None:
    """Refuse anything but a dense floating-point (batch, length, heads, size) tensor."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}.")
    if tensor.dtype not in _DTYPES or tensor.layout != torch.strided:
        raise TypeError(
            f"{name} must be a dense float16, bfloat16, float32 or float64 tensor, got "
            f"{tensor.dtype} with layout {tensor.layout}. Convert it with .to_dense().float()."
        )
    if tensor.dim() != 4:
        raise ValueError(
            f"{name} must have the shape (batch, length, heads, size), got {tuple(tensor.shape)}. "
            "Add the missing axes with unsqueeze, or split the heads with unflatten."
        )
    if tensor.shape[1] > MAX_LENGTH:
        raise ValueError(
            f"the length must be at most {MAX_LENGTH}, got {tensor.shape[1]} in {name}. "
            "Split the sequence."
        )


def operands(
    first: Tensor, second: Tensor, slots: int | None, names: tuple[str, str] = ("t1", "t2")
) -> tuple[Tensor, Tensor]:
    """Check a product's operands, and apply autocast. `first` holds weights if `slots` is given."""
    check_layout(names[0], first)
    check_layout(names[1], second)
    both = " and ".join(names)
    if first.device != second.device:
        raise ValueError(
            f"{both} must be on one device, got {first.device} and {second.device}. "
            "Move one with .to()."
        )
    first, second = autocast(first, second)
    if first.dtype != second.dtype:
        raise TypeError(
            f"{both} must have one dtype, got {first.dtype} and {second.dtype}. "
            "Convert one with .to()."
        )
    shapes = first.shape, second.shape
    if shapes[0][:3] != shapes[1][:3]:
        raise ValueError(
            f"{both} must agree in (batch, length, heads), got {tuple(shapes[0])} and "
            f"{tuple(shapes[1])}. Use expand to share one between samples or heads."
        )
    if shapes[1][3] > MAX_PRODUCT_SIZE:
        raise ValueError(
            f"the head size must be at most {MAX_PRODUCT_SIZE}, got {shapes[1][3]} in {names[1]}. "
            "Split the last axis between several calls."
        )
    if slots is None and shapes[0][3] != shapes[1][3]:
        raise ValueError(
            f"{both} must have one head size, got {shapes[0][3]} and {shapes[1][3]}. "
            f"If {names[0]} holds one weight per slot, ask for the weighted sum instead."
        )
    if slots is not None and shapes[0][3] != slots:
        raise ValueError(
            f"{names[0]} must hold one weight for each of the {slots} slots, got "
            f"{shapes[0][3]} in its last axis. Use the same pattern as for the scores."
        )
    if torch.jit.is_tracing():  # The kernels compare the other axes.
        recheck(shapes[0][1] == shapes[1][1], f"{both} must have one length")
        recheck(shapes[1][1] <= MAX_LENGTH, f"the length must be at most {MAX_LENGTH}")
        recheck(
            shapes[1][3] <= MAX_PRODUCT_SIZE, f"the head size must be at most {MAX_PRODUCT_SIZE}"
        )
        if slots is not None:
            recheck(shapes[0][3] == slots, f"{names[0]} must hold one weight for each slot")
    return first, second


def padded_product(
    t1: Tensor, t2: Tensor, index: Tensor, left: int, slots: int, is_sum: bool, padding: float
) -> Tensor:
    """Multiply checked operands, with the padding arithmetic of both upstream kernels.

    They add `padding` inside the innermost loop, so an empty score gets it once per channel, and
    a weighted sum once per empty slot.
    """
    if not isinstance(padding, Real):
        raise TypeError(
            f"padding must be an int or a float, got {type(padding).__name__}. Use float(padding)."
        )
    _, length, _, size = t2.shape
    if is_sum:
        return slot_product(t1, t2, SUM, index, left, slots, length, float(padding))
    size = frozen(size, "the head size") if padding else 0
    fill = float(padding) * size if size else 0.0
    return slot_product(t1, t2, SCORES, index, left, slots, length, fill)
