"""Checks of the tables that `Ranges` and `Select` take. They read no value, so they never wait."""

from typing import Any

import torch
from torch import Tensor

from longattn import _checks
from longattn.patterns import _indices


def checked(name: str, table: Any) -> Tensor:
    """Return the caller's own tensor, or an array or nested lists as one."""
    table = table if isinstance(table, Tensor) else _indices.as_tensor(name, table)
    _checks.dense(name, table)
    if table.is_floating_point() or table.is_complex() or table.dtype == torch.bool:
        raise TypeError(f"{name} must hold integers, got {table.dtype}. Use .long().")
    if table.dim() not in (2, 4):
        remedy = {
            1: "For one entry in each row, use [:, None].",
            3: "Three axes could mean batch or heads: use [:, None] for a batch, [None] for heads.",
        }
        raise ValueError(
            f"{name} must be (rows, n) or (batch or 1, heads, rows, n), got {tuple(table.shape)}. "
            + remedy.get(table.dim(), "Reshape it.")
        )
    _checks.entries(name, table.numel())
    return table
