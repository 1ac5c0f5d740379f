"""Attention with global tokens, as launches over three disjoint parts of the scores.

Ordinary queries see the global keys, and then go on over the ordinary keys of the pattern. Global
queries see every key. Given the results, the parts' gradients simply add up.
"""

import math

import torch
from torch import Tensor

from longattn._spec.limits import MAX_LENGTH
from longattn.ops import _backends, _masks
from longattn.ops._backends.interface import Adjacency, AttentionLauncher, Inputs
from longattn.ops._backends.launch import Arguments

_EVERYTHING = {"left": MAX_LENGTH, "right": MAX_LENGTH, "dilation": (1,), "q_offset": 0}
#: Parts number their tokens differently, so each needs a dropout stream of its own.
_KEYS_SALT, _QUERIES_SALT = 0x2545F4914F6CDD1D, 0x5851F42D4C957F2D
#: A padded token that is marked is seen by none, but sees all. So many in a sample may: a token
#: that only reads is one thing, and padding that was marked in bulk must not take quadratic time.
MOST_PADDED = 64


class _Chosen:
    """The marked tokens of each sample, as `_masks.pack` lists them."""

    def __init__(self, marked: Tensor) -> None:
        self.positions, self.real = _masks.pack(marked)
        self.count = self.positions.shape[1]

    def of_tokens(self, ids: Tensor | None) -> Tensor | None:
        """Select from (batch, length)."""
        return None if ids is None else ids.long().gather(1, self.positions)

    def ascending(self) -> Tensor:
        """Return the positions, with those that only fill up past the end."""
        return self.positions.masked_fill(~self.real, MAX_LENGTH)

    def take(self, tensor: Tensor) -> Tensor:
        """Select from (batch, heads, length, ...)."""
        return tensor.gather(2, self._spread(self.positions, tensor))

    def put(self, tensor: Tensor, rows: Tensor) -> None:
        """Overwrite the marked tokens' rows."""
        rows = torch.where(self._spread(self.real, tensor), rows, self.take(tensor))
        tensor.scatter_(2, self._spread(self.positions, tensor), rows)

    def add(self, tensor: Tensor, rows: Tensor) -> None:
        """Add to the marked tokens' rows."""
        self.put(tensor, self.take(tensor) + rows)

    def _spread(self, tokens: Tensor, like: Tensor) -> Tensor:
        batch, heads, _, *size = like.shape
        return tokens.view(batch, 1, self.count, *[1] * len(size)).expand(-1, heads, -1, *size)


class Globals:
    """Stands in for a pattern's launcher."""

    def __init__(
        self,
        pattern: AttentionLauncher,
        marked: Tensor,
        tokens: _masks.Tokens,
        settings: Arguments,
        queries: int,
        causal: bool,
    ) -> None:
        marked, offset = _masks.flags("global_mask", marked), settings["q_offset"]
        real = torch.ones_like(marked) if tokens.real is None else tokens.real
        self._pattern, self._dense = pattern, _backends.launcher(marked.device, "tiled")
        if tokens.real is not None:
            marked = marked & (real | ((marked & ~real).cumsum(1) <= MOST_PADDED))
        self._is_global_query = marked.narrow(1, offset, queries)
        self._keys = keys = _Chosen(marked & real)
        self._queries = own = _Chosen(self._is_global_query)

        self._ordinary = tokens._replace(real=real & ~marked).arguments()
        self._to_keys: Arguments = {}
        self._from_queries: Arguments = {}
        if keys.count:
            chosen = tokens._replace(real=keys.real, key_ids=keys.of_tokens(tokens.key_ids))
            self._to_keys = chosen.arguments()
        if own.count:
            chosen = tokens._replace(query_ids=own.of_tokens(tokens.query_ids))
            self._from_queries = chosen.arguments()
        if causal:
            if tokens.key_ids is not None:
                raise ValueError("causal_globals cannot be combined with the ids of documents.")
            every = torch.arange(marked.shape[1], device=marked.device).repeat(len(marked), 1)
            ordinary = every.narrow(1, offset, queries).contiguous()
            self._to_keys |= _masks.causal_segments(ordinary, keys.ascending())
            self._from_queries |= _masks.causal_segments(own.ascending() + offset, every)
        if own.count and len(marked) > 1:  # Queries that only fill up must cost nothing.
            self._from_queries |= _masks.blinded(self._from_queries, own.real, marked.shape[1])

    def forward(self, inputs: Inputs, settings: Arguments) -> tuple[Tensor, Tensor]:
        (query, key, value), keys, own = inputs, self._keys, self._queries
        carry = {}
        if keys.count:
            part = _dense(settings, self._to_keys, _KEYS_SALT)
            carry = self._dense.start((query, keys.take(key), keys.take(value)), part)
        out, lse = self._pattern.forward(inputs, settings | self._ordinary | carry)
        if own.count:
            part = _dense(settings, self._from_queries, _QUERIES_SALT)
            rows, rows_lse = self._dense.forward((own.take(query), key, value), part)
            own.put(out, rows)
            own.put(lse, rows_lse)
        return out, lse

    def backward(self, inputs: Inputs, settings: Arguments) -> list[Tensor]:
        (query, key, value), keys, own = inputs, self._keys, self._queries
        off = {"lse": settings["lse"].masked_fill(self._is_global_query[:, None], math.inf)}
        grads = self._pattern.backward(inputs, settings | self._ordinary | off)
        if keys.count:
            part = _dense(settings, self._to_keys | off, _KEYS_SALT)
            more = self._dense.backward((query, keys.take(key), keys.take(value)), part)
            grads[0] += more[0]
            keys.add(grads[1], more[1])
            keys.add(grads[2], more[2])
            del more
        if own.count:
            names = {"out", "lse", "grad_out", "grad_lse"} & settings.keys()
            rows = {name: own.take(settings[name]) for name in names}
            rows["lse"].masked_fill_(~own.real[:, None], math.inf)
            part = _dense(settings, self._from_queries | rows, _QUERIES_SALT)
            more = self._dense.backward((own.take(query), key, value), part)
            own.add(grads[0], more[0])
            grads[1] += more[1]
            grads[2] += more[2]
        return grads


def _dense(settings: Arguments, changes: Arguments, salt: int) -> Arguments:
    """Return the settings of a part that has no pattern."""
    part = {name: value for name, value in settings.items() if name not in Adjacency._fields}
    if "seed" in part:
        part["seed"] = part["seed"] ^ salt
    return part | _EVERYTHING | {"block_size": 0} | changes
