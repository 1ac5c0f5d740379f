"""Writes triton.json.xz: windowed attention, compiled to PTX by Triton 3.6.0 with no GPU.

Run it with `pip install triton==3.6.0`. The tests read the stored file, and need no Triton.
"""

import json
import lzma
import os
from pathlib import Path

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

ROWS, COLUMNS = 128, 64


@triton.jit
def attend(q, k, v, rows, columns, length, side, scale, top, total, sums):
    scores = tl.dot(q, tl.trans(k)) * scale
    seen = (tl.abs(rows[:, None] - columns[None, :]) <= side) & (columns[None, :] < length)
    scores = tl.where(seen, scores, float("-inf"))
    new_top = tl.maximum(top, tl.max(scores, 1))
    weights, shrink = tl.math.exp2(scores - new_top[:, None]), tl.math.exp2(top - new_top)
    sums = tl.dot(weights.to(v.dtype), v, sums * shrink[:, None])
    return new_top, total * shrink + tl.sum(weights, 1), sums


@triton.jit
def load(x, first, length, count: tl.constexpr, size: tl.constexpr, tma: tl.constexpr):
    if tma:
        tile = x.load([first, 0])
    else:
        rows = first + tl.arange(0, count)[:, None]
        tile = tl.load(x + rows * size + tl.arange(0, size)[None, :], rows < length, 0.0)
    return tile


@triton.jit
def window(
    query, key, value, out, length, side, scale,
    size: tl.constexpr, m: tl.constexpr, n: tl.constexpr, tma: tl.constexpr,
):  # fmt: skip
    first = tl.program_id(0) * m
    rows = first + tl.arange(0, m)
    q = load(query, first, length, m, size, tma)
    top, total = tl.full([m], -1e30, tl.float32), tl.zeros([m], tl.float32)
    sums = tl.zeros([m, size], tl.float32)
    for at in range(tl.maximum(first - side, 0) // n * n, tl.minimum(first + m + side, length), n):
        k, v = load(key, at, length, n, size, tma), load(value, at, length, n, size, tma)
        columns = at + tl.arange(0, n)
        top, total, sums = attend(q, k, v, rows, columns, length, side, scale, top, total, sums)
    result = (sums / total[:, None]).to(q.dtype)
    if tma:
        out.store([first, 0], result)
    else:
        places = out + rows[:, None] * size + tl.arange(0, size)[None, :]
        tl.store(places, result, rows[:, None] < length)


def compiled(architecture, dtype, size, tma):
    tensors = {
        name: f"tensordesc<{dtype}[{rows},{size}]>" if tma else f"*{dtype}"
        for name, rows in {"query": ROWS, "key": COLUMNS, "value": COLUMNS, "out": ROWS}.items()
    }
    constants = {"size": size, "m": ROWS, "n": COLUMNS, "tma": tma}
    signature = tensors | {"length": "i32", "side": "i32", "scale": "fp32"}
    aligned = {} if tma else {(i,): [["tt.divisibility", 16]] for i in range(4)}
    kernel = triton.compile(
        ASTSource(window, signature | dict.fromkeys(constants, "constexpr"), constants, aligned),
        target=GPUTarget("cuda", architecture, 32),
        options={"num_warps": 4, "num_stages": 3},
    )
    fields = {"dtype": dtype, "size": size, "tma": tma, "shared": kernel.metadata.shared}
    return fields | {"ptx": kernel.asm["ptx"]}


if __name__ == "__main__":
    os.environ["TRITON_DISABLE_LINE_INFO"] = "1"  # It would hold this file's path.
    kernels = {
        "mma_bfloat16": compiled(80, "bf16", 64, False),
        "mma_float16": compiled(80, "fp16", 64, False),
        "mma_tf32": compiled(80, "fp32", 32, False),
        "wgmma_bfloat16": compiled(90, "bf16", 64, False),
        "wgmma_float16": compiled(90, "fp16", 32, False),
        "tma_bfloat16": compiled(90, "bf16", 64, True),
    }
    text = json.dumps(kernels, indent=1)
    Path(__file__).with_name("triton.json.xz").write_bytes(lzma.compress(text.encode()))
