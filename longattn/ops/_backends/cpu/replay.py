"""Repeats a call that took one small launch, whose Python would otherwise outlast its kernel."""

import functools

import torch
from torch import Tensor

from longattn import runtime
from longattn._spec.signatures import Signature
from longattn.ops._backends.cpu._tensors import FLOAT32
from longattn.ops._backends.launch import Arguments, name_and_absent
from longattn.runtime._loader import import_ffi


class Replay:
    """A forward launch, for other tensors with the same sizes, strides and types."""

    def __init__(self, signature: Signature, arguments: Arguments) -> None:
        query, out = arguments["query"], arguments["out"]
        self._name = name_and_absent(signature, query.dtype, None, "")[0]
        absent = _converted(signature, query.dtype)
        names, packed = [x.name for x in signature.arguments], signature.pack(absent | arguments)
        self._between = packed[names.index("key_mask") + 1 : names.index("out")]
        self._last, self._no_mask = packed[names.index("lse") + 1 :], absent["key_mask"]
        self._like = out.shape == query.shape and out.stride() == query.stride()
        self._out, self._lse = (out.shape, out.stride()), tuple(arguments["lse"].shape)

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, key_mask: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        out = torch.empty_like(query) if self._like else query.new_empty_strided(*self._out)
        lse, mask = FLOAT32.new_empty(*self._lse), self._no_mask if key_mask is None else key_mask
        kernel = runtime.kernel(self._name, None)
        kernel(query, key, value, mask, *self._between, out, lse, *self._last)
        return out, lse


@functools.cache
def _converted(signature: Signature, dtype: torch.dtype) -> Arguments:
    """Return the absent tensors in the form that a call would give them each time."""
    absent = name_and_absent(signature, dtype, None, "")[1]
    return {name: import_ffi().from_dlpack(tensor) for name, tensor in absent.items()}
