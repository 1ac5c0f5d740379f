"""Every CUDA kernel that the wheel holds. Importing this needs no TVM."""

from longattn._spec import Kernel


def kernels() -> list[Kernel]:
    """Return all kernels, one family to a line."""
    return [
        *_tiled(),
    ]


def _tiled() -> list[Kernel]:
    return []
