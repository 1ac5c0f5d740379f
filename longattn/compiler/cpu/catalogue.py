"""Every CPU kernel, with its default tile for each target."""

from longattn._spec import CpuTarget, Kernel


def kernels(target: CpuTarget) -> list[Kernel]:
    """Return the kernels of one target's library."""
    return []
