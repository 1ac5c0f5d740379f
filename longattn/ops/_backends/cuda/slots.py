"""The slot products on CUDA. The kernels take any strides and alignment."""

from torch import Tensor

from longattn.ops._backends.cuda._launch import ceil_div, dtype_name, launch
from longattn.ops._backends.cuda._launch import int_table as dilation_table
from longattn.ops._backends.slots import Band, Table

# The smallest tiles that a tuning record may choose, which give the most blocks.
_SIDE = 32
_THREADS = 64


def scores(queries: Tensor, keys: Tensor, out: Tensor, layout: Band | Table, fill: float) -> None:
    batch, length, heads, _ = out.shape
    suffix, tensors = dtype_name(out), (queries, keys, out)
    if isinstance(layout, Band):
        blocks = batch * heads * ceil_div(length, _SIDE)
        launch(f"band_scores_{suffix}", blocks, *tensors, *_band(layout, out), fill)
    else:
        blocks = ceil_div(batch * length * heads * 32, _THREADS)
        launch(f"table_scores_{suffix}", blocks, *tensors, layout.keys, fill)


def weighted_sum(
    weights: Tensor, rows: Tensor, out: Tensor, layout: Band | Table, fill: float, transposed: bool
) -> None:
    batch, length, heads, size = out.shape
    suffix, tensors, options = dtype_name(out), (weights, rows, out), (int(transposed), fill)
    if isinstance(layout, Band):
        blocks = batch * heads * ceil_div(length, _SIDE) * ceil_div(size, _SIDE)
        launch(f"band_sum_{suffix}", blocks, *tensors, *_band(layout, out), *options)
    else:
        lists = layout.by_key if transposed else layout.by_query
        launch(f"table_sum_{suffix}", ceil_div(out.numel(), _THREADS), *tensors, *lists, *options)


def _band(band: Band, out: Tensor) -> tuple[Tensor, int]:
    return dilation_table(band.dilation, out.device).expand(out.shape[2]), band.left
