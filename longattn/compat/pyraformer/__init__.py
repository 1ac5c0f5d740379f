"""Pyraformer's kernel, index tables and attention module, under their upstream names."""

from longattn.compat.pyraformer._attention import PyramidalAttention
from longattn.compat.pyraformer._graph_mm import graph_mm
from longattn.compat.pyraformer._tables import get_k_q, get_mask, get_q_k

__all__ = ["PyramidalAttention", "get_k_q", "get_mask", "get_q_k", "graph_mm"]
