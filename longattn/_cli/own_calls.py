"""Calls of a user's own kernels, each with the `reference` of its file."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from longattn import runtime
from longattn._cli.readers.arrays import read_entries
from longattn._cli.workload import Call, Workload
from longattn._spec import user_files

Interface = Mapping[str, Any]  # As the manifest holds it.
Argument = Mapping[str, Any]  # One of its "arguments".

#: What an integer output holds before a call. A float output holds NaN.
_UNWRITTEN = 113


@functools.cache
def names_in(path: Path) -> Mapping[str, Any]:
    return user_files.load(path)


def call_user(path: Path, function: str, /, *arguments: Any, **keywords: Any) -> Any:
    """Call a function of the file. An error of its own becomes a ValueError that names the line."""
    if not callable(found := names_in(path).get(function)):
        raise ValueError(f"To be checked or tuned, {path} must define the function {function}.")
    try:
        return found(*arguments, **keywords)
    except ValueError:
        raise
    except Exception as error:
        raise ValueError(f"{function} failed: {user_files.describe(error)}") from None


@dataclass
class _Own(Workload):
    label: str
    path: Path
    inputs: dict[str, Any]

    def __post_init__(self) -> None:
        self.tolerance = names_in(self.path).get("TOLERANCE")

    def data(self) -> list[object]:
        return [self.path.read_bytes(), *self.inputs, *self.inputs.values()]

    def _each(self, convert: Callable[[Tensor], Tensor]) -> dict[str, Any]:
        return {k: convert(v) if isinstance(v, Tensor) else v for k, v in self.inputs.items()}

    def _results(self, function: str, /, *arguments: Any, **keywords: Any) -> list[Tensor]:
        results = call_user(self.path, function, *arguments, **keywords)
        results = [results] if isinstance(results, Tensor) else results
        if not isinstance(results, Sequence) or not all(isinstance(x, Tensor) for x in results):
            code = names_in(self.path)[function].__code__
            problem = f"{function} must `return` one or more tensors, got {type(results).__name__}."
            raise ValueError(user_files.at(code.co_filename, code.co_firstlineno, problem))
        return list(results)


class OfRun(_Own):
    """The file's `run(**inputs)`, and its `reference(**inputs)`."""

    def prepare(self, device: torch.device) -> Call:
        inputs = self._each(lambda tensor: _copy(tensor, device))
        return lambda: self._results("run", **inputs)

    def expected(self) -> list[Tensor]:
        return self._results("reference", **self._each(_widened))


@dataclass
class OfKernel(_Own):
    """One of the file's `kernels()`, and its `reference(name, *arguments)`."""

    name: str
    outputs: list[str]

    def prepare(self, device: torch.device) -> Call:
        inputs = self._each(lambda tensor: _copy(tensor, device))

        def call() -> list[Tensor]:
            runtime.kernel(self.name)(*inputs.values())
            return [inputs[name] for name in self.outputs]

        return call

    def expected(self) -> list[Tensor]:
        outputs = [self.inputs[name] for name in self.outputs]
        if not any(each.numel() for each in outputs):
            return outputs
        return self._results("reference", self.name, *self._each(_widened).values())


def _widened(tensor: Tensor) -> Tensor:
    return tensor.detach().to(torch.float64 if tensor.is_floating_point() else None, copy=True)


def _copy(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a tensor, with its strides and its offset."""
    if tensor.layout != torch.strided:
        return tensor.to(device, copy=True)
    storage = tensor.untyped_storage()
    memory = torch.empty(0, dtype=tensor.dtype).set_(storage).to(device, copy=True)
    return memory.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def of_kernel(
    label: str, path: Path, name: str, interface: Interface, values: Mapping[str, Any]
) -> OfKernel:
    """Return the call with these values, and with new outputs for those that they lack."""
    arguments, sizes = interface["arguments"], _sizes(interface, values)
    inputs = {
        each["name"]: values[each["name"]] if each["name"] in values else unwritten(each, sizes)
        for each in arguments
    }
    return OfKernel(label, path, inputs, name, [x["name"] for x in arguments if x["written"]])


def shape_of(argument: Argument, sizes: Mapping[str, Any]) -> list[int]:
    """Work a shape out. The build has just written its expressions, from the user's own file."""
    functions = {"__builtins__": {"min": min, "max": max, "int": int}}
    return [eval(size, functions, dict(sizes)) for size in argument["shape"]]


def unwritten(argument: Argument, sizes: Mapping[str, Any]) -> Tensor:
    dtype = getattr(torch, argument["dtype"])
    try:
        shape = shape_of(argument, sizes)
    except NameError as error:
        raise ValueError(
            f"The inputs do not give the size {error.name} of {argument['name']}. Add that tensor."
        ) from None
    return torch.full(shape, torch.nan if dtype.is_floating_point else _UNWRITTEN, dtype=dtype)


def _sizes(interface: Interface, values: Mapping[str, Any]) -> dict[str, Any]:
    sizes: dict[str, Any] = {}
    for each in interface["arguments"]:
        if (value := values.get(each["name"])) is not None:
            scalar = each["shape"] is None
            sizes |= (
                {each["name"]: value}
                if scalar
                else dict(zip(each["shape"], value.shape, strict=False))
            )
    return sizes


def from_file(
    path: Path, interfaces: Mapping[str, Interface], inputs: Path, only: Sequence[str] = ()
) -> list[Workload]:
    """Return the call of `run` on a file of inputs, or else of each kernel that they fit."""
    path, entries = path.resolve(), read_entries(inputs)
    if not all(name.isidentifier() for name in entries):
        raise ValueError(
            f"{inputs} must name each argument, got {list(entries)}. "
            "Save a dict with torch.save, or pass keywords to numpy.savez."
        )
    if "run" in names_in(path) or not any(interfaces.values()):
        return [OfRun(f"{path.stem} on {inputs.name}", path, entries)]
    wanted = [name for name in interfaces if any(fnmatchcase(name, x) for x in only or ["*"])]
    misfits = {name: _misfit(interfaces[name], entries) for name in wanted}
    if all(misfits.values()):
        reasons = "".join(f"\n  {name} {why}" for name, why in misfits.items())
        raise ValueError(f"{inputs} fits no kernel of {path.name}:{reasons or ' check --only.'}")
    return [
        of_kernel(
            f"{name} on {inputs.name}",
            path,
            name,
            interfaces[name],
            _plain(interfaces[name], entries),
        )
        for name, why in misfits.items()
        if not why
    ]


def _plain(interface: Interface, entries: Mapping[str, Any]) -> dict[str, Any]:
    """An .npz file holds a scalar as an array."""
    scalars = {each["name"] for each in interface["arguments"] if each["shape"] is None}
    return {
        k: v.item() if k in scalars and isinstance(v, Tensor) else v for k, v in entries.items()
    }


def _misfit(interface: Interface, entries: Mapping[str, Any]) -> str | None:
    arguments = {each["name"]: each for each in interface["arguments"]}
    needed = {name for name, each in arguments.items() if not each["written"]}
    if not needed <= set(entries) <= set(arguments):
        return f"takes {', '.join(arguments)}, and got {', '.join(entries)}"
    for name, value in entries.items():
        dtype, shape = arguments[name]["dtype"], arguments[name]["shape"]
        tensor = isinstance(value, Tensor)
        got = (
            f"{str(value.dtype).removeprefix('torch.')} of {value.dim()} axes" if tensor else value
        )
        if shape is not None and got != f"{dtype} of {len(shape)} axes":
            return f"takes {name} as {dtype} of {len(shape)} axes, and got {got}"
    return None
