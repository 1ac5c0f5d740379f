"""Gives DTensor our sharding rules when an operator first meets one, as importing it is slow."""

import functools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

#: In place of an axis: each rank holds one term of a sum.
PARTIAL = "partial"


class Split(NamedTuple):
    """One way to share a call between ranks. Running it whole on each is always allowed.

    A rule sees each tensor's `shape` and `ndim`. Its answer is cached by those, and by the
    arguments from the first integer on, so it must depend on no others.
    """

    results: tuple[int | str | None, ...]  # The axis along which each is split. None is whole.
    arguments: dict[str, int]  # The axis of each tensor that is split, if it is given.


def prepare(
    operator: Any,
    splits: Callable[..., list[Split]],
    splittable: Callable[..., tuple[Any, ...]],
    arguments: tuple[Any, ...],
) -> tuple[Any, ...]:
    """If there is a DTensor, register the rule, and replicate plain tensors such as tables."""
    mesh = _mesh_of(arguments)
    if mesh is None:
        return arguments
    _register(operator, splits)
    return splittable(*(_replicated(x, mesh) for x in arguments))


def beside(other: Tensor, tensor: Tensor) -> Tensor:
    """Return a tensor that every rank holds whole, as a DTensor if `other` is one."""
    mesh = _mesh_of((other,))
    return tensor if mesh is None else _replicated(tensor, mesh)


def gathered(value: Any) -> Any:
    """Return a DTensor as a plain tensor, which mixes with others. The rest stay as they are."""
    return value.full_tensor() if hasattr(value, "full_tensor") else value


def agreed(drawn: Any) -> Tensor:
    """Return the greatest of the values that the ranks hold for a DTensor, as a plain tensor."""
    from torch.distributed.tensor import DTensor, Partial

    mesh = drawn.device_mesh
    if mesh.get_coordinate() is None:  # A rank outside the mesh holds nothing, and runs nothing.
        return drawn.to_local().new_zeros(drawn.shape)
    return DTensor.from_local(drawn.to_local(), mesh, [Partial("max")] * mesh.ndim).full_tensor()


def _mesh_of(arguments: tuple[Any, ...]) -> Any:
    dtensor: Any = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())
    return next((x.device_mesh for x in arguments if isinstance(x, dtensor)), None)


def _replicated(x: Any, mesh: Any) -> Any:
    from torch.distributed.tensor import DTensor

    is_plain = isinstance(x, Tensor) and not isinstance(x, DTensor)
    return DTensor.from_local(x, mesh) if is_plain else x


@functools.cache
def _register(operator: Any, splits: Callable[..., list[Split]]) -> None:
    from torch.distributed.tensor import Partial, Replicate, Shard
    from torch.distributed.tensor.experimental import register_sharding

    schema = operator._schema
    whole = Split((None,) * len(schema.returns), {})

    def placement(axis: int | str | None) -> Any:
        return Shard(axis) if isinstance(axis, int) else Partial() if axis else Replicate()

    @register_sharding(operator)
    def rule(*arguments: Any) -> list[tuple[list[Any], list[Any]]]:
        pairs = zip(schema.arguments, arguments, strict=False)
        tensors = [parameter.name for parameter, x in pairs if hasattr(x, "placements")]
        return [
            ([*map(placement, results)], [placement(axes.get(name)) for name in tensors])
            for results, axes in (whole, *splits(*arguments))
        ]
