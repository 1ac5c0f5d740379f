"""Repeats the launches of a pass, whose Python would otherwise outlast small kernels."""

import operator
from collections.abc import Callable, Hashable, Sequence
from itertools import starmap
from typing import Any, NamedTuple

from torch import Tensor, get_num_threads

from longattn import runtime
from longattn._spec.signatures import Signature
from longattn.ops._backends.cpu import tiled
from longattn.ops._backends.cpu._tensors import new_tensor, stand_in
from longattn.ops._backends.interface import INPUTS, Inputs
from longattn.ops._backends.launch import Arguments

#: What a pass allocates and leaves to its kernels to fill. Its results come first.
_NEW = "out", "lse", "grad_query", "grad_key", "grad_value", "delta", "split_sums", "split_softmax"
#: What follows from a fixed pattern and the sizes alone.
_KEPT = {"dilations", "portions", "lists", "indices", "transposed_lists", "transposed_indices"}
_MOST_REPLAYS = 8
_Launch = tuple[str, Signature, Arguments]


class _Replay(NamedTuple):
    layouts: list[tuple[Any, ...]]  # The shape, strides and dtype of each new tensor.
    results: int
    #: A kernel's name, and what picks its arguments from the call's tensors and these constants.
    launches: Sequence[tuple[str, Callable[..., Any], tuple[Any, ...]]]


class Replays:
    """The passes of one plan."""

    def __init__(self) -> None:
        self._known: dict[Hashable, _Replay | None] = {}
        self._seen: tuple[Hashable, Hashable] = None, None  # A step has two passes.

    def run(
        self, launcher: Callable[..., Any], inputs: Inputs, given: Arguments, kind: Hashable
    ) -> Sequence[Tensor]:
        """Return `launcher(inputs, given)`. Calls of one `kind` may differ in values alone."""
        kind = kind, get_num_threads(), tiled.has_extension()
        if replay := self._known.get(kind):
            layouts, count, steps = replay
            new = (*starmap(new_tensor, layouts),)
            tensors = (*inputs, *given.values(), *new) if given else inputs + new
            for name, pick, constants in steps:
                runtime.kernel(name, None)(*pick(tensors + constants))
            return new[:count]
        if kind in self._known or kind not in self._seen:  # A first call may well be the last.
            self._seen = self._seen[-1], kind
            return launcher(inputs, given)
        launches: list[_Launch] = []
        results = launcher(inputs, given | {"launches": launches})
        if len(self._known) >= _MOST_REPLAYS:
            self._known.clear()
        named = dict(zip(INPUTS, inputs, strict=True)) | given
        self._known[kind] = _recorded(launches, named, len(results))
        return results


def _recorded(launches: list[_Launch], given: Arguments, results: int) -> _Replay | None:
    """Return None if a kernel took any other tensor, such as a copy of an input."""
    taken = {name: x[name] for name in _NEW for _, _, x in launches if name in x}
    new = {name: x for name, x in taken.items() if name not in given and x.numel()}
    tensors, steps = given | new, []
    for kernel, signature, arguments in launches:
        constants = {}
        for name, *_ in signature.arguments:
            value = arguments[name]
            if name in tensors:
                if value is not tensors[name]:
                    return None
            elif not isinstance(value, Tensor):
                constants[name] = value
            elif not value.numel():
                constants[name] = stand_in(value)
            elif name in _KEPT:
                constants[name] = value
            else:
                return None
        places = {name: at for at, name in enumerate((*tensors, *constants))}
        steps.append((kernel, operator.itemgetter(*signature.pack(places)), (*constants.values(),)))
    return _Replay([(tuple(x.shape), x.stride(), x.dtype) for x in new.values()], results, steps)
