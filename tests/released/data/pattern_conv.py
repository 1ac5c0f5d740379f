"""A kernel of one's own, in one file: a pattern-sparse 3x3 convolution with padding 1.

Each filter reads a few input channels, and keeps a few of the nine taps for each:

    x         float32 (batch, channels, height, width)
    weight    float32 (filters, slots, kept)
    channels  integers (filters, slots)        the input channel of each slot
    taps      integers (filters, slots, kept)  3 * row + column

    python -m longattn.compiler kernels --kernel examples/pattern_conv.py
    python examples/pattern_conv.py conv.pt
    python -m longattn tune --kernel examples/pattern_conv.py --inputs conv.pt

The build has no torch and a user has no TVM, so each function imports what it needs.
"""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor

TILE = {"rows": 2, "vectors": 1}
SPACE = {"rows": [1, 2, 4, 8], "vectors": [1, 2, 4]}

ALIGNMENT = 16  # Rows are padded to a whole number of the widest vectors.


def generate(name: str, target: Any, rows: int, vectors: int) -> Any:
    """Sum `rows` x `vectors` output vectors in registers. Tiles at an edge repeat the last ones."""
    from tvm.tirx.script import builder as T

    from longattn.compiler.cpu.program import Function, let, local, loop, steps, tasks, unravel
    from longattn.compiler.cpu.vector import Vectors

    simd = Vectors(target)
    with Function(name) as function:
        x = function.tensor("x", "float32", ("batch", "inputs", "padded_height", "padded_width"))
        weight = function.tensor("weight", "float32", ("filters", "slots", "kept"))
        channels = function.tensor("channels", "int64", ("filters", "slots"))
        taps = function.tensor("taps", "int64", ("filters", "slots", "kept"))
        out = function.tensor("out", "float32", ("batch", "filters", "height", "width"))
        batch, filters, height, width = out.shape
        across = vectors * simd.lanes

        with tasks(batch * filters) as task:
            item, own = unravel(task, filters)
            with loop(steps(height, rows)) as down, loop(steps(width, across)) as right:
                places = [
                    (
                        let(T.min(down * rows + r, height - 1)),
                        let(T.min(right * across + v * simd.lanes, width - simd.lanes)),
                    )
                    for r in range(rows)
                    for v in range(vectors)
                ]
                sums = local((len(places),), simd.dtype)
                for n in range(len(places)):
                    sums[n] = simd.splat(0)
                with loop(weight.shape[1]) as slot, loop(weight.shape[2]) as kept:
                    tap = unravel(taps[own, slot, kept], 3)
                    plane = x.at(item, channels[own, slot]).shifted(*tap)
                    factor = let(simd.splat(weight[own, slot, kept]))
                    for n, place in enumerate(places):
                        sums[n] = simd.fma(factor, simd.load(plane, place), sums[n])
                for n, place in enumerate(places):
                    simd.store(out, (item, own, *place), sums[n])
    return function.result


def run(x: Tensor, weight: Tensor, channels: Tensor, taps: Tensor) -> Tensor:
    """Check the indices, which the kernel trusts, then launch it."""
    import torch

    from longattn import runtime

    batch, inputs, height, width = x.shape
    for name, index, count in (("channels", channels, inputs), ("taps", taps, 9)):
        if index.is_floating_point():
            raise TypeError(f"{name} must hold integers, got {index.dtype}.")
        if len(wrong := ((index < 0) | (index >= count)).nonzero()):
            at = wrong[0].tolist()
            raise ValueError(f"{name} must be in 0..{count - 1}, but {at} is {index[tuple(at)]}.")
    spare = -width % ALIGNMENT
    padded = torch.nn.functional.pad(x, (1, 1 + spare, 1, 1)).contiguous()
    out = x.new_empty(batch, len(weight), height, width + spare)
    runtime.kernel("pattern_conv")(padded, weight, channels.long(), taps.long(), out)
    return out[..., :width]


def reference(x: Tensor, weight: Tensor, channels: Tensor, taps: Tensor) -> Tensor:
    """The same sums by a dense convolution. The tuner passes float64."""
    import torch

    dense = weight.new_zeros(len(weight), x.shape[1] * 9)
    places = channels.long()[..., None] * 9 + taps
    dense.scatter_add_(1, places.flatten(1), weight.flatten(1))
    return torch.nn.functional.conv2d(x, dense.unflatten(1, (-1, 3, 3)), padding=1)


def example_inputs(size: int = 56, inputs: int = 64, filters: int = 64) -> dict[str, Tensor]:
    """A layer that keeps a quarter of its channels, and four taps of each."""
    import torch

    slots = inputs // 4
    return {
        "x": torch.randn(1, inputs, size, size),
        "weight": torch.randn(filters, slots, 4),
        "channels": torch.rand(filters, inputs).argsort()[:, :slots],
        "taps": torch.rand(filters, slots, 9).argsort()[..., :4],
    }


def main() -> None:
    """Compare with the dense convolution, and save the inputs if a file is named."""
    import torch

    torch.manual_seed(0)
    inputs = example_inputs()
    if len(sys.argv) > 1:
        torch.save(inputs, sys.argv[1])
    torch.testing.assert_close(run(**inputs), reference(**inputs), rtol=1e-4, atol=1e-4)
    print("pattern_conv agrees with the dense convolution")


if __name__ == "__main__":
    main()
