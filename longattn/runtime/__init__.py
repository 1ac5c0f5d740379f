"""Finds, verifies and loads the compiled kernels. Needs apache-tvm-ffi, never TVM itself."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from longattn.runtime import _loader
from longattn.runtime._errors import LoadError

__all__ = ["LoadError", "kernel"]


@functools.cache
def kernel(name: str, device: torch.device | None = None) -> Callable[..., Any]:
    """Return the compiled kernel `name` for a device, or for the CPU if none is given.

    The kernel takes torch tensors, ints and floats, and writes its results into some of the
    tensors. `LoadError` says why this installation or this machine cannot run it.
    """
    return _loader.load(_loader.kernel_folder(), device).function(name)
