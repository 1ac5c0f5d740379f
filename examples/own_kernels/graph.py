"""Pyraformer's `graph_mm`: slot `s` of row `i` is row `table[i, s]`, or empty if that is < 0."""

from typing import Any

from slots import batch, heads, in_torch, length, scores, size, slots, sums, tensor, unless_empty
from tvm import te

SPECIALIZE = {"size": [64, 128]}

table = te.placeholder((length, slots), "int64", "table")


def transposed_sums() -> Any:
    """out[j] = the sum of x[i, s] * y[i], over the entries `i * slots + s` of `readers[j]`."""
    most = te.var("most", "int64")
    x, y, r = tensor("x", slots), tensor("y", size), te.reduce_axis((0, most), "r")
    readers = te.placeholder((length, most), "int64", "readers")

    def total(b: Any, j: Any, h: Any, k: Any) -> Any:
        i, s = readers[j, r] // slots, readers[j, r] % slots
        return te.sum(unless_empty(i, x[b, i, h, s] * y[b, i, h, k], 0.0), axis=r)

    out = te.compute((batch, length, heads, size), total, "out")
    return te.create_prim_func([x, y, readers, out])


def kernels() -> dict[str, Any]:
    return {
        "graph_scores": scores(lambda i, h, s: table[i, s], table),
        "graph_sums": sums(lambda i, h, s: table[i, s], table),
        "graph_transposed": transposed_sums(),
    }


def example_inputs(name: str, x: Any, y: Any, index: Any, *rest: Any) -> dict[str, Any]:
    if name == "graph_transposed":
        return {"readers": index.random_(-2, x.shape[1] * x.shape[3])}
    return {"table": index.random_(-2, x.shape[1])}


def reference(name: str, x: Any, y: Any, index: Any, *rest: Any) -> Any:
    if name != "graph_transposed":
        return in_torch(name.removeprefix("graph_"), x, y, index[:, None], rest[0])
    weights = x.transpose(2, 3).flatten(1, 2)[:, index.clamp(min=0)].transpose(2, 3)
    return in_torch("sums", weights, y, index[:, None] // x.shape[3])
