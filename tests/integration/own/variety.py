"""Kernels of many kinds, as TVM users write them, each with its result in torch."""

from tvm import te, topi
from tvm.script import tirx as T

SPECIALIZE = {"depth": [64]}


def sizes(names, dtype="int64"):
    return [te.var(name, dtype) for name in names.split()]


def product(dtype, index="int64"):
    m, n, d = sizes("m n d", index)
    a, b = te.placeholder((m, d), dtype, "a"), te.placeholder((d, n), dtype, "b")
    k = te.reduce_axis((0, d))
    c = te.compute((m, n), lambda i, j: te.sum(a[i, k] * b[k, j], axis=k), name="c")
    return te.create_prim_func([a, b, c])


def gathered(dtype):
    """int32 sizes, default names, an index tensor with empty slots, and a float scalar."""
    n, depth = sizes("n depth", "int32")
    x, table = te.placeholder((n, depth), dtype), te.placeholder((n, 5), "int32", "table")
    k, empty = te.reduce_axis((0, depth)), te.var("empty", "float32")

    def score(i, j):
        term = te.if_then_else(table[i, j] >= 0, x[i, k] * x[table[i, j], k], empty.astype(dtype))
        return te.sum(term, axis=k)

    return te.create_prim_func([x, table, empty, te.compute((n, 5), score)])


def softmax(dtype):
    x = te.placeholder(sizes("n c"), dtype, "x")
    return te.create_prim_func([x, topi.nn.softmax(x)])


def centred():
    """Two intermediate results and two outputs, one of them of no axis."""
    n, c = sizes("n c")
    x = te.placeholder((n, c), name="x")
    i, j, k = (te.reduce_axis((0, size)) for size in (n, n, c))
    sums = te.compute((c,), lambda column: te.sum(x[i, column], axis=i), name="sums")
    bent = te.compute((n, c), lambda r, s: te.tanh(x[r, s] - sums[s] / n), name="bent")
    top = te.compute((), lambda: te.max(bent[j, k], axis=[j, k]), name="top")
    y = te.compute((c, n), lambda s, r: bent[r, s] * top(), name="y")
    return te.create_prim_func([x, top, y])


def outer():
    """It starts like a softmax, but dlight's rule for those does not fit."""
    x = te.placeholder(sizes("n c"), name="x")
    sums = topi.sum(x, axis=1)
    y = te.compute((x.shape[0],) * 2, lambda i, j: sums[i] * sums[j])
    return te.create_prim_func([x, y])


def convolution():
    """A padding stage, two axes of sums, and a size that follows from a scalar."""
    n, c, w = sizes("n c w")
    x, taps = te.placeholder((c, n), name="x"), te.placeholder((c, 2 * w + 1), name="taps")
    padded = te.compute(
        (c, n + 2 * w),
        lambda s, i: te.if_then_else(te.all(i >= w, i < n + w), x[s, i - w], 0.0),
        name="padded",
    )
    s, t = te.reduce_axis((0, c)), te.reduce_axis((0, 2 * w + 1))
    y = te.compute((n,), lambda i: te.sum(padded[s, i + t] * taps[s, t], axis=[s, t]), name="y")
    return te.create_prim_func([taps, x, w, y])


def row_sums():
    """Sums of different lengths, some of no term."""
    n, m, d = sizes("n m d")
    x, ends = te.placeholder((m, d), "float16", "x"), te.placeholder((n, 2), "int64", "ends")

    def total(i, j):
        k = te.reduce_axis((0, ends[i, 1] - ends[i, 0]))
        return te.sum(x[ends[i, 0] + k, j], axis=k)

    return te.create_prim_func([x, ends, te.compute((n, d), total, name="y")])


def masked():
    n, c = sizes("n c")
    x, keep = te.placeholder((n, c), "int64", "x"), te.placeholder((n, c), "bool", "keep")
    y = te.compute((n, c), lambda i, j: te.all(keep[i, j], (x[i, j] - j) // 3 % 2 == 0), name="y")
    return te.create_prim_func([x, keep, y])


def shifted():
    """A Select whose other side lies out of bounds."""
    x = te.placeholder(sizes("n"), name="x")
    return te.create_prim_func([x, te.compute(x.shape, lambda i: T.Select(i > 0, x[i - 1], 0.0))])


def argmax():
    x = te.placeholder(sizes("n c"), name="x")
    return te.create_prim_func([x, topi.argmax(x, axis=1)])


@T.prim_func(s_tir=True)
def window_max(x: T.handle, y: T.handle, w: T.int32):
    n, d, row, column = T.int32(), T.int32(), T.int32(), T.int32()
    X = T.match_buffer(x, (n, d), "float32", strides=(row, column))
    Y = T.match_buffer(y, (n, d), "float32")
    for i, j, k in T.grid(n, d, 2 * w + 1):
        with T.sblock("Y"):
            vi, vj, vk = T.axis.remap("SSR", [i, j, k])
            with T.init():
                Y[vi, vj] = T.min_value("float32")
            Y[vi, vj] = T.max(Y[vi, vj], X[T.min(T.max(vi + vk - w, 0), n - 1), vj])


@T.prim_func
def running_sums(y: T.handle):
    """Plain loops, in place. Only the inner one may run at once."""
    n, d = T.int64(), T.int64()
    Y = T.match_buffer(y, (n, d), "float32")
    for i in range(1, n):
        for j in range(d):
            Y[i, j] = Y[i, j] + Y[i - 1, j]


@T.prim_func
def scatter(x: T.handle, index: T.handle, y: T.handle):
    """Steps that write the same element."""
    n, m = T.int64(), T.int64()
    X, Y = T.match_buffer(x, (n,), "float32"), T.match_buffer(y, (m,), "float32")
    table = T.match_buffer(index, (n,), "int64")
    for j in range(m):
        Y[j] = 0.0
    for i in range(n):
        Y[table[i]] = Y[table[i]] + X[i]


@T.prim_func
def mirrored(x: T.handle, y: T.handle):
    """Each row has a buffer of its own, of no fixed size."""
    n, d = T.int64(), T.int64()
    X, Y = T.match_buffer(x, (n, d), "bfloat16"), T.match_buffer(y, (n, d), "bfloat16")
    for i in T.parallel(n):
        row = T.alloc_buffer((d,), "bfloat16")
        for j in range(d):
            row[j] = X[i, j] * X[i, j]
        for j in range(d):
            Y[i, j] = row[d - 1 - j]


@T.prim_func
def carried(x: T.handle, y: T.handle):
    """A variable that outlives its loop, and a step that reads the last under another name."""
    n = T.int64()
    X, Y = T.match_buffer(x, (n,), "float32"), T.match_buffer(y, (n,), "float32")
    view = T.decl_buffer((n,), "float32", data=Y.data)
    total: T.float32 = 0.0
    for i in range(n):
        total = total + X[i]
    if n > 0:
        for i in range(n):
            Y[i] = total
    for i in range(1, n):
        Y[i] = view[i - 1] + X[i]


@T.prim_func(s_tir=True)
def running_total(x: T.handle, y: T.handle):
    """A buffer that carries a value from step to step."""
    n = T.int64()
    X, Y = T.match_buffer(x, (n,), "float32"), T.match_buffer(y, (n,), "float32")
    total = T.sblock_alloc_buffer((1,), "float32")
    for i in range(n):
        total[0] = T.if_then_else(i > 0, total[0], 0.0) + X[i]
        Y[i] = total[0]


def kernels():
    return {
        "product_float32": product("float32", "int32"),
        "product_float16": product("float16"),
        "product_bfloat16": product("bfloat16"),
        "product_float64": product("float64"),
        "gathered_float32": gathered("float32"),
        "gathered_float16": gathered("float16"),
        "softmax_float32": softmax("float32"),
        "softmax_bfloat16": softmax("bfloat16"),
        "centred": centred(),
        "outer": outer(),
        "convolution": convolution(),
        "row_sums": row_sums(),
        "masked": masked(),
        "shifted": shifted(),
        "argmax": argmax(),
        "window_max": window_max,
        "running_sums": running_sums,
        "running_total": running_total,
        "scatter": scatter,
        "carried": carried,
        "mirrored": mirrored,
    }


def example_inputs(name, x, *rest):
    import torch

    if name.startswith("gathered"):
        return {"table": torch.randint(-1, len(x), rest[0].shape).int(), "empty": 0.25}
    if name == "row_sums":
        return {"ends": torch.randint(len(x) + 1, rest[0].shape).sort().values}
    if name == "masked":
        return {"x": torch.randint(-50, 50, x.shape)}
    if name == "scatter":
        return {"table": torch.randint(len(rest[1]), x.shape)}


def reference(name, x, *rest):
    import torch
    from torch.nn import functional

    match name.partition("_")[0], rest:
        case "product", (b, _):
            return x @ b
        case "gathered", (table, empty, _):
            return (x[:, None] * x[table]).where(table[..., None] >= 0, empty).sum(-1)
        case "softmax", _:
            return x.softmax(-1)
        case "centred", _:
            bent = (x - x.mean(0)).tanh()
            return bent.max(), bent.T * bent.max()
        case "outer", _:
            return x.sum(1).outer(x.sum(1))
        case "convolution", (signal, w, _):
            return functional.conv1d(signal[None], x[None], padding=w)[0, 0]
        case "row", (ends, _):
            return torch.stack([x[a:b].sum(0) for a, b in ends])
        case "masked", (keep, _):
            return keep & ((x - torch.arange(x.shape[1])) // 3 % 2 == 0)
        case "shifted", _:
            return functional.pad(x, (1, -1))
        case "argmax", _:
            return x.argmax(1)
        case "window", (_, w):
            return functional.max_pool1d(x.T, 2 * w + 1, 1, w).T
        case "mirrored", _:
            return (x * x).flip(1)
        case "carried", _:
            return x.sum() + x.cumsum(0) - x[0]
        case "running", _:
            return x.cumsum(0)
        case "scatter", (table, y):
            return torch.zeros_like(y).index_add(0, table, x)
