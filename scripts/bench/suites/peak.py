"""The share of the processor's measured multiply-add peak that goes into in-band work."""

from collections.abc import Iterator

import limits
import peers
from harness import Figure, amount, time_calls

#: Products per visible pair: 2 forward, and 5 more backward, whatever the kernels really do.
PRODUCTS = {False: 2, True: 7}


def run(quick: bool) -> Iterator[Figure]:
    name, (loop, loop_flops) = limits.target().name, limits.multiply_adds()
    inputs = peers.random_inputs(512 if quick else 4096)
    _, heads, length, size = inputs[0].shape
    for window in (256, 64):
        pairs = heads * (length * (2 * window + 1) - window * (window + 1))
        for backward, products in PRODUCTS.items():
            call = peers.as_call(peers.ours(window), inputs, backward)
            times = time_calls({"loop": loop, "attention": call}, seconds=2)
            peak, reached = (
                loop_flops / times["loop"],
                2 * products * size * pairs / times["attention"],
            )
            yield amount(
                f"Window {window}, {peers.pass_name(backward)}",
                100 * reached / peak,
                "% of peak",
                f"{reached / 1e9:.0f} of {peak / 1e9:.0f} GFLOP/s with {name}",
                at_least=None if backward else {256: 80, 64: 68}[window],
            )
