"""Descriptions of which keys each query sees."""

from longattn.patterns._base import Pattern
from longattn.patterns._block_sparse import BlockSparse
from longattn.patterns._graph import Graph
from longattn.patterns._neighborhood import Neighborhood
from longattn.patterns._ranges import Ranges
from longattn.patterns._select import Select
from longattn.patterns._window import Window

__all__ = ["BlockSparse", "Graph", "Neighborhood", "Pattern", "Ranges", "Select", "Window"]
