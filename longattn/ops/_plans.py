"""Repeats a call that has passed all checks, with no tensor option but a key mask."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch._C import _is_any_autocast_enabled

from longattn import _checks
from longattn.ops._call import Call
from longattn.ops._dispatch import DISPATCHED, way_down
from longattn.ops.attention import run

_NUMBERS = {int, float, type(None)}
_MOST_PLANS = 256


@dataclass(slots=True)
class Plan:
    """The last call of a kind. Its `sizes` are all that changes as a cache grows."""

    plans: dict[Hashable, "Plan"]
    kind: Hashable
    sizes: tuple[Any, ...]
    call: Call | None = None
    replays: list[Any] = field(default_factory=list)

    def keep(self, call: Call) -> list[Any] | None:
        """Take a call that has passed the checks, and return where its launcher leaves a replay."""
        plans, self.plans = self.plans, {}  # No cycle may keep a pattern's index alive.
        if len(plans) >= _MOST_PLANS:
            plans.clear()
        plans[self.kind], mask = self, call.options.key_mask
        self.call = call if mask is None else None
        return self.replays if mask is None or mask.dtype == torch.bool else None


#: Equal windows share these, by their numbers. Other patterns hold their own.
_OF_WINDOWS: dict[Hashable, Plan] = {}


def planned(
    query: Any, key: Any, value: Any, key_mask: Any, pattern: Any, numbers: tuple[Any, ...]
) -> tuple[Plan | None, tuple[Tensor, Tensor] | None]:
    """Return the results if there is a plan, and otherwise any new one to give to `attention`.

    `numbers` are the scale, the soft cap, the dropout, which must be 0, and `q_offset`.
    """
    scale, softcap, p, q_offset = numbers
    types = type(scale), type(softcap), type(p), type(q_offset)
    way = way_down(query, key, value, key_mask)
    if way == DISPATCHED or _is_any_autocast_enabled() or not _NUMBERS.issuperset(types):
        return None, None
    if p != 0 or query is None or key is None or value is None:
        return None, None
    band = pattern._band
    plans = _OF_WINDOWS if band else pattern._plans
    on_cpu = query.is_cpu and key.is_cpu and value.is_cpu
    kind: Any = (
        (way, band, scale, softcap, types, query.shape, query.stride()),
        (query.dtype, key.dtype, value.dtype, on_cpu or (query.device, key.device, value.device)),
        key_mask is None or (key_mask.dtype, key_mask.device),
    )
    mask_shape = key_mask is None or key_mask.shape
    sizes = key.shape, value.shape, key.stride(), value.stride(), q_offset, mask_shape
    plan = plans.get(kind)
    if plan is not None and plan.sizes == sizes:
        if plan.replays:
            return None, plan.replays[0](query, key, value, key_mask)
        if plan.call is not None:
            return None, run(way, plan.call, (query, key, value), None)
    grown, inputs = Plan(plans, kind, sizes), (query, key, value)
    if plan is None or plan.call is None or q_offset is not None or not band:
        return grown, None
    _, _, queries, keys = _checks.inputs(*inputs)
    call = Call(inputs, plan.call.traversal._replace(q_offset=keys - queries), plan.call.options)
    return None, run(way, call, inputs, grown.keep(call))
