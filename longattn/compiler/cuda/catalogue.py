"""Every CUDA kernel that the wheel holds. Importing this needs no TVM."""

from longattn._spec import Kernel


def kernels() -> list[Kernel]:
    """Return all kernels, one family to a line."""
    return [
        *_tiled(),
        *_gather(),
    ]


def _tiled() -> list[Kernel]:
    return []


def _gather() -> list[Kernel]:
    return [
        Kernel(
            f"gather_{step}_{dtype}",
            f"longattn.compiler.cuda.gather:{step}",
            options={"dtype": dtype},
            tile={"threads": 128, "edges": 2},
            space={"threads": (64, 128, 256), "edges": (1, 2, 4)},
        )
        for step in ("forward", "backward_queries", "backward_keys")
        for dtype in ("float32", "float16", "bfloat16")
    ]
