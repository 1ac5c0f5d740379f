"""Calls a kernel with arguments by name, in the order that its signature gives."""

import functools
from typing import Any

import torch
from torch import Tensor

from longattn import runtime
from longattn._spec.signatures import ELEMENT, Signature
from longattn.ops import _backends
from longattn.runtime._loader import import_ffi

#: A kernel's arguments by name. Absent optional ones are left out, and others are ignored.
Arguments = dict[str, Any]


def launch(signature: Signature, like: Tensor, arguments: Arguments, suffix: str = "") -> None:
    """Run the kernel for the dtype and the device of `like`.

    Its generated launcher checks ranks, sizes, dtypes and devices. On CUDA it also sizes the grid,
    switches to the tensors' device and uses torch's current stream.
    """
    device = None if like.is_cpu else like.device
    name, absent = name_and_absent(signature, like.dtype, device, suffix)
    arguments = absent | arguments
    runtime.kernel(name, device)(*signature.pack(arguments))
    if "launches" in arguments:  # They must not hold themselves, or tensors would linger.
        arguments.pop("launches").append((name, signature, arguments))


@functools.cache
def name_and_absent(
    signature: Signature, dtype: torch.dtype, device: torch.device | None, suffix: str
) -> tuple[str, dict[str, Tensor]]:
    """Return the kernel's name, and stand-ins for its optional tensors.

    They have no memory, so any stream and any graph may share them.
    """
    _backends.launcher(device or torch.device("cpu"), "_tensors")  # It refuses other devices.
    absent = {
        name: torch.empty(
            (0, *(size if isinstance(size, int) else 1 for size in shape[1:])),
            dtype=dtype if kind == ELEMENT else getattr(torch, kind),
            device=device or "cpu",
        )
        for name, kind, shape, _, optional, _ in signature.arguments
        if optional
    }
    return f"{signature.name}_{str(dtype).removeprefix('torch.')}{suffix}", absent


def stand_in(kept: Tensor) -> Any:
    """Return a tensor that serves many calls in the form that each would give it anew."""
    return import_ffi().from_dlpack(torch.to_dlpack(kept))  # A capsule waits for no stream.
