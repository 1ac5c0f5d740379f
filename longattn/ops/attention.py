"""The operators `longattn::attention` and `longattn::attention_backward`.

Exported programs name these operators, so their schemas may only gain trailing defaults.
"""

from typing import Any

import torch
from torch import Tensor

from longattn.ops import _parts
from longattn.ops._backends.interface import Adjacency, Traversal, empty_output
from longattn.ops._dispatch import can_bypass
from longattn.ops._parts import Options

_SETTINGS = (
    "Tensor? sinks, Tensor? key_mask, Tensor? global_mask, Tensor? query_ids, Tensor? key_ids, "
    "Tensor? seed, float? scale, float softcap, float dropout_p, "
    "SymInt left, SymInt right, SymInt[] dilation, SymInt q_offset, SymInt block_size, "
    "Tensor? pointers, Tensor? indices, Tensor? transposed_pointers, Tensor? transposed_indices"
)
_INPUTS = "Tensor query, Tensor key, Tensor value"
_RESULTS = "Tensor out, Tensor lse, Tensor grad_out, Tensor? grad_lse"
# The fake results' layout follows the inputs', so compilers must keep the traced strides.
_TAGS = (torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides)

_library = torch.library.Library("longattn", "FRAGMENT")
_library.define(f"attention({_INPUTS}, {_SETTINGS}) -> (Tensor, Tensor)", tags=_TAGS)
_library.define(
    f"attention_backward({_INPUTS}, {_RESULTS}, {_SETTINGS}) -> (Tensor, Tensor, Tensor)",
    tags=_TAGS,
)


def attention(
    query: Tensor, key: Tensor, value: Tensor, traversal: Traversal, options: Options
) -> tuple[Tensor, Tensor]:
    """Return the output and the log-sum-exp of checked inputs."""
    if can_bypass(query, key, value, *options[:6]):
        return _parts.forward(query, key, value, traversal, options)
    operator = _Forward.apply if _in_transform() else torch.ops.longattn.attention.default
    return operator(query, key, value, *flatten(traversal, options))


def flatten(traversal: Traversal, options: Options) -> tuple[Any, ...]:
    """Return the operators' trailing arguments."""
    left, right, dilation, q_offset, block_size, adjacency = traversal
    tables = (None,) * 4 if adjacency is None else adjacency
    return (*options, left, right, list(dilation), q_offset, block_size, *tables)


def _unflatten(settings: tuple[Any, ...]) -> tuple[Traversal, Options]:
    *options, left, right, dilation, q_offset, block_size = settings[:-4]
    adjacency = None if settings[-1] is None else Adjacency(*settings[-4:])
    return Traversal(left, right, tuple(dilation), q_offset, block_size, adjacency), Options(
        *options
    )


def _forward(query: Tensor, key: Tensor, value: Tensor, *settings: Any) -> tuple[Tensor, Tensor]:
    return _parts.forward(query, key, value, *_unflatten(settings))


def _backward(*arguments: Any) -> _parts.Triple:
    query, key, value, out, lse, grad_out, grad_lse = arguments[:7]
    grad_lse = None if grad_lse is None else grad_lse.contiguous()
    results = out, lse.contiguous(), grad_out, grad_lse
    return _parts.backward((query, key, value), results, *_unflatten(arguments[7:]))


def _fake_forward(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    lse = query.new_empty(query.shape[:3], dtype=torch.float32)
    return empty_output(query, value.shape[3]), lse


def _fake_backward(*arguments: Any) -> tuple[Tensor, ...]:
    return tuple(empty_output(x, x.shape[3]) for x in arguments[:3])


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*output, *(x if isinstance(x, Tensor) else None for x in inputs))
    ctx.numbers = [None if isinstance(x, Tensor) else x for x in inputs]


def _differentiate(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None) -> tuple[Any, ...]:
    out, lse, *tensors = ctx.saved_tensors
    inputs = [number if x is None else x for x, number in zip(tensors, ctx.numbers, strict=True)]
    query, key, value, *settings = inputs
    if grad_out is None:
        grad_out = out.new_zeros(()).expand_as(out)
    results = out, lse, grad_out, grad_lse
    operator = _Backward.apply if _in_transform() else torch.ops.longattn.attention_backward.default
    grads = operator(query, key, value, *results, *settings)
    grad_sinks = _parts.sink_gradient(settings[0], *results) if ctx.needs_input_grad[3] else None
    return (*grads, grad_sinks, *[None] * (len(settings) - 1))


def _refuse_second_derivative(ctx: Any, *grads: Tensor) -> None:
    raise NotImplementedError(
        "longattn.attention has no second derivative. Detach its gradients, or use "
        "torch's math attention for the layers that need one."
    )


def _in_transform() -> bool:
    """`torch.func` cannot differentiate an operator, so it gets the two functions below."""
    if torch.compiler.is_compiling() or not torch._C._are_functorch_transforms_active():
        return False
    functorch = torch._C._functorch
    transforms = [level.key() for level in functorch.get_interpreter_stack()]
    return functorch.TransformType.Functionalize not in transforms  # It takes only operators.


class _Forward(torch.autograd.Function):
    generate_vmap_rule = True
    setup_context = staticmethod(_save)
    backward = staticmethod(_differentiate)

    @staticmethod
    def forward(*arguments: Any) -> Any:
        return torch.ops.longattn.attention.default(*arguments)


class _Backward(torch.autograd.Function):
    generate_vmap_rule = True
    backward = staticmethod(_refuse_second_derivative)

    @staticmethod
    def forward(*arguments: Any) -> Any:
        return torch.ops.longattn.attention_backward.default(*arguments)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        """Save nothing: there is no derivative to save it for."""


_library.impl("attention", _forward, "CompositeExplicitAutograd")
_library.impl("attention_backward", _backward, "CompositeExplicitAutograd")
torch.library.register_fake("longattn::attention", _fake_forward, lib=_library)
torch.library.register_fake("longattn::attention_backward", _fake_backward, lib=_library)
torch.library.register_autograd(
    "longattn::attention", _differentiate, setup_context=_save, lib=_library
)
torch.library.register_autograd(
    "longattn::attention_backward", _refuse_second_derivative, lib=_library
)
