"""Products in which each row of a sequence meets a few others, one in each of its slots.

Tensors are (batch, length, heads, size), and weights (batch, length, heads, slots).
"""

from collections.abc import Callable
from typing import Any

from tvm import te

batch, length, heads, size, slots = (
    te.var(name, "int64") for name in ("batch", "length", "heads", "size", "slots")
)
padding = te.var("padding", "float32")

#: Takes a row, a head and a slot, and returns the other row. One out of range is an empty slot.
Other = Callable[[Any, Any, Any], Any]


def tensor(name: str, last: Any) -> te.Tensor:
    return te.placeholder((batch, length, heads, last), "float32", name)


def unless_empty(row: Any, value: Any, otherwise: Any) -> Any:
    return te.if_then_else(te.all(row >= 0, row < length), value, otherwise)


def scores(other: Other, *pattern: Any) -> Any:
    """out[i, s] = x[i] . y[other(i, s)]"""
    x, y, k = tensor("x", size), tensor("y", size), te.reduce_axis((0, size), "k")

    def score(b: Any, i: Any, h: Any, s: Any) -> Any:
        j = other(i, h, s)
        return te.sum(unless_empty(j, x[b, i, h, k] * y[b, j, h, k], padding), axis=k)

    out = te.compute((batch, length, heads, slots), score, "out")
    return te.create_prim_func([x, y, *pattern, padding, out])


def sums(other: Other, *pattern: Any) -> Any:
    """out[i] = the sum over s of x[i, s] * y[other(i, s)]"""
    x, y, s = tensor("x", slots), tensor("y", size), te.reduce_axis((0, slots), "s")

    def total(b: Any, i: Any, h: Any, k: Any) -> Any:
        j = other(i, h, s)
        return te.sum(unless_empty(j, x[b, i, h, s] * y[b, j, h, k], padding), axis=s)

    out = te.compute((batch, length, heads, size), total, "out")
    return te.create_prim_func([x, y, *pattern, padding, out])


def in_torch(kind: str, x: Any, y: Any, others: Any, padding: float = 0) -> Any:
    """The same by a gather, for `check`. `others` is (length, heads or 1, slots)."""
    import torch

    live = ((others >= 0) & (others < y.shape[1]))[..., None]
    places = slice(None), others.clamp(0, y.shape[1] - 1), torch.arange(y.shape[2])[:, None]
    if kind == "scores":
        return (x[..., None, :] * y[places]).where(live, padding).sum(-1)
    if kind == "sums":
        return (x[..., None] * y[places]).where(live, padding).sum(-2)
    # The transposed sums are the gradient of the sums.
    return torch.func.vjp(lambda rows: in_torch("sums", x, rows, others), y)[1](y)[0]
