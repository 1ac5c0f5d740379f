"""Launches the block-sparse products.

The CPU's kernels check the indices before they start any task, and we only explain what they
found. CUDA's cannot raise, so the operator checks for them. Should a bad index get past it, through
an edit that torch cannot see, they write NaN and read nothing out of bounds.
"""

import torch
from torch import Tensor

from longattn._spec.signatures import Signature
from longattn.ops import _compressed
from longattn.ops._backends.launch import Arguments, launch


def check_indices(pointers: Tensor, columns: Tensor, block_columns: int) -> None:
    """Raise ValueError for the first fault in a weight's indices."""
    remedy = "Build the weight with .to_sparse_bsr(block_size)."
    _compressed.check(pointers, columns, block_columns, ("crow_indices", "col_indices"), remedy)


def run(
    signature: Signature, tensors: Arguments, pointers: Tensor, columns: Tensor, block_columns: int
) -> Tensor:
    """Fill and return `tensors["out"]`. Indices may be int32 too, as SciPy makes them."""
    out = tensors["out"]
    if out.is_cpu:  # CUDA takes any strides.
        tensors = {name: tensor.contiguous() for name, tensor in tensors.items()}
    more = {
        "pointers": pointers.long(),
        "columns": columns.long(),
        "threads": torch.get_num_threads(),
    }
    try:
        launch(signature, out, tensors | more)
    except ValueError:
        check_indices(pointers, columns, block_columns)
        raise
    return out
