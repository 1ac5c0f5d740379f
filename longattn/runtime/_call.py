"""Calls a user's kernel. TVM's code assumes compact, aligned tensors that do not overlap."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor


class Kernel:
    """Takes the function's own arguments, with any strides, and runs on the tensors' device."""

    def __init__(self, name: str, interface: Mapping[str, Any], find: Callable[..., Any]) -> None:
        self._name, self._find = name, functools.cache(find)
        self._arguments = interface.get("arguments")  # None if the kernel reads strides itself.

    def __call__(self, *values: Any) -> Any:
        device = next((v.device for v in values if isinstance(v, Tensor)), torch.device("cpu"))
        function = self._find(device)
        if self._arguments is None:
            return function(*values)
        names = [argument["name"] for argument in self._arguments]
        if len(values) != len(names):
            raise TypeError(f"{self._name} takes ({', '.join(names)}), got {len(values)} values.")
        ready = list(map(self._compact, self._arguments, values))
        outputs = [at for at, argument in enumerate(self._arguments) if argument["written"]]
        for at in outputs:
            for other, value in enumerate(ready):
                if other not in outputs and _overlap(ready[at], value):
                    ready[other] = value.clone()
                elif other in outputs and other < at and _overlap(values[at], values[other]):
                    raise ValueError(f"The outputs {names[other]} and {names[at]} overlap.")
        # A kernel that lacks room for its intermediate results does nothing but ask for it.
        if needed := function(*ready, torch.empty(0, dtype=torch.uint8, device=device)):
            function(*ready, torch.empty(needed, dtype=torch.uint8, device=device))
        for at in outputs:
            if ready[at] is values[at]:
                torch.autograd.graph.increment_version(values[at])
            else:
                values[at].detach().copy_(ready[at])

    def _compact(self, argument: Mapping[str, Any], value: Any) -> Any:
        if argument["shape"] is None:
            return value
        if not isinstance(value, Tensor):
            raise TypeError(
                f"{self._name} takes a tensor as {argument['name']}, got {type(value)}."
            )
        if value.is_contiguous() and value.data_ptr() % 16 == 0 and not value.is_neg():
            return value
        return value.detach().clone(memory_format=torch.contiguous_format)


def _overlap(a: Tensor, b: Any) -> bool:
    """Say whether two compact tensors share memory."""
    if not (isinstance(b, Tensor) and a.is_contiguous() and b.is_contiguous()):
        return False
    return max(a.data_ptr(), b.data_ptr()) < min(a.data_ptr() + a.nbytes, b.data_ptr() + b.nbytes)
