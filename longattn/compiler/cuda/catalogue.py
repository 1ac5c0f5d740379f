"""Every CUDA kernel that the wheel holds. Importing this needs no TVM."""

from longattn._spec import Kernel


def kernels() -> list[Kernel]:
    """Return all kernels, one family to a line."""
    return [
        *_tiled(),
        *_gather(),
        *_products(),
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


def _products() -> list[Kernel]:
    threads = {"threads": 128}, {"threads": (64, 128, 256)}
    band = {"rows": 64, "columns": 64}, {"rows": (32, 64), "columns": (32, 64)}
    linear = {"rows": 128, "columns": 16}, {"rows": (32, 64, 128), "columns": (16, 32)}
    outer = {"rows": 32, "columns": 32}, {"rows": (16, 32), "columns": (32, 64)}
    families = (
        ("band_scores", "band:scores", *band),
        ("band_sum", "band:weighted_sum", *band),
        ("table_scores", "table:scores", *threads),
        ("table_sum", "table:weighted_sum", *threads),
        ("block_product", "linear:product", *linear),
        ("block_outer_product", "linear:outer_product", *outer),
    )
    return [
        Kernel(
            f"{name}_{dtype}", f"longattn.compiler.cuda.{generator}", {"dtype": dtype}, tile, space
        )
        for name, generator, tile, space in families
        for dtype in ("float32", "float64", "float16", "bfloat16")
    ]
