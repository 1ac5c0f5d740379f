"""Attention with global tokens, as launches over three disjoint parts of the scores.

Every query sees the global keys, and then goes on over the ordinary keys of the pattern. Global
queries start again, and see every key. Given the results, the parts' gradients simply add up.
Kernels find the global tokens through lists, so nothing is copied, and nobody counts them.
"""

import math
from collections.abc import Iterable

import torch

from longattn._spec.limits import MAX_LENGTH
from longattn.ops import _backends
from longattn.ops._backends.interface import AttentionLauncher, empty_carry
from longattn.ops._backends.launch import Arguments
from longattn.ops._masks import Listed
from longattn.ops._traversal import NEUTRAL


class Globals:
    """Stands in for a pattern's launcher. If `causal`, being global shows no later token."""

    def __init__(
        self, pattern: AttentionLauncher, names: Iterable[str], device: torch.device, causal: bool
    ) -> None:
        """`names` are those of the pattern's settings, which do not hold for global tokens."""
        self._ignored = set(names) - {"q_offset"}
        self._pattern, self._tiled = pattern, _backends.launcher(device, "tiled")
        self._band = {"left": MAX_LENGTH, "right": 0 if causal else MAX_LENGTH, "dilation": (1,)}

    def forward(self, arguments: Arguments) -> None:
        (ordinary, keys, queries), carry = arguments["globals"], {}
        if keys.longest:
            carry = empty_carry(arguments["out"])
            part = self._part(arguments, _listing(keys), _lined(keys))
            self._tiled.forward(part | carry | {"suspend": 1})
        self._pattern.forward(arguments | {"key_mask": ordinary} | carry)
        if queries.longest:
            part = self._part(arguments, _lined(queries), _listing(queries))
            self._tiled.forward(part)

    def backward(self, arguments: Arguments) -> None:
        ordinary, keys, queries = arguments["globals"]
        lse = arguments["lse"].masked_fill(queries.marked[:, None], math.inf)
        off: Arguments = {"lse": lse, "shared": {}}
        self._pattern.backward(arguments | {"key_mask": ordinary} | off)
        if keys.longest:
            part = self._part(arguments, _listing(keys), _lined(keys))
            self._tiled.backward(part | off | {"adding": 1})
        if queries.longest:
            part = self._part(arguments, _lined(queries), _listing(queries))
            self._tiled.backward(part | {"adding": 1})

    def _part(self, arguments: Arguments, by_query: Arguments, by_key: Arguments) -> Arguments:
        part = {name: value for name, value in arguments.items() if name not in self._ignored}
        return NEUTRAL | part | self._band | by_query | {"by_key": lambda: by_key}


def _listing(others: Listed) -> Arguments:
    """All tokens are one line, which lists the global tokens of the other side."""
    sizes = {"block_size": MAX_LENGTH, "listed_size": 1, "longest": 0}
    return sizes | {"lists": others.lines[:, None], "indices": others.order}


def _lined(own: Listed) -> Arguments:
    """The global tokens are one line, which sees the whole other side."""
    sizes = {"block_size": 0, "listed_size": 0, "longest": own.longest}
    return sizes | {"lines": own.lines, "order": own.order}
