"""Run models from transformers on longattn's kernels.

`patch(model)` serves every supported model. Importing this module also registers
`attn_implementation="longattn"`, for those that use transformers' attention interface.
"""

# ruff: noqa: E402  The version is checked before our modules reach into transformers.
_OLDEST = (5, 20)
_NEEDS = "longattn.hf needs transformers {}.{} or later".format(*_OLDEST)

try:
    import transformers
except ImportError as error:
    raise ImportError(f"{_NEEDS} ({error}). Run: pip install transformers") from error
if tuple(map(int, transformers.__version__.split(".")[:2])) < _OLDEST:
    raise ImportError(
        f"{_NEEDS}; got {transformers.__version__}. Run: pip install --upgrade transformers"
    )

from longattn.hf._attention import attention_forward as _attention_forward
from longattn.hf._mask import build_mask as _build_mask
from longattn.hf._patch import patch
from longattn.hf._tables import register as _register

__all__ = ["patch"]

transformers.AttentionInterface.register("longattn", _attention_forward)
transformers.AttentionMaskInterface.register("longattn", _build_mask)
_register("longattn")
