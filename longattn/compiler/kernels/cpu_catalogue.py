"""Every CPU kernel, with its default tile for each target. Importing this needs no TVM."""

import itertools
from dataclasses import replace

from longattn._spec.kernel import Kernel
from longattn._spec.limits import MAX_HEAD_SIZE
from longattn._spec.signatures import attention, products
from longattn._spec.targets import EXTENSIONS, PACKED, CpuTarget
from longattn.compiler.kernels import PRODUCT_DTYPES, family

_TILED_STEPS = (
    (attention.CPU_TILED_FORWARD, "tiled.cpu.forward:generate"),
    (attention.CPU_TILED_BACKWARD, "tiled.cpu.backward:generate"),
)
_WIDTHS = {"": attention.CPU_TILED_SIZE, "_wide": MAX_HEAD_SIZE}
_TABLE_DTYPES = "int32", "int64"
_GATHER_SPACE = {"rows": (1, 2, 4, 8), "vectors": (2, 4, 8), "zone": (0, 256, 512, 1024)}
_DECODE_SPACE = {"keys": (1, 2, 3, 4, 6, 8), "vectors": (2, 3, 4, 8), "chunk": (12, 24, 32, 48, 96)}
_PRODUCT_SPACE = {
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
    """Return the kernels of one target's library, with tiles that fill its registers."""
    return [*_attention(target), *_products(target)]


def _attention(target: CpuTarget) -> list[Kernel]:
    wide, many = target.vector_bytes == 64, target.registers >= 32
    rows, vectors = (8, 2) if wide else (4, 4) if many else (4, 2)
    tile = {"vectors": vectors, "rows": rows, "chunk": 128, "block": 1024}
    space = {
        "vectors": (1, 2, 3, 4),
        "rows": (4, 6, 8, 12) if many else (3, 4, 5, 6),
        "chunk": (64, 96, 128, 192, 256),
        "block": (384, 768, 1024, 1536),
    }
    # A zone is in kilobytes. Nearly all processors with AVX-512 have 1 MB of second-level cache.
    single = {"rows": 2, "vectors": 4 if wide else 8, "zone": 512 * wide}, _GATHER_SPACE
    grouped = {"rows": 2, "vectors": 4 if many else 2, "zone": 0}, _GATHER_SPACE
    alone = {"keys": 4, "vectors": 8, "chunk": 32 if wide else 48}, _DECODE_SPACE
    together = {"keys": 4 if many else 3, "vectors": 4 if many else 3, "chunk": 24}, _DECODE_SPACE
    forward = "gather.cpu.forward:generate"
    tiled = []
    for step, (suffix, widest) in itertools.product(_TILED_STEPS, _WIDTHS.items()):
        tiled += family(*step, tile, space, suffix=suffix, widest=widest)
        if target.name in EXTENSIONS:
            own, name = space | {"rows": (4, 8)}, suffix + PACKED
            (packed,) = family(*step, tile, own, ["bfloat16"], name, widest=widest)
            tiled.append(replace(packed, extended=True))
    return [
        *tiled,
        *family(attention.CPU_DECODE, "decode.cpu:generate", *alone, bundle=1),
        *family(attention.CPU_DECODE_GROUPED, "decode.cpu:generate", *together, bundle=4),
        *family(attention.CPU_GATHER_FORWARD, forward, *single, heads=1),
        *family(attention.CPU_GATHER_GROUPED_FORWARD, forward, *grouped, heads=4),
        *family(attention.CPU_GATHER_BACKWARD, "gather.cpu.backward:generate", *single),
        *family(attention.CPU_TIDY, "gather.cpu.tidy:generate", {}, {}, _TABLE_DTYPES),
        *family(attention.CPU_MARK, "tiled.cpu.marks:generate", {}, {}, _TABLE_DTYPES),
    ]


def _products(target: CpuTarget) -> list[Kernel]:
    many = target.registers >= 32
    band = {"rows": 6 if many or target.fma else 4, "columns": 4 if many else 2, "block": 240}
    dots = {"dot_rows": 4 if many else 2, "dot_columns": 4}
    panels = {"panel_rows": 8 if many else 4, "panel_vectors": 2}
    outer = {"rows": 4 if many else 2, "columns": 4}
    found = []
    for signature, generator, tile in (
        (products.BAND_SCORES, "band:scores", band),
        (products.BAND_SUM, "band:weighted_sum", band | {"chunk": 96}),
        (products.TABLE_SCORES, "table:scores", {}),
        (products.TABLE_SUM, "table:weighted_sum", {"columns": 4}),
        (products.BLOCK_PRODUCT, "blocks:product", dots | panels),
        (products.BLOCK_OUTER_PRODUCT, "blocks:outer_product", outer),
    ):
        space = {parameter: _PRODUCT_SPACE[parameter] for parameter in tile}
        found += family(signature, f"products.cpu.{generator}", tile, space, PRODUCT_DTYPES)
    return found
