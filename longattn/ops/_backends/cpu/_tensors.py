"""Tensors as the CPU kernels want them."""

import functools
from typing import Any

import torch
from torch import Tensor

from longattn.ops._backends.interface import Inputs, empty_output
from longattn.ops._backends.launch import Arguments

_FLOAT32 = torch.empty(0, device="cpu", dtype=torch.float32)  # Its `new_empty` is the quickest.


def constant(values: Any, dtype: torch.dtype) -> Tensor:
    """Return a tensor that may be kept between calls."""
    return torch.tensor(values, dtype=dtype, device="cpu")


@functools.lru_cache(maxsize=256)
def int_table(values: tuple[int, ...], device: torch.device | None = None) -> Tensor:
    """Return a short int32 table. `device` mirrors the CUDA back end's signature."""
    return constant(values, torch.int32)


def dense_rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(3) == 1 else tensor.contiguous()


def for_forward(inputs: Inputs, settings: Arguments) -> Arguments:
    """Return all that both forward kernels take, with new results."""
    query, _, value = inputs
    (batch, heads, queries, size), arguments = query.shape, settings.copy()
    arguments["dilations"] = int_table(settings["dilation"])
    arguments["query"], arguments["key"], arguments["value"] = inputs
    alike = value.shape[3] == size and query.is_contiguous()  # That takes half as long.
    arguments["out"] = torch.empty_like(query) if alike else empty_output(query, value.shape[3])
    arguments["lse"] = _FLOAT32.new_empty(batch, heads, queries)
    return arguments


def for_backward(inputs: Inputs, settings: Arguments) -> tuple[Arguments, list[Tensor]]:
    """Return all that both backward kernels take, and the float32 gradients among that."""
    arguments, grads = settings | {"dilations": int_table(settings["dilation"])}, []
    for name, tensor in zip(("query", "key", "value"), inputs, strict=True):
        grads.append(empty_output(tensor, tensor.shape[3], torch.float32))
        arguments[name], arguments[f"grad_{name}"] = tensor, grads[-1]
    return arguments, grads
