"""One attention call, prepared once for both of its passes, on any back end."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from longattn.ops import _backends, _masks
from longattn.ops._backends.interface import Inputs, Traversal, empty_output
from longattn.ops._globals import Globals

TENSORS = 6  # How many of the `Options`, from the first on, are tensors.


class Options(NamedTuple):
    """What `attention` takes beside its inputs and pattern. Values in masks are not yet checked."""

    sinks: Tensor | None
    key_mask: Tensor | None
    global_mask: Tensor | None
    query_ids: Tensor | None
    key_ids: Tensor | None
    seed: Tensor | None
    scale: float | None
    softcap: float
    dropout_p: float
    from_end: bool = False  # `q_offset` counts from `keys - queries`, which a trace cannot hold.
    causal_globals: bool = False  # No token sees a later one for being global.

    def tensors(self) -> tuple[Any, ...]:
        return self[:TENSORS]


class Results(NamedTuple):
    """What the forward pass returned, and its gradients."""

    out: Tensor
    lse: Tensor
    grad_out: Tensor
    grad_lse: Tensor | None


class Call:
    """Turns options into kernel arguments. It keeps none of the inputs.

    Keys and values of another dtype than the queries are converted, as far as they are in reach.
    """

    def __init__(self, inputs: Inputs, traversal: Traversal, options: Options) -> None:
        (query, key, value), self.traversal, self.options = inputs, traversal, options
        left, right, dilation, q_offset, block_size, adjacency = traversal
        sinks, real, marked, query_ids, key_ids, seed, scale, softcap, p, from_end, causal = options
        (_, _, queries, size), keys = query.shape, key.shape[2]
        q_offset += keys - queries if from_end else 0

        # Lists, global tokens and dropout name keys by their position, so they keep them all.
        self._reach, first, end = None, 0, keys
        costly = key_ids is not None or not query.dtype == key.dtype == value.dtype
        costly = costly or (real is not None and real.dtype != torch.bool)
        if costly and adjacency is None and marked is None and seed is None:
            first = min(max(q_offset - left * max(dilation), 0), keys)
            end = min(max(q_offset + queries + right * max(dilation), first), keys)
        if end - first < keys:
            self._reach, q_offset, keys = slice(first, end), q_offset - first, end - first
            key_ids = None if key_ids is None else key_ids[:, first:end]
        real = None if real is None else _masks.flags("key_mask", real, self._reach)

        self._empty, self._converts = not (keys and query.numel()), costly
        settings: dict[str, Any] = {
            "left": left,
            "right": right,
            "dilation": dilation,
            "q_offset": q_offset,
            "block_size": block_size,
            "scale": size**-0.5 if scale is None else scale,
            "softcap": softcap,
            "threshold": 0,
            "boost": 1.0,
            "suspend": 0,
        }
        if adjacency is not None:
            settings.update(adjacency._asdict())
        if sinks is not None:
            settings["sinks"] = sinks.detach().float().contiguous()
        if seed is not None:
            settings.update(seed=seed, threshold=int(p * 2**32), boost=1 / (1 - p))
        self._settings = settings
        family = "tiled" if adjacency is None or block_size else "gather"
        self._launcher = _backends.launcher(query.device, family)
        if self._empty:
            return
        if marked is not None:
            tokens = _masks.Tokens(real, query_ids, key_ids)
            self._launcher = Globals(self._launcher, marked, tokens, settings, queries, causal)
        elif real is not None or key_ids is not None:
            settings.update(_masks.Tokens(real, query_ids, key_ids).arguments())

    def forward(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        """Return the output and the log-sum-exp."""
        if not self._empty:
            return self._launcher.forward(self._usable(inputs), self._settings)
        query, sinks = inputs[0], self._settings.get("sinks")
        lse = query.new_full(query.shape[:3], -math.inf, dtype=torch.float32)
        out = empty_output(query, inputs[2].shape[3]).zero_()
        return out, lse if sinks is None else lse.copy_(sinks[:, None])

    def backward(self, inputs: Inputs, results: Results) -> tuple[Tensor, ...]:
        """Return the gradients of query, key and value."""
        if self._empty:
            return tuple(empty_output(x, x.shape[3]).zero_() for x in inputs)
        out, lse, grad_out, grad_lse = results
        settings = self._settings | {"out": out, "lse": lse.contiguous(), "grad_out": grad_out}
        if grad_lse is not None:
            settings["grad_lse"] = grad_lse.contiguous()
        grads = self._launcher.backward(self._usable(inputs), settings)
        for n in (1, 2) if self._reach else ():
            grads[n], part = empty_output(inputs[n], inputs[n].shape[3]).zero_(), grads[n]
            grads[n][:, :, self._reach] = part
        pairs = zip(grads, inputs, strict=True)
        return tuple(grad if grad.dtype == x.dtype else grad.to(x.dtype) for grad, x in pairs)

    def _usable(self, inputs: Inputs) -> Inputs:
        if not self._converts:
            return inputs
        query, reach = inputs[0], self._reach or slice(None)
        key, value = (x[:, :, reach].to(query.dtype) for x in inputs[1:])
        return query, key, value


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
