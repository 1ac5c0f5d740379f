"""The calls that a file's kernels are checked on: awkward sizes and strides, from a seed."""

import itertools
import math
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from longattn._cli import own_calls
from longattn._cli.own_calls import Interface
from longattn._cli.workload import Workload

_SMALL = (1, 2, 3, 5, 7)
#: Around the widths of vectors, tiles, warps and blocks.
_MIDDLE = (8, 9, 15, 16, 17, 31, 33, 63, 64, 65, 70)
_LARGE = (131, 531)
_MIXTURES = 6
_MOST_WORK = 500_000  # The product of all sizes.


def _permuted(tensor: Tensor) -> Tensor:
    order = list(reversed(range(tensor.dim())))
    return tensor.permute(order).contiguous().permute(order)


def _sliced(tensor: Tensor) -> Tensor:
    wider = tensor.new_zeros([2 * size + 1 for size in tensor.shape])
    return wider[(slice(1, None, 2),) * tensor.dim()].copy_(tensor)


def _shifted(tensor: Tensor) -> Tensor:
    return tensor.new_zeros(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)


_LAYOUTS: dict[str, Callable[[Tensor], Tensor]] = {
    "compact": Tensor.contiguous,
    "permuted": _permuted,
    "sliced": _sliced,
    "shifted by one element": _shifted,
}


def by_kernel(
    path: Path, interfaces: Mapping[str, Interface], files: Sequence[Path]
) -> Iterator[tuple[str, list[Workload]]]:
    """Yield the name and the calls of each kernel, or of the file's `run`."""
    torch.manual_seed(0)
    saved = [call for file in files for call in own_calls.from_file(path, interfaces, file)]
    names = own_calls.names_in(path)
    if "run" in names or not any(interfaces.values()):
        if "example_inputs" in names or not saved:
            inputs = own_calls.call_user(path, "example_inputs")
            saved.append(own_calls.OfRun("example_inputs()", path, inputs))
        yield path.stem, [each for call in saved for each in _in_each_layout(call)]
        return
    for name, interface in interfaces.items():
        torch.manual_seed(0)  # So that --only repeats a failure.
        own = [call for call in saved if isinstance(call, own_calls.OfKernel) and call.name == name]
        if not (calls := [*_made_up(path, name, interface), *own]):
            raise ValueError(f"No sizes up to {max(_LARGE)} suit {name}. Check it with --inputs.")
        yield name, calls


def _in_each_layout(call: Any) -> Iterator[Workload]:
    for layout in _LAYOUTS:
        yield own_calls.OfRun(f"{call.label}, {layout}", call.path, _laid_out(call.inputs, layout))


def _laid_out(values: Mapping[str, Any], layout: str) -> dict[str, Any]:
    return {k: _LAYOUTS[layout](v) if isinstance(v, Tensor) else v for k, v in values.items()}


def _made_up(path: Path, name: str, interface: Interface) -> Iterator[Workload]:
    arguments = interface["arguments"]
    layouts, count = itertools.cycle(_LAYOUTS), 0
    for sizes in _awkward_sizes(interface):
        shapes = {
            x["name"]: own_calls.shape_of(x, sizes) for x in arguments if x["shape"] is not None
        }
        written = [math.prod(shapes[x["name"]]) for x in arguments if x["written"]]
        lengths = [length for shape in shapes.values() for length in shape]
        if min(lengths, default=1) < (1 if any(written) else 0):
            continue
        # Outputs hold NaN, but not every third time: a kernel may add to what they hold.
        count += 1
        wanted = [x for x in arguments if not x["written"] or count % 3 == 0]
        values = {x["name"]: _value(x, shapes, sizes, min(lengths, default=1)) for x in wanted}
        for output in (x for x in arguments if x["name"] not in values):
            values[output["name"]] = own_calls.unwritten(output, sizes)
        values = {each["name"]: values[each["name"]] for each in arguments}
        if "example_inputs" in own_calls.names_in(path) and any(written):
            changes = own_calls.call_user(path, "example_inputs", name, *values.values()) or {}
            if not isinstance(changes, Mapping) or not set(changes) <= set(values):
                raise ValueError(
                    f"example_inputs must return a dict of some of {list(values)} for {name}."
                )
            values |= changes
        layout = next(layouts)
        label = f"{', '.join(f'{k}={v}' for k, v in sizes.items()) or 'its shapes'} ({layout})"
        yield own_calls.of_kernel(label, path, name, interface, _laid_out(values, layout))


def _awkward_sizes(interface: Interface) -> Iterator[dict[str, int]]:
    """Yield values for the sizes and the integer scalars. Each in turn is large, or special."""
    arguments, choose = interface["arguments"], random.Random(0).choice
    axes = [size for each in arguments for size in each["shape"] or () if size.isidentifier()]
    scalars = [x["name"] for x in arguments if x["shape"] is None and "int" in x["dtype"]]
    names = list(dict.fromkeys(axes + scalars))

    def around(fixed: Mapping[str, int]) -> dict[str, int]:
        sizes = {name: choose(_SMALL + _MIDDLE * (name in axes)) for name in names} | dict(fixed)
        while math.prod(sizes.values()) > _MOST_WORK:
            if not (free := [name for name in names if name not in fixed and sizes[name] > 3]):
                break
            sizes[choose(free)] = choose(_SMALL[1:3])
        return sizes

    yield dict.fromkeys(names, 1)
    yield from (around({name: 0}) for name in axes[:1])
    yield from (around({}) for _ in range(_MIXTURES))
    yield from (around({name: size}) for name in dict.fromkeys(axes) for size in _LARGE)
    special = interface["special"]
    for values in itertools.product(*special.values()) if special else ():
        yield from (around(dict(zip(special, values, strict=True))) for _ in range(2))


def _value(
    argument: Mapping[str, Any],
    shapes: Mapping[str, list[int]],
    sizes: Mapping[str, int],
    shortest: int,
) -> Any:
    """Make an argument up. Integers may be indices, so they are below the length of every axis."""
    name, dtype = argument["name"], getattr(torch, argument["dtype"])
    shape = shapes.get(name, [])
    if dtype.is_floating_point:
        value = torch.randn(shape, dtype=torch.float64)
    else:
        value = torch.randint(2 if dtype == torch.bool else min(max(shortest, 1), 100), shape)
    value = value.to(dtype)
    return value if name in shapes else sizes.get(name, value.item())
