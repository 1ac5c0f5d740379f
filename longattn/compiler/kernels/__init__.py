"""The kernels, by family. Each has a loop nest for the CPU and one for CUDA."""

from collections.abc import Mapping, Sequence

from longattn._spec.kernel import Kernel, Parameters
from longattn._spec.signatures import Signature

ATTENTION_DTYPES = ("float32", "float16", "bfloat16")
PRODUCT_DTYPES = ("float32", "float64", "float16", "bfloat16")


def family(
    signature: Signature,
    generator: str,
    tile: Parameters,
    space: Mapping[str, Sequence[int]],
    dtypes: Sequence[str] = ATTENTION_DTYPES,
    suffix: str = "",
    **options: int | str,
) -> list[Kernel]:
    """Return a kernel for each dtype. `generator` is "module:function" within this package."""
    path = f"{__name__}.{generator}"
    return [
        Kernel(f"{signature.name}_{dtype}{suffix}", path, {"dtype": dtype, **options}, tile, space)
        for dtype in dtypes
    ]
