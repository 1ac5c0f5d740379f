"""The three ways down from `longattn.attention`, and the operators that are the longest of them.

Exported programs name these operators, so their schemas may only gain trailing defaults.
"""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor
from torch._C import _is_any_autocast_enabled

from longattn import _checks
from longattn.ops import _attention_rules as rules
from longattn.ops._backends.interface import Adjacency, Inputs, Traversal, empty_output
from longattn.ops._call import TENSORS, Call, Options, Results, sink_gradient
from longattn.ops._dispatch import DIRECT, DISPATCHED, way_down
from longattn.ops._operator import Operator

_INPUTS = "Tensor query, Tensor key, Tensor value"
_RESULTS = "Tensor out, Tensor lse, Tensor grad_out, Tensor? grad_lse"
_SETTINGS = (
    "Tensor? sinks, Tensor? key_mask, Tensor? global_mask, Tensor? query_ids, Tensor? key_ids, "
    "Tensor? seed, float? scale, float softcap, float dropout_p, "
    "SymInt left, SymInt right, SymInt[] dilation, SymInt q_offset, SymInt block_size, "
    "Tensor? pointers, Tensor? indices, Tensor? transposed_pointers, Tensor? transposed_indices, "
    "bool from_end=False, bool causal_globals=False"
)
_NUMBERS = {int, float, type(None)}
_MOST_PLANS = 256
_plans: dict[Hashable, Call] = {}


def planned(
    inputs: Inputs, band: Hashable, numbers: tuple[Any, ...]
) -> tuple[Hashable, tuple[Tensor, Tensor] | None]:
    """Repeat an earlier call that had no other tensors, and passed all checks with these sizes.

    Returns the results if there was one, and else the `plan` to give to `attention`, if any.
    """
    query, key, value = inputs
    way = way_down(query, key, value)
    if way == DISPATCHED or _is_any_autocast_enabled():
        return None, None
    types = tuple(map(type, numbers))
    if not _NUMBERS.issuperset(types) or numbers[-1]:  # Dropout draws a seed.
        return None, None
    plan = (
        *(band, numbers, types, query.shape, key.shape, value.shape),
        *(query.dtype, key.dtype, value.dtype, query.device, key.device, value.device),
    )
    if (call := _plans.get(plan)) is None:
        return plan, None
    return None, call.forward(inputs) if way == DIRECT else _record(*inputs, None, call)


def attention(
    inputs: Inputs, traversal: Traversal, options: Options, plan: Hashable = None
) -> tuple[Tensor, Tensor]:
    """Return the output and the log-sum-exp of checked inputs."""
    way = way_down(*inputs, *options.tensors())
    if way == DISPATCHED:
        return _forward.dispatched(*inputs, *flatten(traversal, options))
    call = Call(inputs, traversal, options)
    if plan is not None:
        if len(_plans) >= _MOST_PLANS:
            _plans.clear()
        _plans[plan] = call
    return call.forward(inputs) if way == DIRECT else _record(*inputs, options.sinks, call)


def flatten(traversal: Traversal, options: Options) -> tuple[Any, ...]:
    """Return the operators' trailing arguments."""
    left, right, dilation, q_offset, block_size, adjacency = traversal
    pattern = left, right, list(dilation), q_offset, block_size, *(adjacency or (None,) * 4)
    return (*options[:9], *pattern, *options[9:])


def _unflatten(settings: tuple[Any, ...]) -> tuple[Traversal, Options]:
    left, right, dilation, q_offset, block_size, *tables = settings[9:18]
    adjacency = None if tables[0] is None else Adjacency(*tables)
    traversal = Traversal(left, right, tuple(dilation), q_offset, block_size, adjacency)
    return traversal, Options(*settings[:9], *settings[18:])


class _Eager(torch.autograd.Function):
    """Keeps the prepared call for the backward pass."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor]:
        inputs, call = arguments[:3], arguments[4]
        results = call.forward(inputs)
        _save(ctx, inputs, results, call.traversal, call.options, call)
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        return *_differentiate(ctx, *grads), None


# `Function.apply` adds only what `torch.func` needs, at a cost of microseconds.
_record = super(torch.autograd.Function, _Eager).apply


def _save(
    ctx: Any, inputs: Any, results: Any, traversal: Traversal, options: Options, call: Call | None
) -> None:
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*inputs, *results, *options.tensors(), *traversal.adjacency or ())
    ctx.numbers = traversal._replace(adjacency=None), options[TENSORS:], call


def _differentiate(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None) -> tuple[Any, ...]:
    query, key, value, out, lse, *tensors = ctx.saved_tensors
    traversal, numbers, call = ctx.numbers
    grad_out = out.new_zeros(()).expand_as(out) if grad_out is None else grad_out
    inputs, results = (query, key, value), Results(out, lse, grad_out, grad_lse)
    if call is not None and way_down(*inputs, grad_out, grad_lse, tensors[0]) == DIRECT:
        grads = call.backward(inputs, results)
    else:
        adjacency = Adjacency(*tensors[TENSORS:]) if tensors[TENSORS:] else None
        settings = flatten(
            traversal._replace(adjacency=adjacency), Options(*tensors[:TENSORS], *numbers)
        )
        grads = _backward.dispatched(*inputs, *results, *settings)
    return *grads, sink_gradient(tensors[0], results) if ctx.needs_input_grad[3] else None


def _checked_call(inputs: Inputs, settings: tuple[Any, ...]) -> Call:
    """A trace or an exported program brings other inputs than those that `attention` checked."""
    traversal, options = _unflatten(settings)
    _, _, queries, keys = sizes = _checks.inputs(*inputs, converted=True)
    q_offset = traversal.q_offset + (keys - queries if options.from_end else 0)
    _checks.companions(inputs[0], sizes, q_offset, *options[:5])
    return Call(inputs, traversal, options)


def _refuse_second_derivative(ctx: Any, *grads: Tensor) -> tuple[Tensor, ...]:
    raise NotImplementedError(
        "longattn.attention has no second derivative. Detach its gradients, or use "
        "torch's math attention for the layers that need one."
    )


def _fake_forward(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    lse = query.new_empty(query.shape[:3], dtype=torch.float32)
    return empty_output(query, value.shape[3]), lse


def _flops(inputs: Any, settings: tuple[Any, ...], by_key: int, by_value: int) -> int:
    """Count some products as wide as a key, and some as wide as a value, for each pair."""
    query, key, value = inputs
    width = by_key * key.shape[3] + by_value * value.shape[3]
    return 2 * width * rules.pairs(query, key, *_unflatten(settings))


# The fake results' layout follows the inputs', so compilers must keep the traced strides.
_TAGS = (torch.Tag.needs_exact_strides,)
_forward = Operator(
    f"attention({_INPUTS}, {_SETTINGS}) -> (Tensor, Tensor)",
    lambda *x: _checked_call(x[:3], x[3:]).forward(x[:3]),
    _fake_forward,
    save=lambda ctx, x, results: _save(ctx, x[:3], results, *_unflatten(x[3:]), None),
    backward=_differentiate,
    cast=("query",),  # `Call` converts as much of the keys and values as it reads.
    flops=lambda *x: _flops(x[:3], x[3:], 1, 1),
    splits=lambda *x: rules.splits(x[0], x[1], _unflatten(x[3:])[0], backward=False),
    tags=_TAGS,
)
_backward = Operator(
    f"attention_backward({_INPUTS}, {_RESULTS}, {_SETTINGS}) -> (Tensor, Tensor, Tensor)",
    lambda *x: _checked_call(x[:3], x[7:]).backward(x[:3], Results(*x[3:7])),
    lambda *x: tuple(empty_output(each, each.shape[3]) for each in x[:3]),
    backward=_refuse_second_derivative,
    flops=lambda *x: _flops(x[:3], x[7:], 3, 2),
    splits=lambda *x: rules.splits(x[0], x[1], _unflatten(x[7:])[0], backward=True),
    tags=_TAGS,
)
