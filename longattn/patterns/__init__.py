"""Descriptions of which keys each query sees."""

from longattn.patterns._block_sparse import BlockSparse
from longattn.patterns._graph import Graph

__all__ = ["BlockSparse", "Graph"]
