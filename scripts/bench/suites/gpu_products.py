"""`diagonaled_mm` and `block_sparse_linear` on a GPU, in bfloat16 and CUDA graphs."""

import functools
from collections.abc import Iterator

import peers
import torch
import torch.nn.functional as F
from harness import OURS, Figure, speedup

import longattn
from suites import _gpu, diagonaled_mm, gpu_window
from suites.block_sparse_linear import pruned_weight

DEVICE = "cuda"
BLOCK, DENSITY = 32, 0.1


def run(quick: bool) -> Iterator[Figure]:
    length, heads = (512, 1) if quick else (4096, 12)
    inputs = [x.transpose(1, 2) for x in _gpu.random_inputs(*[(1, length, heads, 64)] * 3)]
    chunks = functools.partial(gpu_window.sliding_chunks, length, diagonaled_mm.WINDOW, inputs[0])
    makers: _gpu.Makers = {OURS: lambda: diagonaled_mm.diagonaled, "torch in chunks": chunks}
    for backward in False, True:
        case = f"`diagonaled_mm`, {length:,} tokens, {peers.pass_name(backward)}"
        yield speedup(case, _gpu.times_of(makers, inputs, backward, True, case))

    side = 128 if quick else 4096
    dense = pruned_weight((side, side), BLOCK, DENSITY)
    weights = dense.to_sparse_bsr((BLOCK, BLOCK)), dense
    sparse, dense = (x.to(DEVICE, torch.bfloat16) for x in weights)
    makers = {
        OURS: _gpu.given(longattn.block_sparse_linear, weight=sparse),
        "dense": _gpu.given(F.linear, weight=dense),
    }
    for rows in 1, side:
        case = f"{rows} x weight {side}x{side}, block {BLOCK}, density {DENSITY}, against dense"
        inputs = _gpu.random_inputs((rows, side))
        yield speedup(case, _gpu.times_of(makers, inputs, False, True, case))
