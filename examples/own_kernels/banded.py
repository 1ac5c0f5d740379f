"""Longformer's `diagonaled_mm`: slot `s` of row `i` is row `i + dilation[head] * (s - w)`."""

from typing import Any

from slots import batch, heads, in_torch, length, scores, size, slots, sums, tensor, unless_empty
from tvm import te

SPECIALIZE = {"size": [64, 128]}

dilation, w = te.placeholder((heads,), "int64", "dilation"), te.var("w", "int64")


def key(i: Any, h: Any, s: Any) -> Any:
    return i + dilation[h] * (s - w)


def transposed_sums() -> Any:
    """out[j] = the sum of x[i, s] * y[i], over the slots that are row j."""
    x, y, s = tensor("x", slots), tensor("y", size), te.reduce_axis((0, slots), "s")

    def total(b: Any, j: Any, h: Any, k: Any) -> Any:
        i = j - dilation[h] * (s - w)
        return te.sum(unless_empty(i, x[b, i, h, s] * y[b, i, h, k], 0.0), axis=s)

    out = te.compute((batch, length, heads, size), total, "out")
    return te.create_prim_func([x, y, dilation, w, out])


def kernels() -> dict[str, Any]:
    return {
        "band_scores": scores(key, dilation, w),
        "band_sums": sums(key, dilation, w),
        "band_transposed": transposed_sums(),
    }


def example_inputs(name: str, x: Any, y: Any, dilation: Any, *rest: Any) -> dict[str, Any]:
    return {"dilation": dilation.random_(1, 4)}


def reference(name: str, x: Any, y: Any, dilation: Any, w: int, *rest: Any) -> Any:
    import torch

    *padding, out = rest
    offsets = torch.arange((out if name == "band_scores" else x).shape[3]) - w
    keys = torch.arange(y.shape[1])[:, None, None] + dilation[:, None] * offsets
    return in_torch(name.removeprefix("band_"), x, y, keys, *padding)
