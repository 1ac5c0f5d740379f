"""One attention call, prepared once for both of its passes, on any back end."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from longattn._spec.limits import MAX_LENGTH
from longattn._spec.signatures.attention import BY_KEY
from longattn.ops import _backends, _masks, _traversal
from longattn.ops._backends.interface import INPUTS, Inputs, Traversal, empty_output
from longattn.ops._backends.launch import Arguments
from longattn.ops._backends.replay import Replays
from longattn.ops._bias import BiasTable
from longattn.ops._globals import Globals
from longattn.ops._parcels import ItemByItem

TENSORS = 8  # How many of the `Options`, from the first on, are tensors.
_NOTHING: Arguments = {}


class Options(NamedTuple):
    """What `attention` takes beside its inputs and pattern. Values in masks are not yet checked."""

    sinks: Tensor | None
    bias: Tensor | None
    key_mask: Tensor | None
    global_mask: Tensor | None
    query_ids: Tensor | None
    key_ids: Tensor | None
    offsets: Tensor | None  # A tensor `q_offset`.
    seed: Tensor | None  # One, or under DTensor one for each batch item and head.
    scale: float | None
    softcap: float
    dropout_p: float
    from_end: bool = False  # `q_offset` counts from `keys - queries`, which a trace cannot hold.
    causal_globals: bool = False  # No token sees a later one for being global.
    bias_kind: int = BY_KEY
    origin: int = 0
    inference: bool = False  # No backward pass is expected.


class Results(NamedTuple):
    """What the forward pass returned, and its gradients."""

    out: Tensor
    lse: Tensor
    grad_out: Tensor
    grad_lse: Tensor | None


def positions(offsets: Tensor, queries: int, keys: int) -> Tensor:
    """Return the int64 (batch, queries) positions, each within MAX_LENGTH of every key."""
    offsets = offsets.long().clamp(-2 * MAX_LENGTH, MAX_LENGTH)
    own = torch.arange(queries, device=offsets.device)
    offsets = offsets[:, None] if offsets.dim() == 1 else offsets
    return (offsets + own).clamp(keys - MAX_LENGTH, MAX_LENGTH - 1)


def new_seed(query: Tensor, dropout_p: float) -> Tensor | None:
    return torch.randint(2**63 - 1, (1,), device=query.device) if dropout_p > 0 else None


class Call:
    """Turns options into kernel arguments. It keeps no input, and no option's tensor.

    With a fixed pattern and no tensor `q_offset`, it depends on no tensor's values, and serves
    again as a plan. Keys and values of another dtype than the queries are converted, as far as they
    are in reach.
    """

    def __init__(
        self,
        inputs: Inputs,
        traversal: Traversal,
        options: Options,
        prepared: bool = False,
        plan: bool = False,
        with_lse: bool = True,
    ) -> None:
        """`prepared` says that `given` will get `masks`. A `plan` has no bias or global tokens."""
        (query, key, value), self.traversal, self.numbers = inputs, traversal, options[TENSORS:]
        (batch, heads, queries, size), keys = query.shape, key.shape[2]
        if options.from_end:
            traversal = traversal._replace(q_offset=traversal.q_offset + keys - queries)
        self._converts = not query.dtype == key.dtype == value.dtype
        real, offsets, self._in_view = options.key_mask, options.offsets, None
        own = None if offsets is None else positions(offsets, queries, keys)
        masked = options.key_ids is not None or (real is not None and real.dtype != torch.bool)
        if not prepared and (self._converts or masked):
            self._in_view = _keys_in_view(traversal, options, own, queries, keys)
        if self._in_view:
            traversal = traversal._replace(q_offset=traversal.q_offset - self._in_view.start)
            own = None if own is None else own - self._in_view.start
            keys, self._converts = self._in_view.stop - self._in_view.start, True
        self._own = slice(traversal.q_offset, traversal.q_offset + queries) if own is None else own

        device = query.device
        self._tensors = _backends.launcher(device, "_tensors")
        self._with_lse = with_lse or self._tensors.NEEDS_LSE
        self._replays = Replays(device) if plan else None
        self._empty = not (keys and query.numel())
        #: Whether `forward_grown` may serve, as nothing was cut or left out for these keys.
        self.grows = not (self._empty or self._converts or masked)
        if self._empty:
            return
        sizes, drops = (batch, heads, queries, keys), options.seed is not None
        lowered = _traversal.lower(traversal, sizes, key.shape[1], own, device)
        self._settings = settings = _numbers(options, size) | lowered
        settings["fold"] = _traversal.shared_heads(settings, heads, key.shape[1])
        family = _traversal.family(traversal, settings, sizes, query.is_cpu, drops)
        if drops and (family != "gather" or options.global_mask is not None):
            settings["fold"] = 1
        self._launcher = _backends.launcher(device, family)
        if options.global_mask is not None:
            self._launcher = Globals(self._launcher, lowered, device, options.causal_globals)
        if options.seed is not None and options.seed.dim() == 2:
            self._launcher = ItemByItem(self._launcher)
        if options.bias is not None:
            step, bounded = max(traversal.dilation), options.global_mask is None
            distances = (-traversal.left * step, traversal.right * step) if bounded else None
            table = options.bias, options.bias_kind, options.origin
            self._bias = BiasTable(*table, sizes, distances)
            settings |= {} if own is None else {"positions": own.int()}

    def given(self, tensors: tuple[Any, ...], masks: _masks.Prepared | None = None) -> Arguments:
        """Return what both passes need of the tensors among the `Options`."""
        sinks, bias, real, marked, query_ids, key_ids, _, seed = tensors
        given: Arguments = {} if seed is None else {"seed": seed}
        if sinks is not None:
            given["sinks"] = sinks.detach().float().contiguous()
        if bias is not None:
            given["source"] = bias  # Its table may be large, so each pass makes its own.
        if masks is None and not (real is key_ids is marked is None):
            real = None if real is None else _masks.flags("key_mask", real, self._in_view)
            if self._in_view and key_ids is not None:
                key_ids = key_ids[:, self._in_view]
            if not self._empty:
                masks = _masks.prepare(real, marked, query_ids, key_ids, self._own)
        return given | masks if masks else given

    def forward(self, inputs: Inputs, given: Arguments = _NOTHING) -> tuple[Tensor, ...]:
        """Return the output, and the log-sum-exp at least if it was asked for."""
        if self._empty:
            query, sinks = inputs[0], given.get("sinks")
            lse = query.new_full(query.shape[:3], -math.inf, dtype=torch.float32)
            out = empty_output(query, inputs[2].shape[3]).zero_()
            return out, lse if sinks is None else lse.copy_(sinks[:, None])
        inputs = self._usable(inputs) if self._converts else inputs
        if self._replays:
            return self._replays.run(self._forward, inputs, given, None)
        return self._forward(inputs, given)

    def forward_grown(self, inputs: Inputs, given: Arguments) -> tuple[Tensor, ...]:
        """Serve a window over any number of keys, the last of which are the queries'."""
        assert self._replays
        given["q_offset"] = inputs[1].shape[2] - inputs[0].shape[2]
        stage = self._replays.growth(self._settings, inputs)
        return self._replays.run(self._forward, inputs, given, stage)

    def backward(
        self, inputs: Inputs, results: Results, of_bias: bool, given: Arguments = _NOTHING
    ) -> Sequence[Tensor]:
        """Return the gradients of query, key and value, and on request that of the bias."""
        if self._empty:
            grads = [empty_output(x, x.shape[3]).zero_() for x in inputs]
            return [*grads, given["source"].new_zeros(given["source"].shape)] if of_bias else grads
        out, lse, grad_out, grad_lse = results
        given = {"out": out, "lse": lse.contiguous(), "grad_out": grad_out, **given}
        if grad_lse is not None:
            given["grad_lse"] = grad_lse.contiguous()
        query, key, value = usable = self._usable(inputs) if self._converts else inputs
        if self._replays:  # Hooks on saved tensors may have changed any strides.
            strides = query.stride(), key.stride(), value.stride(), out.stride(), grad_out.stride()
            grads = self._replays.run(self._backward, usable, given, (strides, grad_lse is None))
        else:
            grads = self._backward(usable, given, of_bias)
        if self._converts or query.dtype is not torch.float32:
            return [*map(_whole, grads, inputs, (None, self._in_view, self._in_view)), *grads[3:]]
        return grads

    def _forward(self, inputs: Inputs, given: Arguments) -> tuple[Tensor, ...]:
        arguments, query = self._arguments(inputs, given), inputs[0]
        out = arguments["out"] = empty_output(query, arguments["value"].shape[3])
        if self._with_lse:
            arguments["lse"] = query.new_empty(query.shape[:3], dtype=torch.float32)
        self._launcher.forward(arguments)
        out = _trimmed(out, query, inputs[2])
        return (out, arguments["lse"]) if self._with_lse else (out,)

    def _backward(self, inputs: Inputs, given: Arguments, of_bias: bool = False) -> list[Tensor]:
        arguments, grads = self._arguments(inputs, given), []
        arguments |= {name: self._tensors.readable(given[name]) for name in ("out", "grad_out")}
        for name, x in zip(INPUTS, inputs, strict=True):
            grads.append(empty_output(x, arguments[name].shape[3], self._tensors.GRAD_DTYPE))
            arguments[f"grad_{name}"] = grads[-1]
        if of_bias:
            grads.append(self._bias.gradient(arguments, self._launcher.backward))
        else:
            self._launcher.backward(arguments)
        return [*map(_trimmed, grads, inputs, inputs), *grads[3:]]

    def _arguments(self, inputs: Inputs, given: Arguments) -> Arguments:
        arguments = self._settings | given
        arguments.update(zip(INPUTS, map(self._tensors.readable, inputs), strict=True))
        if "source" in given:
            arguments |= self._bias.settings(given["source"], inputs[0].dtype)
        return arguments

    def _usable(self, inputs: Inputs) -> Inputs:
        query, key, value = inputs
        if self._in_view:
            first, count = self._in_view.start, self._in_view.stop - self._in_view.start
            key, value = key.narrow(2, first, count), value.narrow(2, first, count)
        return query, key.to(query.dtype), value.to(query.dtype)


def _trimmed(result: Tensor, like: Tensor, as_wide: Tensor) -> Tensor:
    """Drop any padding that `readable` gave the rows."""
    size = as_wide.shape[3]
    return result if result.shape[3] == size else empty_output(like, size).copy_(result[..., :size])


def _whole(grad: Tensor, of: Tensor, reach: slice | None) -> Tensor:
    """Return the gradient of an input, given that of what `_usable` made of it."""
    if reach is None:
        return grad.to(of.dtype)
    whole = empty_output(of, of.shape[3]).zero_()
    whole[:, :, reach] = grad
    return whole


def _numbers(options: Options, size: int) -> Arguments:
    settings, p = _traversal.NEUTRAL.copy(), options.dropout_p
    settings["scale"] = size**-0.5 if options.scale is None else options.scale
    settings["softcap"], settings["inference"] = options.softcap, options.inference
    if options.seed is not None:
        settings.update(threshold=int(p * 2**32), boost=1 / (1 - p))
    return settings


def _keys_in_view(
    traversal: Traversal, options: Options, own: Tensor | None, queries: int, keys: int
) -> slice | None:
    """Return the keys of a window, unless that is all, or something names keys by position."""
    left, right, dilation, q_offset, _, adjacency, table = traversal[:7]
    by_key = options.bias if options.bias_kind == BY_KEY else None
    naming = adjacency, table, options.global_mask, options.seed, by_key
    if any(x is not None for x in naming):
        return None
    ends = q_offset, q_offset + queries - 1
    if own is not None:
        if not (own.is_cpu and own.numel()):
            return None
        ends = int(own.min()), int(own.max())
    first = min(max(ends[0] - left * max(dilation), 0), keys)
    end = min(max(ends[1] + 1 + right * max(dilation), first), keys)
    return slice(first, end) if end - first < keys else None


def sink_gradient(sinks: Tensor, results: Results) -> Tensor:
    """Return the gradient of the sinks, which act as keys whose values are zero."""
    out, lse, grad_out, grad_lse = results
    slope = -(out.float() * grad_out).sum(-1)
    if grad_lse is not None:
        slope = slope + grad_lse
    weights = (sinks.float()[:, None] - lse).exp()
    terms = torch.where(lse.isinf(), 0, weights * slope)
    # torch would split a sum that has just one result by the thread count. `ordered_sum` will not
    # do here: compilers trace this, and its loop would fix the length.
    return torch.stack([terms, terms]).sum(3).sum(1)[0].to(sinks.dtype)
