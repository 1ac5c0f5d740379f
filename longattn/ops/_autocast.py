"""`torch.autocast` for our operators, which it treats as it treats SDPA and `torch.matmul`."""

from typing import Any

import torch
from torch import Tensor


def autocast(*tensors: Tensor | None) -> tuple[Any, ...]:
    """Convert floating-point tensors other than float64 if autocast is on for their device."""
    if not torch._C._is_any_autocast_enabled():
        return tensors
    return tuple(
        x.to(torch.get_autocast_dtype(x.device.type)) if x is not None and is_converted(x) else x
        for x in tensors
    )


def is_converted(tensor: Tensor) -> bool:
    device = tensor.device.type
    eligible = tensor.is_floating_point() and tensor.dtype != torch.float64
    return eligible and device != "meta" and torch.is_autocast_enabled(device)
