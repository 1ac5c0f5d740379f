"""When a call may skip torch's dispatcher, which costs more than a small kernel does."""

import torch
from torch import Tensor
from torch._C import (
    _are_functorch_transforms_active,
    _is_torch_function_mode_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
    is_grad_enabled,
)
from torch.autograd import forward_ad, profiler
from torch.compiler import is_compiling
from torch.overrides import _get_current_function_mode_stack

#: The ways down: the implementation itself, an `autograd.Function` around it, or the operator.
DIRECT, RECORDED, DISPATCHED = range(3)

PLAIN = (Tensor, torch.nn.Parameter)


def way_down(*tensors: Tensor | None) -> int:
    """Return the shortest way to a kernel that nothing could tell from a call of its operator."""
    if (
        is_compiling()
        or _len_torch_dispatch_stack()
        or (_is_torch_function_mode_enabled() and not _only_sets_the_device())
        or _are_functorch_transforms_active()
        or _is_tracing()
        or profiler._is_profiler_enabled
        or forward_ad._current_level >= 0
    ):
        return DISPATCHED
    way = DIRECT
    for tensor in tensors:
        if tensor is None:
            continue
        # The memory of these does not hold their values. Autograd makes most of them: batched
        # gradients, tensors that outlive a transform, and the lazy zeros that `sgn` passes back.
        if type(tensor) not in PLAIN or tensor.is_neg():
            return DISPATCHED
        try:
            if not tensor.data_ptr() and (tensor.is_meta or tensor._is_zerotensor()):
                return DISPATCHED
        except RuntimeError:  # It has no storage.
            return DISPATCHED
        if tensor.requires_grad:
            way = RECORDED
    return way if way and is_grad_enabled() else DIRECT


def _only_sets_the_device() -> bool:
    """`torch.device` as a context, and `torch.set_default_device`, are modes too."""
    return all(
        type(mode).__name__ == "DeviceContext" for mode in _get_current_function_mode_stack()
    )


def refuse_tangents(arguments: tuple[object, ...]) -> None:
    """Raise if a tensor carries a forward-mode tangent, which a kernel would silently drop."""
    if forward_ad._current_level >= 0 and any(
        isinstance(x, Tensor) and forward_ad.unpack_dual(x).tangent is not None for x in arguments
    ):
        raise NotImplementedError(
            "longattn has no forward-mode derivatives, but an input carries a tangent. "
            "Use backward(), or torch.autograd.grad."
        )
