"""The indices of a block-sparse weight, as every back end wants them."""

import torch
from torch import Tensor

from longattn.ops import _compressed


def as_int64(indices: Tensor) -> Tensor:
    """Return indices as the kernels take them. torch also allows int32, as scipy makes them."""
    return indices if indices.dtype == torch.int64 else indices.long()


def check_indices(pointers: Tensor, columns: Tensor, block_columns: int) -> None:
    """Raise ValueError for the first fault in a weight's indices."""
    remedy = "Build the weight with .to_sparse_bsr(block_size)."
    _compressed.check(pointers, columns, block_columns, ("crow_indices", "col_indices"), remedy)
