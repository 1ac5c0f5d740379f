"""Drop-in replacements for the attention code of allenai/longformer."""

from longattn.compat.longformer._diagonals import diagonaled_mm, mask_invalid_locations
from longattn.compat.longformer._self_attention import LongformerSelfAttention
from longattn.compat.longformer._sliding_chunks import (
    pad_to_window_size,
    sliding_chunks_matmul_pv,
    sliding_chunks_matmul_qk,
)

__all__ = [
    "LongformerSelfAttention",
    "diagonaled_mm",
    "mask_invalid_locations",
    "pad_to_window_size",
    "sliding_chunks_matmul_pv",
    "sliding_chunks_matmul_qk",
]
