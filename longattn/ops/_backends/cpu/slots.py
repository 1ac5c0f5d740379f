"""The slot products on the CPU."""

from torch import Tensor

from longattn import runtime
from longattn.ops._backends.cpu.arguments import SUFFIX, dilation_table
from longattn.ops._backends.slots import Band, Table


def scores(queries: Tensor, keys: Tensor, out: Tensor, layout: Band | Table, fill: float) -> None:
    suffix = SUFFIX[out.dtype]
    if isinstance(layout, Band):
        runtime.kernel(f"band_scores_{suffix}")(queries, keys, out, *_band(layout, out), fill)
    else:
        kernel = runtime.kernel(f"table_scores_{suffix}")
        kernel(_dense_rows(queries), _dense_rows(keys), out, layout.keys, fill)


def weighted_sum(
    weights: Tensor, rows: Tensor, out: Tensor, layout: Band | Table, fill: float, transposed: bool
) -> None:
    suffix, options = SUFFIX[out.dtype], (int(transposed), fill)
    if isinstance(layout, Band):
        runtime.kernel(f"band_sum_{suffix}")(weights, rows, out, *_band(layout, out), *options)
    else:
        lists = layout.by_key if transposed else layout.by_query
        runtime.kernel(f"table_sum_{suffix}")(weights, _dense_rows(rows), out, *lists, *options)


def _band(band: Band, out: Tensor) -> tuple[Tensor, int]:
    return dilation_table(band.dilation, out.device).expand(out.shape[2]), band.left


def _dense_rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(3) == 1 else tensor.contiguous()
