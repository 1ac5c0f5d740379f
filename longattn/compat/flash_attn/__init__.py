"""The functions of flash-attn 2, under their upstream names, for the CPU and for CUDA."""

from longattn.compat.flash_attn._functions import (
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
)
from longattn.compat.flash_attn._kvcache import flash_attn_with_kvcache
from longattn.compat.flash_attn._torch import activate_for_torch

__all__ = [
    "activate_for_torch",
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]
