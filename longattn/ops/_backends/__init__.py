"""Launch code. Attention has one package per device, with the same modules and functions in each.

A back end gets checked arguments, allocates the results, and calls kernels from the runtime.
"""

import functools
import importlib
from typing import Any

import torch


@functools.cache
def launcher(device: torch.device, family: str) -> Any:
    """Return the module that launches one family of kernels, such as "tiled", on a device."""
    if device.type not in ("cpu", "cuda"):
        raise ValueError(
            f"longattn has kernels for CPU and CUDA tensors, got a tensor on {device}. "
            "Move the inputs with .cpu() or .cuda()."
        )
    return importlib.import_module(f"{__name__}.{device.type}.{family}")
