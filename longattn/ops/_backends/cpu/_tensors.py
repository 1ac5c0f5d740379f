"""Tensors as the CPU kernels want them."""

import functools
from typing import Any

import torch
from torch import Tensor

from longattn._spec.signatures.attention import CPU_TIDY
from longattn.ops._backends.interface import Inputs, empty_output
from longattn.ops._backends.launch import Arguments, launch

HAS_REPLAY = True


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
    query, key, value = inputs
    lse = query.new_empty(*query.shape[:3], dtype=torch.float32)
    out = empty_output(query, value.shape[3])
    return settings | {"query": query, "key": key, "value": value, "out": out, "lse": lse}


def results(arguments: Arguments, inputs: Inputs) -> tuple[Tensor, Tensor]:
    return arguments["out"], arguments["lse"]


def for_backward(inputs: Inputs, settings: Arguments) -> Arguments:
    """Return all that both backward kernels take, with new float32 gradients."""
    arguments = settings.copy()
    for name, tensor in zip(("query", "key", "value"), inputs, strict=True):
        arguments[name] = tensor
        arguments[f"grad_{name}"] = empty_output(tensor, tensor.shape[3], torch.float32)
    return arguments


def gradients(arguments: Arguments, inputs: Inputs) -> list[Tensor]:
    return [arguments["grad_query"], arguments["grad_key"], arguments["grad_value"]]


def tidy(table: Tensor, limit: int) -> tuple[Tensor, Tensor]:
    """Return the `lists` and `indices` of a table's rows. Spare indices are out of range."""
    rows, words = table.shape[:3], limit // 64 + limit // 64**2 + 3
    lists, indices = (table.new_empty((*rows, n), dtype=torch.int32) for n in (2, table.shape[3]))
    tasks = min(rows.numel(), 4 * torch.get_num_threads())
    marks = table.new_zeros((tasks, words + 8), dtype=torch.int64)  # They share no cache line.
    arguments = {"table": table, "indices": indices, "lists": lists, "marks": marks, "limit": limit}
    launch(CPU_TIDY, table, arguments)
    return lists, indices
