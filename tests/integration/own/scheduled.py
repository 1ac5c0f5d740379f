"""Kernels with schedules of their own, and a parameter to tune."""

from tvm import te

from .variety import product, sizes

TILE = {"width": 8}
SPACE = {"width": [4, 8]}


def picked():
    n, m, d = sizes("n m d", "int32")
    x, rows = te.placeholder((m, d), name="x"), te.placeholder((n,), "int32", "rows")
    return te.create_prim_func([x, rows, te.compute((n, d), lambda i, j: x[rows[i], j], name="y")])


def total():
    x = te.placeholder(sizes("n d"), name="x")
    k = te.reduce_axis((0, x.shape[1]))
    return te.create_prim_func([x, te.compute(x.shape[:1], lambda i: te.sum(x[i, k], k), name="y")])


def kernels():
    return {
        "product": product("float16"),
        "picked": picked(),
        "left_alone": picked(),
        "total": total(),
    }


def schedule(name, sch, target, width):
    cuda = target.kind.name == "cuda"
    if name == "picked":
        i, j = sch.get_loops("y")
        outer, inner = sch.split(j, [None, width])
        if cuda:  # A grid of two axes, either of which may be empty.
            sch.bind(i, "blockIdx.y")
            sch.bind(outer, "blockIdx.x")
            sch.bind(inner, "threadIdx.x")
        else:
            sch.parallel(i)
            sch.vectorize(inner)
    elif name == "total":  # Lanes, or threads, share a sum that may be shorter than they are many.
        i, k = sch.get_loops("y")
        _, inner = sch.split(k, [None, width])
        if cuda:
            sch.bind(i, "blockIdx.x")
            sch.bind(inner, "threadIdx.x")
        else:
            sch.rfactor(inner, 1)
    elif name == "product":
        totals = sch.cache_write("c", 0, "local")
        i, j, k = sch.get_loops("c")
        outer, inner = sch.split(j, [None, width])
        sch.reverse_compute_at(totals, inner)
        if cuda:
            sch.bind(i, "blockIdx.x")
            sch.bind(inner, "threadIdx.x")
            k, _ = sch.split(k, [None, width])
            row = sch.cache_read("c", 0, "shared")
            sch.compute_at(row, k)
            sch.bind(sch.get_loops(row)[-1], "threadIdx.x")
        else:
            sch.parallel(i)


def reference(name, x, other, *rest):
    if name == "total":
        return x.sum(1)
    return x @ other if name == "product" else x[other]
