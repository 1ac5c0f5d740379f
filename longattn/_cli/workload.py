"""A call of some kernels with what it should return, for `tune` and `check`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from longattn import runtime
from longattn.ops._backends.cpu import tiled

Call = Callable[[], Sequence[Tensor]]

#: Of each element's own size, plus as much of the largest that is expected.
_TOLERANCES = {torch.float64: 1e-10, torch.float32: 5e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}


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

    def problem(self, expected: Sequence[Tensor], device: torch.device) -> str | None:
        """Make the call, and describe the first element that is wrong, if one is."""
        # This fills new tensors with NaN, which exposes any part that a kernel leaves unwritten.
        torch._C._set_deterministic_algorithms(True, warn_only=True)
        try:
            return mismatch(self.prepare(device)(), expected, self.tolerance)
        finally:
            torch._C._set_deterministic_algorithms(False)

    def kernels(self, device: torch.device, extended: bool) -> tuple[list[str], list[str]]:
        """Return the kernels that `prepare` launches, and those that the call does.

        None is run, and no library is read. `extended` stands in for `tiled.has_extension`.
        """
        names: list[str] = []

        def note(name: str, device: torch.device | None = None) -> Callable[..., None]:
            return lambda *arguments: names.append(name)

        real = runtime.kernel, tiled.has_extension
        runtime.kernel, tiled.has_extension = note, lambda: extended  # type: ignore[assignment]
        try:
            call = self.prepare(device)
            before = len(names)
            call()
        finally:
            runtime.kernel, tiled.has_extension = real
        return names[:before], names[before:]


def mismatch(
    results: Sequence[Tensor], expected: Sequence[Tensor], tolerance: float | None
) -> str | None:
    """Describe the first element that is wrong, if one is."""
    shapes = [[tuple(tensor.shape) for tensor in tensors] for tensors in (results, expected)]
    if shapes[0] != shapes[1]:
        return f"the shapes are {shapes[0]}, not {shapes[1]}"
    sizes = [_size(tensor) for tensor in expected]
    for number, (result, wanted) in enumerate(zip(results, expected, strict=True)):
        allowed = _TOLERANCES.get(result.dtype, 0.0) if tolerance is None else tolerance
        # A result that should be zero throughout still carries the others' rounding.
        largest = max(sizes[number], 0.01 * max(sizes))
        result, wanted = result.detach().cpu().double(), wanted.double()
        wrong = ~torch.isclose(result, wanted, allowed, allowed * largest, equal_nan=True)
        if wrong.any():
            at = tuple(wrong.nonzero()[0].tolist())
            return f"result {number} at {list(at)} is {result[at]:.6g}, not {wanted[at]:.6g}"
    return None


def _size(expected: Tensor) -> float:
    """Return the largest magnitude, unless that is far off the rest, as a mask's -1e9 is."""
    sizes = expected.double().nan_to_num(0, 0, 0).abs()
    sizes = sizes[sizes > 0]
    return min(float(sizes.max()), 100 * float(sizes.median())) if len(sizes) else 0.0
