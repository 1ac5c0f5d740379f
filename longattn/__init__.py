"""Sparse attention for long sequences in PyTorch, compiled ahead of time."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from longattn.patterns import BlockSparse, Graph

__version__ = "0.1.0"
__all__ = ["BlockSparse", "Graph"]

# Imported on first use, because the build side lives in this package and has no torch.
_MODULES = {
    "BlockSparse": "longattn.patterns",
    "Graph": "longattn.patterns",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'longattn' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(_MODULES[name]), name)
    return globals()[name]
