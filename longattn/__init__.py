"""Sparse attention for long sequences in PyTorch, compiled ahead of time."""

from importlib.util import find_spec as _find_spec
from typing import TYPE_CHECKING

from longattn._version import __version__ as __version__

__all__ = [
    "Alibi",
    "BlockSparse",
    "BlockSparseLinear",
    "Graph",
    "Masks",
    "Neighborhood",
    "Pattern",
    "Ranges",
    "RelativeBias",
    "Select",
    "Window",
    "attention",
    "block_sparse_linear",
    "merge",
]

# The build side lives in this package too, and runs where there is no torch. Where there is,
# importing registers the operators, which exported programs rely on.
if TYPE_CHECKING or _find_spec("torch"):
    from longattn import distributed as distributed
    from longattn._biases import Alibi, RelativeBias
    from longattn._linear import BlockSparseLinear, block_sparse_linear
    from longattn._masks import Masks
    from longattn._merge import merge
    from longattn.functional import attention
    from longattn.ops import slots as _slots  # noqa: F401
    from longattn.patterns import BlockSparse, Graph, Neighborhood, Pattern, Ranges, Select, Window
else:

    def __getattr__(name: str) -> object:
        if name in __all__:
            raise ImportError(f"longattn.{name} needs torch. Install it with: pip install torch")
        raise AttributeError(f"module 'longattn' has no attribute {name!r}")
