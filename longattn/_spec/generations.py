"""The generations of GPUs that have tiled kernels of their own, for half precision."""

from typing import NamedTuple

from longattn._spec.signatures.attention import SLOPE

#: The kernels of every generation take none of these tensors, and only these values of scalars.
ABSENT = "positions", "half_bias", "cells", "marks", "lines"
ABSENT_BY_KEY = *ABSENT, "boxes"  # For the keys' gradients.
FIXED = {"fold": 1, "spread": 1, "suspend": 0, "laps": 1, "bias_kind": SLOPE}


class Generation(NamedTuple):
    """Its kernels may use all its instructions, and so run on no other card, not even a later."""

    variable: str  # Of the environment. At 0, the general kernels serve.
    capability: tuple[int, int]
    product: str  # The machine instruction that the audit looks for.
    shared_bytes: int  # The most that a block may have.
    sizes: tuple[int, ...]  # Its kernels pad a head to the next of these, which ascend.

    @property
    def architecture(self) -> str:
        """As nvcc spells it. Its kernels' names end in this."""
        return "sm_{}{}a".format(*self.capability)


HOPPER = Generation("LONGATTN_HOPPER", (9, 0), "HGMMA", 227 * 1024, sizes=(64, 128, 256))
GENERATIONS = {each.architecture: each for each in (HOPPER,)}


def architecture_of(kernel: str) -> str:
    """Return the one architecture that a kernel is for, or "" if it is for all."""
    return next((name for name in GENERATIONS if kernel.endswith(f"_{name}")), "")
