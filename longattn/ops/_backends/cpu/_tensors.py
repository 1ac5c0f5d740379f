"""Tensors as the CPU kernels want them."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo.guards import _empty_strided_cpu  # type: ignore[attr-defined]

from longattn._spec.signatures.attention import CPU_MARK, CPU_TIDY
from longattn.ops._backends.interface import mark_words
from longattn.ops._backends.launch import launch

GRAD_DTYPE = torch.float32
NEEDS_LSE = False
_TASKS_PER_THREAD = 4

#: Takes what `layout_of` returns. It is Inductor's, and a third quicker than `new_empty`.
new_tensor = _empty_strided_cpu


def layout_of(tensor: Tensor) -> tuple[Any, ...]:
    return tuple(tensor.shape), tensor.stride(), tensor.dtype


@functools.lru_cache(maxsize=256)
def int_table(values: tuple[int, ...], device: torch.device | None = None) -> Tensor:
    """Return a short int32 table. `device` mirrors the CUDA back end's signature."""
    return torch.tensor(values, dtype=torch.int32, device="cpu")


def share_rows(tensor: Tensor) -> int:
    """Return the most rows for one task, so that all threads have several."""
    return -(-tensor.shape[:3].numel() // (_TASKS_PER_THREAD * torch.get_num_threads()))


def dense_rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(3) == 1 else tensor.contiguous()


def readable(tensor: Tensor) -> Tensor:
    return tensor  # The tiled kernels take any strides, and the others see to their own.


def tidy(table: Tensor, limit: int) -> tuple[Tensor, Tensor]:
    """Return the `lists` and `indices` of a table's rows. Spare indices are out of range."""
    rows, words = table.shape[:3], limit // 64 + limit // 64**2 + 3
    lists, indices = (table.new_empty((*rows, n), dtype=torch.int32) for n in (2, table.shape[3]))
    tasks = min(rows.numel(), _TASKS_PER_THREAD * torch.get_num_threads())
    marks = table.new_zeros((tasks, words + 8), dtype=torch.int64)  # They share no cache line.
    arguments = {"table": table, "indices": indices, "lists": lists, "marks": marks, "limit": limit}
    launch(CPU_TIDY, table, arguments)
    return lists, indices


def mark(table: Tensor, keys: int) -> Tensor:
    """Return the `marks` of a table's rows."""
    marks = table.new_empty((*table.shape[:3], mark_words(keys) + 1), dtype=torch.int32)
    launch(CPU_MARK, table, {"table": table, "marks": marks, "limit": keys})
    return marks[..., :-1]
