"""The generations of GPUs that have tiled kernels of their own, for half precision."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from longattn._spec.signatures.attention import SLOPE

#: These kernels take none of these tensors, and no other values of these scalars.
ABSENT = "positions", "half_bias", "cells", "marks", "lines"
ABSENT_BY_KEY = *ABSENT, "boxes"  # For the keys' gradients.
FIXED = {"fold": 1, "spread": 1, "suspend": 0, "laps": 1, "bias_kind": SLOPE}


class Generation(NamedTuple):
    """Its kernels may use all its instructions, and so run on no other card, not even a later."""

    variable: str  # Of the environment. At 0, the general kernels serve.
    capability: tuple[int, int]
    product: str  # The machine instruction that the audit looks for.
    shared_bytes: int  # The most that a block may have.
    #: By padded head size, a tile for the forward pass, the queries' and the keys' gradients: rows,
    #: columns, blocks to a multiprocessor, and how many tiles of columns fit in shared memory.
    tiles: Mapping[int, Sequence[tuple[int, int, int, int]]]

    @property
    def architecture(self) -> str:
        """As nvcc spells it. Its kernels' names end in this."""
        return "sm_{}{}a".format(*self.capability)


HOPPER = Generation(
    "LONGATTN_HOPPER",
    capability=(9, 0),
    product="HGMMA",
    shared_bytes=227 * 1024,
    tiles={
        64: ((64, 64, 4, 2), (64, 64, 4, 2), (64, 64, 3, 2)),
        128: ((128, 64, 2, 2), (64, 64, 2, 2), (64, 64, 2, 2)),
        256: ((128, 64, 1, 2), (64, 64, 1, 2), (64, 64, 1, 2)),
    },
)
GENERATIONS = {each.architecture: each for each in (HOPPER,)}


def architecture_of(kernel: str) -> str:
    """Return the one architecture that a kernel is for, or "" if it is for all."""
    return next((name for name in GENERATIONS if kernel.endswith(f"_{name}")), "")
