"""Kernels that should double `x`. Each has a fault that `check` must find."""

from tvm import te
from tvm.script import tirx as T


def doubling(element):
    n = te.var("n", "int64")
    x = te.placeholder((n,), name="x")
    return te.create_prim_func([x, te.compute((n,), lambda i: element(x, i, n), name="y")])


@T.prim_func
def short(x: T.handle, y: T.handle):
    n = T.int64()
    X, Y = T.match_buffer(x, (n,)), T.match_buffer(y, (n,))
    for i in range(n - 1):
        Y[i] = X[i] * 2.0


@T.prim_func
def long(x: T.handle, y: T.handle):
    n = T.int64()
    X, Y = T.match_buffer(x, (n,)), T.match_buffer(y, (n,))
    for i in range(n + 1):
        Y[i] = X[T.min(i, n - 1)] * 2.0


def kernels():
    return {
        "sound": doubling(lambda x, i, n: x[i] * 2),
        "wrong": doubling(lambda x, i, n: x[i] * te.if_then_else(i == 130, 2.001, 2.0)),
        "early": doubling(lambda x, i, n: x[i] * 2 + te.min(te.abs(x[i - 1]), 1e-30)),
        "far": doubling(lambda x, i, n: x[i + 2**45] * 2),
        "short": short,
        "long": long,
    }


def reference(name, x, y):
    return x * 2
