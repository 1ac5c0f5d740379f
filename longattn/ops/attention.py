"""The three ways down from `longattn.attention`, and the operators that are the longest of them.

Exported programs name these operators, so their schemas may only gain trailing defaults.
"""

import operator
from typing import Any

import torch
from torch import Tensor

from longattn import _checks
from longattn.ops import _attention_rules as rules
from longattn.ops._backends.interface import Adjacency, Inputs, Traversal, empty_output
from longattn.ops._call import TENSORS, Call, Options, Results, sink_gradient
from longattn.ops._dispatch import DIRECT, DISPATCHED, way_down
from longattn.ops._masks import Prepared
from longattn.ops._operator import Operator, recorder

_INPUTS = "Tensor query, Tensor key, Tensor value"
_RESULTS = "Tensor out, Tensor lse, Tensor grad_out, Tensor? grad_lse"
_SETTINGS = (
    "Tensor? sinks, Tensor? key_mask, Tensor? global_mask, Tensor? query_ids, Tensor? key_ids, "
    "Tensor? seed, float? scale, float softcap, float dropout_p, "
    "SymInt left, SymInt right, SymInt[] dilation, SymInt q_offset, SymInt block_size, "
    "Tensor? pointers, Tensor? indices, Tensor? transposed_pointers, Tensor? transposed_indices, "
    "bool from_end=False, bool causal_globals=False, bool inference=False, "
    "Tensor? bias=None, int bias_kind=0, SymInt origin=0, Tensor? offsets=None, "
    "Tensor? table=None, Tensor? stops=None, SymInt key_block=0, int[] grid=[]"
)
_NAMES = [word.split()[1].partition("=")[0] for word in _SETTINGS.split(", ")]
_BIAS = 3 + _NAMES.index("bias")  # Among the forward operator's arguments.
_DIFFERENTIABLE = 2  # The first of the `Options`: sinks and bias.


def attention(
    inputs: Inputs,
    traversal: Traversal,
    options: Options,
    plan: Any = None,
    masks: Prepared | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the output and the log-sum-exp of checked inputs."""
    way = way_down(*inputs, *options.tensors(), traversal.table, traversal.stops)
    if way == DISPATCHED:
        return _forward.dispatched(*inputs, *flatten(traversal, options))
    call = Call(inputs, traversal, options, masks)
    return run(way, call, inputs, None if plan is None else plan.keep(call))


def run(way: int, call: Call, inputs: Inputs, replays: list[Any] | None) -> tuple[Tensor, Tensor]:
    """Take one of the two short ways."""
    if way == DIRECT:
        return call.forward(inputs, replays)
    return _record(*inputs, *call.options[:_DIFFERENTIABLE], call, _run)


def flatten(traversal: Traversal, options: Options) -> tuple[Any, ...]:
    """Return the operators' trailing arguments."""
    index = traversal.adjacency or (None,) * len(Adjacency._fields)
    names = *Options._fields, *Traversal._fields, *Adjacency._fields
    values = dict(zip(names, (*options, *traversal, *index), strict=True))
    values |= {"dilation": list(traversal.dilation), "grid": list(traversal.grid)}
    return tuple(values[name] for name in _NAMES)


def _unflatten(settings: tuple[Any, ...]) -> tuple[Traversal, Options]:
    values = dict(zip(_NAMES, settings, strict=True))
    index = [values[name] for name in Adjacency._fields]
    values["adjacency"] = None if index[0] is None else Adjacency(*index)
    values |= {name: tuple(values[name]) for name in ("dilation", "grid")}
    traversal = Traversal(*(values[name] for name in Traversal._fields))
    return traversal, Options(*(values[name] for name in Options._fields))


def _run(*arguments: Any) -> Any:
    return arguments[-1].forward(arguments[:3])


def _save(
    ctx: Any, inputs: Any, results: Any, traversal: Traversal, options: Options, call: Call | None
) -> None:
    ctx.set_materialize_grads(False)
    if call is not None and call.is_bare:
        ctx.save_for_backward(*inputs, *results)
        ctx.numbers = traversal, options[TENSORS:], call
        return
    tables = traversal.table, traversal.stops, *(traversal.adjacency or ())
    ctx.save_for_backward(*inputs, *results, *options.tensors(), *tables)
    if call is None:
        traversal = traversal._replace(adjacency=None, table=None, stops=None)
    ctx.numbers = traversal, options[TENSORS:], call


def _differentiate(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None) -> tuple[Any, ...]:
    query, key, value, out, lse, *tensors = ctx.saved_tensors
    traversal, numbers, call = ctx.numbers
    grad_out = out.new_zeros(()).expand_as(out) if grad_out is None else grad_out
    inputs, results = (query, key, value), Results(out, lse, grad_out, grad_lse)
    if not tensors:
        if way_down(*inputs, grad_out, grad_lse) == DIRECT:
            return call.backward(inputs, results, False)
        tensors = [None] * (TENSORS + 2)
    place = 4 if call else _BIAS
    of_bias = tensors[1] is not None and ctx.needs_input_grad[place]
    direct = call is not None and way_down(*inputs, grad_out, grad_lse, *tensors) == DIRECT
    # Hooks on saved tensors, as in checkpointing, may bring back other masks or another seed.
    own = (*call.options.tensors(), traversal.table, traversal.stops) if direct else ()
    if direct and all(map(operator.is_, tensors, own)):
        grads = call.backward(inputs, results, of_bias)
    else:
        table, stops, *index = tensors[TENSORS:]
        adjacency = Adjacency(*index) if index else None
        traversal = traversal._replace(adjacency=adjacency, table=table, stops=stops)
        saved = traversal, Options(*tensors[:TENSORS], *numbers)
        if direct:
            grads = Call(inputs, *saved).backward(inputs, results, of_bias)
        else:
            backward = _backward_with_bias if of_bias else _backward
            grads = backward.dispatched(*inputs, *results, *flatten(*saved))
    grad_sinks = sink_gradient(tensors[0], results) if ctx.needs_input_grad[3] else None
    return *grads[:3], grad_sinks, *((None,) * (place - 4) if of_bias else ()), *grads[3:]


def _checked_call(inputs: Inputs, settings: tuple[Any, ...]) -> Call:
    """A trace or an exported program brings other inputs than those that `attention` checked."""
    traversal, options = _unflatten(settings)
    _, _, queries, keys = sizes = _checks.inputs(*inputs, converted=True)
    q_offset = traversal.q_offset + (keys - queries if options.from_end else 0)
    _checks.companions(inputs[0], sizes, q_offset, options)
    _checks.tables(inputs[0], sizes, traversal)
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
    lambda ctx, x, results: _save(ctx, x[:3], results, x[5].traversal, x[5].options, x[5]),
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
    splits=lambda *x: rules.splits(x[0], x[1], *_unflatten(x[3:]), backward=False),
    tags=_TAGS,
)


def _backward_operator(name: str, of_bias: bool) -> Operator:
    def fake(*x: Any) -> tuple[Tensor, ...]:
        grads, bias = [empty_output(each, each.shape[3]) for each in x[:3]], x[4 + _BIAS]
        return (*grads, bias.new_empty(bias.shape)) if of_bias else tuple(grads)

    return Operator(
        f"{name}({_INPUTS}, {_RESULTS}, {_SETTINGS}) -> ({', '.join(['Tensor'] * (3 + of_bias))})",
        lambda *x: _checked_call(x[:3], x[7:]).backward(x[:3], Results(*x[3:7]), of_bias),
        fake,
        backward=_refuse_second_derivative,
        flops=lambda *x: _flops(x[:3], x[7:], 3, 2),
        splits=lambda *x: rules.splits(x[0], x[1], *_unflatten(x[7:]), backward=True),
        tags=_TAGS,
    )


_backward = _backward_operator("attention_backward", of_bias=False)
_backward_with_bias = _backward_operator("attention_bias_backward", of_bias=True)
