"""The indices of a block-sparse weight, as every back end wants them."""

import torch
from torch import Tensor


def as_int64(indices: Tensor) -> Tensor:
    """Return indices as the kernels take them. torch also allows int32, as scipy makes them."""
    return indices if indices.dtype == torch.int64 else indices.long()


def check_indices(pointers: Tensor, columns: Tensor, block_columns: int) -> None:
    """Raise ValueError for the first fault in a weight's indices."""
    if fault := _pointer_fault(pointers, len(columns)) or _column_fault(columns, block_columns):
        raise ValueError(f"{fault}. Build the weight with .to_sparse_bsr(block_size).") from None


def _pointer_fault(pointers: Tensor, count: int) -> str | None:
    if pointers[0] != 0:
        return f"crow_indices must start at 0, got crow_indices[0] = {int(pointers[0])}"
    if len(drops := (pointers[1:] < pointers[:-1]).nonzero()):
        at = int(drops[0]) + 1
        return (
            f"crow_indices must not decrease, got crow_indices[{at}] = {int(pointers[at])} "
            f"after {int(pointers[at - 1])}"
        )
    if pointers[-1] != count:
        return (
            f"crow_indices must end at the number of blocks, {count}, got "
            f"crow_indices[{len(pointers) - 1}] = {int(pointers[-1])}"
        )
    return None


def _column_fault(columns: Tensor, block_columns: int) -> str | None:
    if len(outside := ((columns < 0) | (columns >= block_columns)).nonzero()):
        at = int(outside[0])
        return (
            f"col_indices count blocks and must be from 0 to {block_columns - 1}, got "
            f"col_indices[{at}] = {int(columns[at])}"
        )
    return None
