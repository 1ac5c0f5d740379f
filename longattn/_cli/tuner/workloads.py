"""The calls that candidates are checked and timed on."""

import argparse
import ctypes
import hashlib
import runpy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from longattn import runtime
from longattn._cli import readers
from longattn._cli.readers.arrays import read_entries
from longattn._cli.readers.names import named_pattern
from longattn._cli.tuner import oracle
from longattn.functional import attention
from longattn.patterns import BlockSparse, Graph
from longattn.patterns._indices import whole

Call = Callable[[], Sequence[Tensor]]

DEFAULT_LENGTH = 4096
#: A tile serves every later call, so it is also checked at these (length, head size).
_AWKWARD_SIZES = ((9, 1), (203, 7), (70, 256))


class Workload(ABC):
    """One call with its inputs. It is pickled, with what it should return, for the children."""

    label: str
    timed = True
    tolerance: float | None = None  # By default it follows from the result's dtype.

    @abstractmethod
    def prepare(self, device: torch.device) -> Call:
        """Do whatever is not to be timed, and return the call."""

    @abstractmethod
    def expected(self) -> list[Tensor]:
        """Return what the call should give, computed without any of the kernels."""

    @abstractmethod
    def data(self) -> list[object]:
        """Return all that the call depends on, so that a search can tell whether to resume."""

    def kernels(self, device: torch.device) -> tuple[list[str], list[str]]:
        """Return the kernels that `prepare` launches, and those that the call does. None is run."""
        names: list[str] = []

        def note(name: str, device: torch.device | None = None) -> Callable[..., None]:
            return lambda *arguments: names.append(name)

        load, runtime.kernel = runtime.kernel, note  # type: ignore[assignment]
        try:
            call = self.prepare(device)
            before = len(names)
            call()
        finally:
            runtime.kernel = load
        return names[:before], names[before:]


@dataclass
class Attention(Workload):
    label: str
    sized: readers.Sized
    tensors: list[Tensor]  # Query, key, value, and the gradient of the output.
    backward: bool
    timed: bool = True

    def prepare(self, device: torch.device) -> Call:
        query, key, value, grad = (tensor.detach().to(device) for tensor in self.tensors)
        if not self.backward:
            return lambda: attention(query, key, value, self.sized.pattern, return_lse=True)
        inputs = [tensor.requires_grad_() for tensor in (query, key, value)]
        out = attention(query, key, value, self.sized.pattern)
        return lambda: torch.autograd.grad(out, inputs, grad, retain_graph=True)

    def expected(self) -> list[Tensor]:
        query, key, value, grad = self.tensors
        traversal = self.sized.traversal()
        results = oracle.attention(query, key, value, grad if self.backward else None, traversal)
        return [result.float() for result in (results[2:] if self.backward else results)]

    def data(self) -> list[object]:
        *band, index = self.sized.traversal()
        return [self.label, *band, *(index or ()), *(t.stride() for t in self.tensors)]


@dataclass
class OwnKernel(Workload):
    """The `run` of a user's kernel file, checked against its `reference`."""

    label: str
    path: Path
    inputs: dict[str, Any]

    def __post_init__(self) -> None:
        names = runpy.run_path(str(self.path))
        if missing := [name for name in ("run", "reference") if not callable(names.get(name))]:
            raise ValueError(f"To be tuned, {self.path} must define the function {missing[0]}.")
        self.tolerance = names.get("TOLERANCE")

    def prepare(self, device: torch.device) -> Call:
        return self._bind("run", lambda tensor: tensor.to(device, copy=True))

    def expected(self) -> list[Tensor]:
        def widen(tensor: Tensor) -> Tensor:
            return tensor.to(torch.float64 if tensor.is_floating_point() else None, copy=True)

        return list(self._bind("reference", widen)())

    def data(self) -> list[object]:
        return [self.path.read_bytes(), *self.inputs, *self.inputs.values()]

    def _bind(self, name: str, convert: Callable[[Tensor], Tensor]) -> Call:
        function = runpy.run_path(str(self.path))[name]
        inputs = {k: convert(v) if isinstance(v, Tensor) else v for k, v in self.inputs.items()}

        def call() -> Sequence[Tensor]:
            result = function(**inputs)
            return [result] if isinstance(result, Tensor) else result

        return call


def own_kernel(path: Path, inputs: Path) -> Workload:
    entries = read_entries(inputs)
    if not all(name.isidentifier() for name in entries):
        raise ValueError(
            f"{inputs} must name each argument of `run`, got {list(entries)}. "
            "Save a dict with torch.save, or pass keywords to numpy.savez."
        )
    return OwnKernel(f"{path.stem} on {inputs.name}", path.resolve(), entries)


def for_patterns(options: argparse.Namespace) -> Iterator[Workload]:
    """Yield the user's calls, then small awkward ones for each kind of pattern among them."""
    names: dict[str, None] = {}
    passes = [False, True] if options.passes == "both" else [options.passes == "backward"]
    for text in options.pattern:
        sized = readers.resolve(text, options, DEFAULT_LENGTH)
        default_heads = sized.heads if sized.heads > 1 else 12
        heads = whole("--heads", default_heads if options.heads is None else options.heads, 1)
        shape = (
            whole("--batch", options.batch, 1),
            heads,
            whole("--kv-heads", heads if options.kv_heads is None else options.kv_heads, 1),
            whole("--dim", options.dim, 1),
        )
        yield from _calls(sized, shape, options, passes, timed=True)
        kinds = {Graph: "random:19", BlockSparse: "bigbird:24,causal=true"}
        names[kinds.get(type(sized.pattern), "window:50,9,dilation=1/2")] = None
    for name in names:
        for length, size in _AWKWARD_SIZES:
            sized = named_pattern(name, length, None)
            yield from _calls(sized, (2, 2, 1, size), options, passes, timed=False)


def _calls(
    sized: readers.Sized,
    shape: tuple[int, int, int, int],
    options: argparse.Namespace,
    passes: list[bool],
    timed: bool,
) -> list[Workload]:
    batch, heads, kv_heads, size = shape
    generator = torch.Generator().manual_seed(0)

    def random(count: int, length: int) -> Tensor:
        tensor = torch.randn(batch, length, count, size, generator=generator).transpose(1, 2)
        tensor = tensor.to(getattr(torch, options.dtype))
        return tensor if options.transposed else tensor.contiguous()

    rows, columns = (heads, sized.queries), (kv_heads, sized.keys)
    tensors = [random(*each) for each in (rows, columns, columns, rows)]
    label = f"{sized.origin}, {options.dtype} {batch} x {heads} x {sized.queries} x {size}"
    return [
        Attention(f"{label}, {'backward' if back else 'forward'}", sized, tensors, back, timed)
        for back in passes
    ]


def fingerprint(workloads: Sequence[Workload]) -> str:
    digest = hashlib.sha256()
    for item in (item for workload in workloads for item in workload.data()):
        if isinstance(item, Tensor):
            dense = item.to_dense().contiguous()
            digest.update(f"{item.dtype}{item.shape}".encode())
            digest.update((ctypes.c_char * dense.nbytes).from_address(dense.data_ptr()))
        else:
            digest.update(repr(item).encode())
    return digest.hexdigest()
