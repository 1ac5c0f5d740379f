"""Small kernels that test the primitives, the build and the simulator."""

from longattn.compiler.cuda import primitives as cu
from longattn.compiler.cuda import scoring


def row_sums(name, dtype):
    """out[r] = scale * the sum of x[r, c] where mask[c], with one block of two warps to a row."""
    with cu.Definition(name) as kernel:
        rows, columns = cu.sizes("rows columns")
        x = cu.tensor("x", (rows, columns), dtype)
        mask = cu.tensor("mask", (columns,), "bool", "contiguous")
        out = cu.tensor("out", (rows,), dtype, "contiguous")
        scale = cu.scalar("scale", cu.compute_type(dtype))
        row, thread = kernel.launch(rows, threads=64)

        partial = cu.shared((2,), cu.compute_type(dtype))
        total = cu.Variable(0, cu.compute_type(dtype))
        with cu.loop(thread, cu.cast(columns, "int32"), 64) as column, cu.when(mask[column] != 0):
            total.value += x[row, column]
        warp_total = cu.warp_sum(total.value)
        with cu.when(thread % 32 == 0):
            partial[thread // 32] = warp_total
        cu.barrier()
        with cu.when(thread == 0):
            out[row] = scale * (partial[0] + partial[1])
    return kernel.function


def dropped_weights(name):
    """out[h, i, j] = 2 ** softcap(x[h, i, j]) where dropout keeps it, staged in shared memory."""
    with cu.Definition(name) as kernel:
        heads, queries, seeds = cu.sizes("heads queries seeds")
        x = cu.tensor("x", (heads, queries, 128), "float32", "rows")
        out = cu.tensor("out", (heads, queries, 128), "float32", "contiguous")
        seed = cu.tensor("seed", (seeds,), "int64", "contiguous")
        threshold, cap = cu.scalar("threshold", "int64"), cu.scalar("cap", "float32")
        block, thread = kernel.launch(heads * queries, threads=32)

        head, query = (split(block, cu.cast(queries, "int32")) for split in (cu.div, cu.mod))
        _, staged = cu.dynamic_shared(((15000,), "float32"), ((128,), "float32"))
        staged.store_vector(thread * 4, x.at(head, query).load_vector(thread * 4, 4))
        cu.warp_barrier()
        dropout = scoring.Dropout(seed, head, threshold)
        with cu.unrolled(4) as i:
            key = cu.let(i * 32 + thread)
            weight = scoring.exp2(scoring.softcap(staged[key], cap)[0])
            kept = dropout.keeps(dropout.query(query), dropout.key(key))
            out[head, query, key] = cu.select(kept, weight, 0)
    return kernel.function
