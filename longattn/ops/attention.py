"""The three ways down from `longattn.attention`, and the operators that are the longest of them.

Exported programs name these operators, so their schemas may only gain trailing defaults.
"""

import operator
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from longattn import _checks
from longattn.ops import _attention_rules as rules
from longattn.ops._backends.interface import Adjacency, Inputs, Traversal, empty_output
from longattn.ops._backends.launch import Arguments
from longattn.ops._call import TENSORS, Call, Options, Results, sink_gradient
from longattn.ops._dispatch import DIRECT, way_down
from longattn.ops._masks import Prepared
from longattn.ops._operator import Operator, quick_apply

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
#: Every way saves these in this order, as a checkpoint may take another way when it recomputes.
_SAVED = *Options._fields[:TENSORS], "table", "stops", *Adjacency._fields
_TENSOR_PLACES = [_NAMES.index(name) for name in _SAVED]
_BIAS = 3 + _NAMES.index("bias")  # Among the forward operator's arguments.
_SEED = _NAMES.index("seed") - len(_NAMES)  # From the end of any operator's.
_INFERENCE = 3 + _NAMES.index("inference")  # `vmap` and `torch.export` hide that a call learns.
_DIFFERENTIABLE = 2  # The first of the `Options`: sinks and bias.


def run(
    way: int, call: Call, inputs: Inputs, tensors: tuple[Any, ...], masks: Prepared | None = None
) -> tuple[Tensor, ...]:
    """Take one of the two short ways. `tensors` are those of the options, or () for none."""
    given = call.given(tensors, masks) if tensors else {}
    if way == DIRECT:
        return call.forward(inputs, given)
    if call.traversal.table is not None:
        tensors += call.traversal.table, call.traversal.stops
    return _record(*inputs, (call, tensors, given), *tensors[:_DIFFERENTIABLE])


def dispatched(inputs: Inputs, traversal: Traversal, options: Options) -> tuple[Tensor, ...]:
    """Take the longest way."""
    return _forward.dispatched(*inputs, *flatten(traversal, options))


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


class LongattnAttention(torch.autograd.Function):
    """Keeps an eager call, with what it made of the options, for the backward pass."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, state: Any, *_: Any) -> Any:
        call, tensors, given = ctx.state = state
        out, lse = call.forward((query, key, value), given)
        ctx.set_materialize_grads(False)
        ctx.count = len(tensors)
        if "source" in given or ctx.count > TENSORS:
            # A bias or a table may be large, and `ctx` outlasts a checkpoint and the backward pass.
            # So the state lives as long as an alias of one, which autograd drops with all it saved.
            tensors, ctx.rider = list(tensors), 1 if "source" in given else TENSORS
            tensors[ctx.rider] = rider = tensors[ctx.rider].detach()
            ctx.states, ctx.state, ctx.numbers = WeakIdKeyDictionary(), None, call.numbers
            ctx.states[rider] = state
            ctx.traversal = call.traversal._replace(table=None, stops=None)
        index = call.traversal.adjacency or ()
        ctx.save_for_backward(query, key, value, out, lse, *tensors, *index)
        return out, lse

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None) -> Any:
        state, saved = ctx.state, ctx.saved_tensors
        inputs, tensors = saved[:3], saved[5 : 5 + ctx.count]
        if state is None and tensors[at := ctx.rider] in ctx.states:
            state = ctx.states[tensors[at]]
            tensors = *tensors[:at], state[1][at], *tensors[at + 1 :]
        call, own, given = state or (None, (), None)
        results = _results(saved[3], saved[4], grad_out, grad_lse)
        of_sinks, of_bias = ctx.needs_input_grad[4:] if tensors else (False, False)
        # Hooks on saved tensors, as in checkpointing, may bring back other masks or another seed.
        way = way_down(*inputs, grad_out, grad_lse, *tensors)
        if call and way == DIRECT and all(map(operator.is_, tensors, own)):
            grads = call.backward(inputs, results, of_bias, given)
        else:
            kept, (table, stops) = call or ctx, tensors[TENSORS:] or (None, None)
            options = Options._make((tensors[:TENSORS] or (None,) * TENSORS) + kept.numbers)
            settings = flatten(kept.traversal._replace(table=table, stops=stops), options)
            grads = _BACKWARD[of_bias](*inputs, *results, *settings)
        if not tensors:
            return *grads, None
        grad_sinks = sink_gradient(tensors[0], results) if of_sinks else None
        return *grads[:3], None, grad_sinks, grads[3] if of_bias else None


_record = quick_apply(LongattnAttention)


def _results(out: Tensor, lse: Tensor, grad_out: Tensor | None, grad_lse: Tensor | None) -> Results:
    grad_out = out.new_zeros(()).expand_as(out) if grad_out is None else grad_out
    return Results(out, lse, grad_out, grad_lse)


def _save(ctx: Any, arguments: tuple[Any, ...], results: tuple[Tensor, Tensor]) -> None:
    ctx.set_materialize_grads(False)
    settings = arguments[3:]
    ctx.save_for_backward(*arguments[:3], *results, *(settings[at] for at in _TENSOR_PLACES))
    ctx.numbers = [None if at in _TENSOR_PLACES else x for at, x in enumerate(settings)]


def _differentiate(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None) -> tuple[Any, ...]:
    query, key, value, out, lse, *tensors = ctx.saved_tensors
    results, settings = _results(out, lse, grad_out, grad_lse), list(ctx.numbers)
    for at, tensor in zip(_TENSOR_PLACES, tensors, strict=True):
        settings[at] = tensor
    grads = _BACKWARD[ctx.needs_input_grad[_BIAS]](query, key, value, *results, *settings)
    grad_sinks = sink_gradient(tensors[0], results) if ctx.needs_input_grad[3] else None
    return *grads[:3], grad_sinks, *[None] * (_BIAS - 4), *grads[3:]


def _checked_call(inputs: Inputs, settings: tuple[Any, ...]) -> tuple[Call, Arguments]:
    """A trace or an exported program brings other inputs than those that `attention` checked."""
    traversal, options = _unflatten(settings)
    _, _, queries, keys = sizes = _checks.inputs(*inputs, converted=True)
    q_offset = traversal.q_offset + (keys - queries if options.from_end else 0)
    _checks.companions(inputs[0], sizes, q_offset, options)
    _checks.tables(inputs[0], sizes, traversal)
    call = Call(inputs, traversal, options)
    return call, call.given(options[:TENSORS])


def _compute(*arguments: Any) -> tuple[Tensor, ...]:
    call, given = _checked_call(arguments[:3], arguments[3:])
    return call.forward(arguments[:3], given)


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


def _with_head_seeds(*x: Any) -> tuple[Any, ...]:
    return *x[:_SEED], rules.head_seeds(x[0], x[_SEED]), *x[_SEED + 1 :]


# The fake results' layout follows the inputs', so compilers must keep the traced strides.
_TAGS = (torch.Tag.needs_exact_strides,)
_forward = Operator(
    f"attention({_INPUTS}, {_SETTINGS}) -> (Tensor, Tensor)",
    _compute,
    _fake_forward,
    save=_save,
    backward=_differentiate,
    recorded=lambda *x: (*x[:_INFERENCE], False, *x[_INFERENCE + 1 :]),
    cast=("query",),  # `Call` converts as much of the keys and values as it reads.
    flops=lambda *x: _flops(x[:3], x[3:], 1, 1),
    splits=lambda *x: rules.splits(x[0], x[1], *_unflatten(x[3:]), backward=False),
    splittable=_with_head_seeds,
    tags=_TAGS,
)


def _backward_operator(of_bias: bool) -> Operator:
    name = "attention_bias_backward" if of_bias else "attention_backward"

    def compute(*x: Any) -> tuple[Tensor, ...]:
        call, given = _checked_call(x[:3], x[7:])
        return tuple(call.backward(x[:3], Results(*x[3:7]), of_bias, given))

    def fake(*x: Any) -> tuple[Tensor, ...]:
        grads, bias = [empty_output(each, each.shape[3]) for each in x[:3]], x[4 + _BIAS]
        return (*grads, bias.new_empty(bias.shape)) if of_bias else tuple(grads)

    return Operator(
        f"{name}({_INPUTS}, {_RESULTS}, {_SETTINGS}) -> ({', '.join(['Tensor'] * (3 + of_bias))})",
        compute,
        fake,
        backward=_refuse_second_derivative,
        flops=lambda *x: _flops(x[:3], x[7:], 3, 2),
        splits=lambda *x: rules.splits(x[0], x[1], *_unflatten(x[7:]), backward=True),
        splittable=_with_head_seeds,
        tags=_TAGS,
    )


_BACKWARD = {of_bias: _backward_operator(of_bias) for of_bias in (False, True)}
