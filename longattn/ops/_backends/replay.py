"""Repeats the launches of a pass, whose Python would otherwise outlast small kernels."""

import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from longattn import runtime
from longattn._spec.signatures import FILLED, KEPT, Signature
from longattn.ops import _backends
from longattn.ops._backends.interface import INPUTS, Inputs, TiledLauncher
from longattn.ops._backends.launch import Arguments, stand_in

_MOST_REPLAYS = 8
_Launch = tuple[str, Signature, Arguments]


class _Replay(NamedTuple):
    layouts: list[tuple[Any, ...]]  # For the back end's `new_tensor`.
    results: int
    #: A kernel's name, and what picks its arguments from the call's tensors and these constants.
    launches: Sequence[tuple[str, Callable[..., Any], tuple[Any, ...]]]


class Replays:
    """The passes of one plan."""

    def __init__(self, device: torch.device) -> None:
        self._device = None if device.type == "cpu" else device
        self._tensors = _backends.launcher(device, "_tensors")
        self._tiled: TiledLauncher = _backends.launcher(device, "tiled")
        self.growth = self._tiled.growth
        self._known: dict[Hashable, _Replay | None] = {}
        self._seen: tuple[Hashable, Hashable] = None, None  # A step has two passes.

    def run(
        self, launcher: Callable[..., Any], inputs: Inputs, given: Arguments, kind: Hashable
    ) -> Any:
        """Return `launcher(inputs, given)`. Calls of one `kind` may differ in values alone."""
        kind = kind, self._tiled.circumstances(inputs, given)
        if replay := self._known.get(kind):
            layouts, count, steps = replay
            new: tuple[Tensor, ...] = ()
            for layout in layouts:  # For so few, a loop is quicker than `starmap`.
                new += (self._tensors.new_tensor(*layout),)
            tensors = (*inputs, *given.values(), *new) if given else inputs + new
            for name, pick, constants in steps:
                runtime.kernel(name, self._device)(*pick(tensors + constants))
            return new[:count]
        if kind in self._known or kind not in self._seen:  # A first call may well be the last.
            self._seen = self._seen[-1], kind
            return launcher(inputs, given)
        launches: list[_Launch] = []
        results = launcher(inputs, given | {"launches": launches})
        if len(self._known) >= _MOST_REPLAYS:
            self._known.clear()
        named = dict(zip(INPUTS, inputs, strict=True)) | given
        self._known[kind] = _recorded(launches, named, results, self._tensors.layout_of)
        return results


def _recorded(
    launches: list[_Launch],
    given: Arguments,
    results: Sequence[Tensor],
    layout_of: Callable[[Tensor], tuple[Any, ...]],
) -> _Replay | None:
    """Return None if the pass used any other tensor, such as a copy of an input or of a result."""
    filled = {  # By identity, as one may have several names.
        id(x): x
        for _, signature, arguments in launches
        for name, *_, role in signature.arguments
        if role == FILLED and name not in given and (x := arguments[name]).numel()
    }
    new = {id(x): x for x in results} | filled
    if len(new) > len(filled):
        return None
    steps = []
    for kernel, signature, arguments in launches:
        places, constants = {}, list[Any]()
        for name, *_, role in signature.arguments:
            value = arguments[name]
            is_tensor = isinstance(value, Tensor)
            absent = is_tensor and not value.numel()
            if is_tensor and id(value) in new:
                places[name] = len(given) + [*new].index(id(value))
            elif name in given and value is given[name]:
                places[name] = [*given].index(name)
            elif absent or (name not in given and (role == KEPT or not is_tensor)):
                places[name] = len(given) + len(new) + len(constants)
                constants.append(stand_in(value) if is_tensor else value)
            else:
                return None
        steps.append((kernel, operator.itemgetter(*signature.pack(places)), (*constants,)))
    return _Replay([*map(layout_of, new.values())], len(results), steps)
