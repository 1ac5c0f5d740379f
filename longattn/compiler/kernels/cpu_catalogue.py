"""Every CPU kernel, with its default tile for each target."""

from collections.abc import Mapping, Sequence

from longattn._spec.kernel import Kernel, Parameters
from longattn._spec.targets import CpuTarget
from longattn.compiler.kernels import product_catalogue

_PACKAGE = "longattn.compiler.kernels"
_Space = Mapping[str, Sequence[int]]


def kernels(target: CpuTarget) -> list[Kernel]:
    """Return the kernels of one target's library."""
    return [*_attention(target), *product_catalogue.kernels(target)]


def _attention(target: CpuTarget) -> list[Kernel]:
    wide = target.vector_bytes == 64
    rows, vectors = (8, 2) if wide else (4, 4) if target.registers == 32 else (4, 2)
    tiled = {"vectors": vectors, "rows": rows, "chunk": 128, "block": 1024}
    tiled_space = {
        "vectors": (1, 2, 3, 4),
        "rows": (4, 6, 8, 12) if target.registers == 32 else (3, 4, 5, 6),
        "chunk": (64, 96, 128, 192, 256),
        "block": (384, 768, 1024, 1536),
    }
    gather = {"rows": 8 if wide else 4, "vectors": 4}
    gather_space = {"rows": (2, 4, 8), "vectors": (2, 4, 8)}
    grouped = dict.fromkeys(gather, 4 if target.registers == 32 else 2)
    families: tuple[tuple[str, str, Parameters, Parameters, _Space], ...] = (
        ("tiled_forward", "tiled.cpu.forward:generate", {}, tiled, tiled_space),
        ("tiled_backward", "tiled.cpu.backward:generate", {}, tiled, tiled_space),
        ("gather_forward", "gather.cpu.gather:forward", {"heads": 1}, gather, gather_space),
        (
            "gather_grouped_forward",
            "gather.cpu.gather:forward",
            {"heads": 4},
            grouped,
            gather_space,
        ),
        ("gather_backward", "gather.cpu.gather:backward", {}, gather, gather_space),
    )
    return [
        Kernel(f"{name}_{dtype}", f"{_PACKAGE}.{generator}", {"dtype": dtype, **more}, tile, space)
        for name, generator, more, tile, space in families
        for dtype in ("float32", "float16", "bfloat16")
    ]
