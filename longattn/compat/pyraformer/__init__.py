"""Pyraformer's kernel, index tables and attention module, under their upstream names."""

from longattn.compat.pyraformer._tables import get_k_q, get_mask, get_q_k

__all__ = ["get_k_q", "get_mask", "get_q_k"]
