"""Run models from transformers on longattn's kernels.

Importing this module registers `attn_implementation="longattn"`. Longformer and LED do not use
that mechanism: pass them to `patch`.
"""

try:
    from transformers import AttentionInterface, AttentionMaskInterface
except ImportError as error:
    raise ImportError(
        f"longattn.hf needs transformers 5.27 or later ({error}). "
        "Install it with: pip install --upgrade transformers"
    ) from error

from longattn.hf._attention import attention_forward
from longattn.hf._mask import build_mask
from longattn.hf._patch import patch

__all__ = ["patch"]

AttentionInterface.register("longattn", attention_forward)
AttentionMaskInterface.register("longattn", build_mask)
