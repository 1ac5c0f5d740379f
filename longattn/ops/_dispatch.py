"""When a call may skip torch's dispatcher, which costs more than a small kernel does."""

import torch
from torch import Tensor
from torch.autograd import forward_ad

_PLAIN = (Tensor, torch.nn.Parameter)


def can_bypass(*tensors: Tensor | None) -> bool:
    """Tell whether nothing could notice if an operator's implementation were called directly.

    Raises if a tensor carries a forward-mode tangent, which an operator would silently drop.
    """
    if torch.compiler.is_compiling():
        return False
    if forward_ad._current_level >= 0:
        _refuse_tangents(tensors)
    if (
        torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or torch.autograd.profiler._is_profiler_enabled
    ):
        return False
    recording = torch.is_grad_enabled()
    for tensor in tensors:
        if tensor is not None and (
            type(tensor) not in _PLAIN
            or (recording and tensor.requires_grad)
            or tensor.is_neg()
            or tensor.is_meta
        ):
            return False
    return True


def _refuse_tangents(tensors: tuple[Tensor | None, ...]) -> None:
    if any(x is not None and forward_ad.unpack_dual(x).tangent is not None for x in tensors):
        raise NotImplementedError(
            "longattn has no forward-mode derivatives, but an input carries a tangent. "
            "Use backward(), or torch.autograd.grad."
        )
