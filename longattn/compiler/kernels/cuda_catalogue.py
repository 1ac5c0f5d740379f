"""Every CUDA kernel that the wheel holds. Importing this needs no TVM."""

from longattn._spec.kernel import Kernel
from longattn._spec.limits import CUDA_TILED_SIZES

# By padded head size, a tile for each of these kernels: its rows, its columns, how many blocks
# should fit in a multiprocessor's registers, and whether the rows are held in registers.
# Larger tiles come too close to the limit of 255 registers, and spill for some architecture.
_TILED_STEPS = ("forward", "backward_query", "backward_key")
_TILE_FIELDS = ("rows", "columns", "resident", "hold")
_TENSOR_CORE_TILES = {
    32: ((128, 32, 2, 1), (128, 32, 2, 1), (128, 32, 2, 0)),
    64: ((128, 32, 2, 1), (128, 32, 2, 0), (64, 64, 2, 1)),
    96: ((128, 32, 2, 0), (64, 32, 2, 1), (64, 32, 2, 0)),
    128: ((128, 32, 2, 0), (64, 32, 2, 1), (64, 32, 2, 0)),
    256: ((64, 32, 2, 0), (64, 16, 2, 0), (64, 16, 2, 0)),
}
_FLOAT32_TILES = {
    32: ((64, 64, 2, 0), (64, 32, 2, 0), (64, 32, 2, 0)),
    64: ((64, 32, 2, 0), (64, 32, 2, 0), (64, 32, 2, 0)),
    96: ((64, 32, 2, 0), (64, 16, 2, 0), (64, 16, 2, 0)),
    128: ((64, 16, 2, 0), (32, 16, 2, 0), (32, 16, 2, 0)),
    256: ((32, 16, 2, 0), (32, 8, 2, 0), (16, 8, 2, 0)),
}


def kernels() -> list[Kernel]:
    """Return all kernels, one family to a line."""
    return [
        *_tiled(),
        *_gather(),
        *_products(),
    ]


def _tiled() -> list[Kernel]:
    module, found = "longattn.compiler.kernels.tiled.cuda.tiled", []
    for dtype in ("float16", "bfloat16", "float32"):
        found.append(Kernel(f"tiled_statistics_{dtype}", f"{module}:statistics", {"dtype": dtype}))
        tiles = _FLOAT32_TILES if dtype == "float32" else _TENSOR_CORE_TILES
        found += [
            Kernel(
                f"tiled_{step}_{dtype}_{size}",
                f"{module}:{step}",
                options={"dtype": dtype, "size": size},
                tile=dict(zip(_TILE_FIELDS, tile, strict=True)),
            )
            for size in CUDA_TILED_SIZES
            for step, tile in zip(_TILED_STEPS, tiles[size], strict=True)
        ]
    return found


def _gather() -> list[Kernel]:
    return [
        Kernel(
            f"gather_{step}_{dtype}",
            f"longattn.compiler.kernels.gather.cuda.gather:{step}",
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
        ("block_product", "blocks:product", *linear),
        ("block_outer_product", "blocks:outer_product", *outer),
    )
    return [
        Kernel(
            f"{name}_{dtype}",
            f"longattn.compiler.kernels.products.cuda.{generator}",
            {"dtype": dtype},
            tile,
            space,
        )
        for name, generator, tile, space in families
        for dtype in ("float32", "float64", "float16", "bfloat16")
    ]
