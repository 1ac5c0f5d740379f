"""The three ways down from `longattn.attention`, and the operators that are the longest of them.

Exported programs name these operators, so their schemas may only gain trailing defaults.
"""

import operator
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
from longattn.ops._operator import Operator, recorder

_INPUTS = "Tensor query, Tensor key, Tensor value"
_RESULTS = "Tensor out, Tensor lse, Tensor grad_out, Tensor? grad_lse"
_SETTINGS = (
    "Tensor? sinks, Tensor? key_mask, Tensor? global_mask, Tensor? query_ids, Tensor? key_ids, "
    "Tensor? seed, float? scale, float softcap, float dropout_p, "
    "SymInt left, SymInt right, SymInt[] dilation, SymInt q_offset, SymInt block_size, "
    "Tensor? pointers, Tensor? indices, Tensor? transposed_pointers, Tensor? transposed_indices, "
    "bool from_end=False, bool causal_globals=False"
)
_OPTIONS = Options._fields.index("from_end")  # So many come before the pattern's nine arguments.
_NUMBERS = {int, float, type(None)}
_MOST_PLANS = 256
#: The last call of each kind, with the shapes of its keys and values and its `q_offset`.
_plans: dict[Hashable, tuple[tuple[Any, ...], Call]] = {}


def planned(
    inputs: Inputs, band: Hashable, q_offset: Any, numbers: tuple[Any, ...]
) -> tuple[Hashable, tuple[Tensor, Tensor] | None]:
    """Repeat an earlier call that had no other tensors, and passed all checks.

    Returns the results if there was one. If not, returns any `plan` to give to `attention`.
    """
    query, key, value = inputs
    way, types = way_down(query, key, value), (type(q_offset), *map(type, numbers))
    if way == DISPATCHED or _is_any_autocast_enabled() or not _NUMBERS.issuperset(types):
        return None, None
    if numbers[-1] or query is None or key is None or value is None:  # Dropout draws a seed.
        return None, None
    kind = band, numbers, types, query.shape, query.dtype, key.dtype, value.dtype
    plan = (kind, query.device, key.device, value.device), (key.shape, value.shape, q_offset)
    sizes, call = _plans.get(plan[0], (None, None))
    if call is None or (sizes != plan[1] and q_offset is not None):
        return plan, None
    if sizes != plan[1]:  # A cache has grown.
        _, _, queries, keys = _checks.inputs(query, key, value)
        call = Call(inputs, call.traversal._replace(q_offset=keys - queries), call.options)
        _plans[plan[0]] = plan[1], call
    return None, call.forward(inputs) if way == DIRECT else _record(*inputs, None, call, _run)


def attention(
    inputs: Inputs, traversal: Traversal, options: Options, plan: Any = None
) -> tuple[Tensor, Tensor]:
    """Return the output and the log-sum-exp of checked inputs."""
    way = way_down(*inputs, *options.tensors())
    if way == DISPATCHED:
        return _forward.dispatched(*inputs, *flatten(traversal, options))
    call = Call(inputs, traversal, options)
    if plan is not None:
        if len(_plans) >= _MOST_PLANS:
            _plans.clear()
        _plans[plan[0]] = plan[1], call
    return call.forward(inputs) if way == DIRECT else _record(*inputs, options.sinks, call, _run)


def flatten(traversal: Traversal, options: Options) -> tuple[Any, ...]:
    """Return the operators' trailing arguments."""
    left, right, dilation, q_offset, block_size, adjacency = traversal
    pattern = left, right, list(dilation), q_offset, block_size, *(adjacency or (None,) * 4)
    return (*options[:_OPTIONS], *pattern, *options[_OPTIONS:])


def _unflatten(settings: tuple[Any, ...]) -> tuple[Traversal, Options]:
    left, right, dilation, q_offset, block_size, *tables = settings[_OPTIONS : _OPTIONS + 9]
    adjacency = None if tables[0] is None else Adjacency(*tables)
    traversal = Traversal(left, right, tuple(dilation), q_offset, block_size, adjacency)
    return traversal, Options(*settings[:_OPTIONS], *settings[_OPTIONS + 9 :])


def _run(query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, call: Call) -> Any:
    return call.forward((query, key, value))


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
    direct = call is not None and way_down(*inputs, grad_out, grad_lse, *tensors) == DIRECT
    # Hooks on saved tensors, as in checkpointing, may bring back other masks or another seed.
    if direct and all(map(operator.is_, tensors, call.options.tensors())):
        grads = call.backward(inputs, results)
    else:
        adjacency = Adjacency(*tensors[TENSORS:]) if tensors[TENSORS:] else None
        saved = traversal._replace(adjacency=adjacency), Options(*tensors[:TENSORS], *numbers)
        if direct:
            grads = Call(inputs, *saved).backward(inputs, results)
        else:
            grads = _backward.dispatched(*inputs, *results, *flatten(*saved))
    return *grads, sink_gradient(tensors[0], results) if ctx.needs_input_grad[3] else None


def _checked_call(inputs: Inputs, settings: tuple[Any, ...]) -> Call:
    """A trace or an exported program brings other inputs than those that `attention` checked."""
    traversal, options = _unflatten(settings)
    _, _, queries, keys = sizes = _checks.inputs(*inputs, converted=True)
    q_offset = traversal.q_offset + (keys - queries if options.from_end else 0)
    _checks.companions(inputs[0], sizes, q_offset, *options.tensors()[:-1])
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


# Eager autograd keeps the prepared call, the last argument, for the backward pass.
_record = recorder(
    "attention",
    lambda ctx, x, results: _save(ctx, x[:3], results, x[4].traversal, x[4].options, x[4]),
    _differentiate,
)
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
