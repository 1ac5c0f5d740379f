"""One attention call, prepared once for both of its passes, on any back end."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from longattn._spec.limits import MAX_LENGTH
from longattn._spec.signatures.attention import BY_KEY
from longattn.ops import _backends, _masks, _traversal
from longattn.ops._backends.interface import Inputs, Traversal, empty_output
from longattn.ops._backends.launch import Arguments
from longattn.ops._bias import BiasTable
from longattn.ops._globals import Globals

TENSORS = 8  # How many of the `Options`, from the first on, are tensors.


class Options(NamedTuple):
    """What `attention` takes beside its inputs and pattern. Values in masks are not yet checked."""

    sinks: Tensor | None
    bias: Tensor | None
    key_mask: Tensor | None
    global_mask: Tensor | None
    query_ids: Tensor | None
    key_ids: Tensor | None
    offsets: Tensor | None  # A tensor `q_offset`.
    seed: Tensor | None
    scale: float | None
    softcap: float
    dropout_p: float
    from_end: bool = False  # `q_offset` counts from `keys - queries`, which a trace cannot hold.
    causal_globals: bool = False  # No token sees a later one for being global.
    bias_kind: int = BY_KEY
    origin: int = 0
    inference: bool = False  # No backward pass is expected.

    def tensors(self) -> tuple[Any, ...]:
        return self[:TENSORS]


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


class Call:
    """Turns options into kernel arguments. It keeps none of the inputs.

    Keys and values of another dtype than the queries are converted, as far as they are in reach.
    """

    def __init__(
        self,
        inputs: Inputs,
        traversal: Traversal,
        options: Options,
        masks: _masks.Prepared | None = None,
    ) -> None:
        """`masks`, if any, are those of the options."""
        (query, key, value), self.traversal, self.options = inputs, traversal, options
        (batch, heads, queries, size), keys = query.shape, key.shape[2]
        #: Whether autograd has no tensor to save for the pattern or the options.
        self.is_bare = traversal.adjacency is traversal.table is None and not any(
            map(torch.is_tensor, options.tensors())
        )
        if options.from_end:
            traversal = traversal._replace(q_offset=traversal.q_offset + keys - queries)
        self._converts = not query.dtype == key.dtype == value.dtype
        real, offsets, self._reach = options.key_mask, options.offsets, None
        own = None if offsets is None else positions(offsets, queries, keys)
        masked = options.key_ids is not None or (real is not None and real.dtype != torch.bool)
        if masks is None and (self._converts or masked):
            self._reach = _reach(traversal, options, own, queries, keys)
        if self._reach:
            traversal = traversal._replace(q_offset=traversal.q_offset - self._reach.start)
            own = None if own is None else own - self._reach.start
            keys, self._converts = self._reach.stop - self._reach.start, True
        if masks is None and real is not None:
            real = _masks.flags("key_mask", real, self._reach)

        self._tensors = _backends.launcher(query.device, "_tensors")
        self._empty, self._bias = not (keys and query.numel()), None
        self._settings = settings = _numbers(options, size)
        if self._empty:
            return
        sizes = batch, heads, queries, keys
        settings |= _traversal.lower(traversal, sizes, own, query.device)
        settings["fold"] = _traversal.shared_heads(settings, heads, key.shape[1])
        family = _traversal.family(traversal, settings, query.is_cpu)
        self._launcher = _backends.launcher(query.device, family)

        if options.bias is not None:
            step, bounded = max(traversal.dilation), options.global_mask is None
            distances = (-traversal.left * step, traversal.right * step) if bounded else None
            table = options.bias, options.bias_kind, options.origin
            self._bias = BiasTable(*table, sizes, distances)
            settings |= {} if own is None else {"positions": own.int()}
        key_ids, marked = options.key_ids, options.global_mask
        if masks is None and not (real is key_ids is marked is None):
            key_ids = key_ids[:, self._reach] if self._reach and key_ids is not None else key_ids
            place = slice(traversal.q_offset, traversal.q_offset + queries) if own is None else own
            masks = _masks.prepare(real, marked, options.query_ids, key_ids, place)
        if masks is not None:
            settings |= masks.arguments
            if masks.globals:
                self._launcher = Globals(self._launcher, masks.globals, options.causal_globals)

    def forward(self, inputs: Inputs, replays: list[Any] | None = None) -> tuple[Tensor, Tensor]:
        """Return the output and the log-sum-exp. `replays` is the launchers'."""
        if self._empty:
            query, sinks = inputs[0], self._settings.get("sinks")
            lse = query.new_full(query.shape[:3], -math.inf, dtype=torch.float32)
            out = empty_output(query, inputs[2].shape[3]).zero_()
            return out, lse if sinks is None else lse.copy_(sinks[:, None])
        inputs = self._usable(inputs) if self._converts else inputs
        arguments = self._tensors.for_forward(inputs, self._settings)
        if self._bias and self.options.bias is not None:
            arguments |= self._bias.settings(self.options.bias, inputs[0].dtype)
        if replays is not None and not self._converts:
            arguments["replays"] = replays
        self._launcher.forward(arguments)
        return self._tensors.results(arguments, inputs)

    def backward(self, inputs: Inputs, results: Results, of_bias: bool) -> tuple[Tensor, ...]:
        """Return the gradients of query, key and value, and on request that of the bias."""
        bias: Any = self.options.bias
        if self._empty:
            grads = [empty_output(x, x.shape[3]).zero_() for x in inputs]
            return (*grads, bias.new_zeros(bias.shape)) if of_bias else tuple(grads)
        out, lse, grad_out, grad_lse = results
        settings = self._settings | {"out": out, "lse": lse.contiguous(), "grad_out": grad_out}
        if grad_lse is not None:
            settings["grad_lse"] = grad_lse.contiguous()
        if self._bias:
            settings |= self._bias.settings(bias, inputs[0].dtype)
            settings |= {"grad_bias": self._bias.zero_gradient(settings["bias"])} if of_bias else {}
        usable = self._usable(inputs) if self._converts else inputs
        arguments = self._tensors.for_backward(usable, settings)
        self._launcher.backward(arguments)
        grads = self._tensors.gradients(arguments, usable)
        for n in (1, 2) if self._reach else ():
            grads[n], part = empty_output(inputs[n], inputs[n].shape[3]).zero_(), grads[n]
            grads[n][:, :, self._reach] = part
        pairs = zip(grads, inputs, strict=True)
        grads = [grad if grad.dtype == x.dtype else grad.to(x.dtype) for grad, x in pairs]
        if self._bias and of_bias:
            grads.append(self._bias.gradient(settings["grad_bias"]))
        return tuple(grads)

    def _usable(self, inputs: Inputs) -> Inputs:
        query, reach = inputs[0], self._reach or slice(None)
        key, value = (x[:, :, reach].to(query.dtype) for x in inputs[1:])
        return query, key, value


def _numbers(options: Options, size: int) -> Arguments:
    settings, p = _traversal.NEUTRAL.copy(), options.dropout_p
    settings["scale"] = size**-0.5 if options.scale is None else options.scale
    settings["softcap"], settings["inference"] = options.softcap, options.inference
    if options.sinks is not None:
        settings["sinks"] = options.sinks.detach().float().contiguous()
    if options.seed is not None:
        settings.update(seed=options.seed, threshold=int(p * 2**32), boost=1 / (1 - p))
    return settings


def _reach(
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
    # torch would split a sum that has just one result by the thread count.
    return torch.stack([terms, terms]).sum(3).sum(1)[0].to(sinks.dtype)
