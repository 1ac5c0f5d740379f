"""The CPU kernels of the slot products and the block-sparse product."""

from longattn._spec.kernel import Kernel
from longattn._spec.targets import CpuTarget

_DTYPES = ("float32", "float64", "float16", "bfloat16")
_SPACE = {
    "rows": (2, 4, 6, 8),
    "columns": (2, 3, 4),
    "block": (96, 144, 240),
    "chunk": (48, 64, 96, 128),
    "dot_rows": (2, 3, 4),
    "dot_columns": (2, 4),
    "panel_rows": (4, 6, 8),
    "panel_vectors": (1, 2, 3),
}


def kernels(target: CpuTarget) -> list[Kernel]:
    """Return each product in each dtype, with tiles that fill the target's registers."""
    many = target.registers >= 32
    band = {"rows": 6 if many or target.fma else 4, "columns": 4 if many else 2, "block": 240}
    tiles = {
        ("band_scores", "band:scores"): band,
        ("band_sum", "band:weighted_sum"): band | {"chunk": 96},
        ("table_scores", "table:scores"): {},
        ("table_sum", "table:weighted_sum"): {"columns": 4},
        ("block_product", "blocks:product"): {
            "dot_rows": 4 if many else 2,
            "dot_columns": 4,
            "panel_rows": 8 if many else 4,
            "panel_vectors": 2,
        },
        ("block_outer_product", "blocks:outer_product"): {"rows": 4 if many else 2, "columns": 4},
    }
    return [
        Kernel(
            f"{name}_{dtype}",
            f"longattn.compiler.kernels.products.cpu.{generator}",
            {"dtype": dtype},
            tile,
            {parameter: _SPACE[parameter] for parameter in tile},
        )
        for (name, generator), tile in tiles.items()
        for dtype in _DTYPES
    ]
