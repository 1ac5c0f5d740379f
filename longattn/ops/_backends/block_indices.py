"""The indices of a block-sparse weight, as every back end wants them."""

from torch import Tensor

from longattn.ops import _compressed


def as_arguments(
    pointers: Tensor, columns: Tensor, bias: Tensor | None = None
) -> dict[str, Tensor]:
    """Name them as the kernels do, in int64. torch also allows int32, as SciPy makes them."""
    indices = {"pointers": pointers.long(), "columns": columns.long()}
    return indices if bias is None else indices | {"bias": bias}


def check_indices(pointers: Tensor, columns: Tensor, block_columns: int) -> None:
    """Raise ValueError for the first fault in a weight's indices."""
    remedy = "Build the weight with .to_sparse_bsr(block_size)."
    _compressed.check(pointers, columns, block_columns, ("crow_indices", "col_indices"), remedy)
