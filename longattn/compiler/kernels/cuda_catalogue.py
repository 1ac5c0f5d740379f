"""Every CUDA kernel that the wheel holds. Importing this needs no TVM."""

from longattn._spec.generations import GENERATIONS, HOPPER
from longattn._spec.kernel import Kernel
from longattn._spec.signatures import attention, products
from longattn.compiler.kernels import PRODUCT_DTYPES, family

# By padded head size, a tile for each of these kernels: its rows, its columns, how many blocks
# should fit in a multiprocessor's registers, and whether the rows are held in registers.
# Larger tiles come too close to the limit of 255 registers, and spill for some architecture.
_TILED_STEPS = (
    (attention.CUDA_TILED_FORWARD, "tiled.cuda.forward:generate"),
    (attention.CUDA_TILED_BACKWARD_QUERY, "tiled.cuda.backward:query"),
    (attention.CUDA_TILED_BACKWARD_KEY, "tiled.cuda.backward:key"),
)
_HALVES = "float16", "bfloat16"
_TILE_FIELDS = ("rows", "columns", "resident", "hold")
#: A wide kernel writes so many columns a block, with that size's tile.
_WIDE_SIZES = 256, 256, 128
_TENSOR_CORE_TILES = {
    32: ((128, 32, 2, 1), (128, 32, 2, 1), (128, 32, 2, 0)),
    64: ((64, 32, 4, 1), (64, 32, 4, 0), (64, 32, 3, 0)),
    96: ((128, 32, 2, 0), (64, 32, 2, 1), (64, 32, 2, 0)),
    128: ((128, 32, 2, 0), (64, 32, 2, 1), (64, 32, 2, 0)),
    256: ((64, 32, 2, 0), (64, 16, 2, 0), (64, 16, 2, 0)),
}
# A generation's hold no rows. The last number is how many tiles of columns fit in shared memory.
_GENERATION_FIELDS = ("rows", "columns", "resident", "stages")
_GENERATION_TILES = {
    (HOPPER, 64): ((64, 64, 4, 2), (64, 64, 4, 2), (64, 64, 3, 2)),
    (HOPPER, 128): ((128, 64, 2, 2), (64, 64, 2, 2), (64, 64, 2, 2)),
    (HOPPER, 256): ((128, 64, 1, 2), (64, 64, 1, 2), (64, 64, 1, 2)),
}
_UNTUNED_TILES = ((64, 32, 1, 2),) * 3
_FLOAT32_TILES = {
    32: ((64, 64, 2, 0), (64, 32, 2, 0), (64, 32, 2, 0)),
    64: ((64, 32, 2, 0), (64, 32, 2, 0), (64, 32, 2, 0)),
    96: ((64, 32, 2, 0), (64, 16, 2, 0), (64, 16, 2, 0)),
    128: ((64, 16, 2, 0), (32, 16, 2, 0), (32, 16, 2, 0)),
    256: ((32, 16, 2, 0), (32, 8, 2, 0), (16, 8, 2, 0)),
}


def kernels() -> list[Kernel]:
    """Return all kernels."""
    return [*_tiled(), *_tiled_by_generation(), *_gather(), *_products()]


def _tiled() -> list[Kernel]:
    found = family(attention.CUDA_TILED_STATISTICS, "tiled.cuda.backward:statistics", {}, {})
    found += family(attention.CUDA_TILED_MERGE, "tiled.cuda.merge:generate", {}, {})
    tile = {"rows": 64, "columns": 32, "resident": 2}
    found += family(attention.CUDA_TILED_BACKWARD_BIAS, "tiled.cuda.backward:bias", tile, {})
    kinds = (
        (_HALVES, _TENSOR_CORE_TILES, 64, 16),
        (("float32",), _FLOAT32_TILES, 16, 8),
    )
    for dtypes, tiles, fewest_rows, fewest_columns in kinds:
        variants = [(f"_{size}", [size] * 3, 0) for size in attention.CUDA_TILED_SIZES]
        for suffix, sizes, wide in [*variants, ("_wide", _WIDE_SIZES, 1)]:
            for n, (step, size) in enumerate(zip(_TILED_STEPS, sizes, strict=True)):
                tile = dict(zip(_TILE_FIELDS, tiles[size][n], strict=True))
                space = {
                    "rows": _around(tile["rows"], fewest_rows),
                    "columns": _around(tile["columns"], fewest_columns),
                    "resident": tuple(sorted({1, 2, 3, tile["resident"]})),
                    "hold": (0,) if wide or dtypes == ("float32",) else (0, 1),
                }
                found += family(*step, tile, space, dtypes, suffix, size=size, wide=wide)
    tile = dict(zip(_TILE_FIELDS, (attention.CUDA_SHORT_ROWS, 64, 2, 0), strict=True))
    space = {"columns": (32, 64), "resident": (1, 2, 3), "hold": (0, 1)}
    return found + family(*_TILED_STEPS[0], tile, space, _HALVES, "_128_short", size=128)


def _tiled_by_generation() -> list[Kernel]:
    space = {
        "rows": (64, 128),
        "columns": (32, 64, 128),
        "resident": (1, 2, 3, 4),
        "stages": (2, 3),
    }
    found = []
    for name, generation in GENERATIONS.items():
        for size in generation.sizes:
            tiles = _GENERATION_TILES.get((generation, size), _UNTUNED_TILES)
            for step, values in zip(_TILED_STEPS, tiles, strict=True):
                tile, suffix = dict(zip(_GENERATION_FIELDS, values, strict=True)), f"_{size}_{name}"
                found += family(*step, tile, space, _HALVES, suffix, size=size, architecture=name)
    return found


def _around(side: int, least: int) -> list[int]:
    """The tuner drops a tile that spills, or that needs too much shared memory."""
    return [other for other in (side // 2, side, side * 2) if least <= other <= 128]


def _gather() -> list[Kernel]:
    space, found = {"threads": (64, 128, 256), "edges": (1, 2, 4)}, []
    for signature, generator in (
        (attention.CUDA_GATHER_FORWARD, "forward"),
        (attention.CUDA_GATHER_BACKWARD_QUERIES, "backward_queries"),
        (attention.CUDA_GATHER_BACKWARD_KEYS, "backward_keys"),
    ):
        for suffix, elements, edges in ("", 8, 2), ("_wide", 24, 1):
            tile, path = {"threads": 128, "edges": edges}, f"gather.cuda.gather:{generator}"
            found += family(signature, path, tile, space, suffix=suffix, elements=elements)
    return found


def _products() -> list[Kernel]:
    threads = {"threads": 128}, {"threads": (64, 128, 256)}
    band = {"rows": 64, "columns": 64}, {"rows": (32, 64), "columns": (32, 64)}
    linear = {"rows": 128, "columns": 16}, {"rows": (32, 64, 128), "columns": (16, 32)}
    outer = {"rows": 32, "columns": 32}, {"rows": (16, 32), "columns": (32, 64)}
    found = []
    for signature, generator, tile, space in (
        (products.BAND_SCORES, "band:scores", *band),
        (products.BAND_SUM, "band:weighted_sum", *band),
        (products.TABLE_SCORES, "table:scores", *threads),
        (products.TABLE_SUM, "table:weighted_sum", *threads),
        (products.BLOCK_PRODUCT, "blocks:product", *linear),
        (products.BLOCK_OUTER_PRODUCT, "blocks:outer_product", *outer),
    ):
        found += family(signature, f"products.cuda.{generator}", tile, space, PRODUCT_DTYPES)
    return found
