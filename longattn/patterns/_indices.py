"""Checks of the sizes, indices and masks that users describe patterns with."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from longattn import _checks
from longattn._spec.limits import MAX_LENGTH
from longattn.ops import _compressed
from longattn.ops._strides import unexpanded
from longattn.ops._tracing import frozen, recheck
from longattn.patterns import _entries


class Entry(NamedTuple):
    """One element of a user's tensor, kept so that an error can point at it."""

    place: str  # As in "index[3, 2]".
    value: int


def whole(name: str, value: Any, least: int = 0, most: int | None = MAX_LENGTH) -> int:
    """Return an integer within these bounds, which may be symbolic."""
    number = _checks.integer(name, value)
    frozen(value, name)
    if number < least or (most is not None and number > most):
        rule = f"at least {least}" if most is None else f"between {least} and {most}"
        raise ValueError(f"{name} must be {rule}, got {number}.")
    return number


def as_tensor(name: str, data: Any) -> Tensor:
    """Return a tensor, an array or nested lists as a tensor that holds values."""
    if not isinstance(data, Tensor):
        try:
            data = _converted(data)
        except (TypeError, ValueError, RuntimeError) as error:
            raise TypeError(
                f"{name} must be a tensor, an array, or lists of equal length, got "
                f"{type(data).__name__} ({error}). Convert it with torch.tensor."
            ) from None
        return data if data.numel() else data.long()
    if data.is_meta:
        raise ValueError(
            f"{name} must hold values, got a tensor on the meta device. Make it with device='cpu'."
        )
    return data.detach()


def _converted(data: Any) -> Tensor:
    strides = getattr(data, "strides", None)
    if not strides or not hasattr(data, "astype"):
        return torch.tensor(data, device="cpu")
    # Torch refuses a NumPy array's reversed strides and foreign byte order, and fills a broadcast.
    stored = data[unexpanded(strides)].astype(data.dtype.newbyteorder("="), order="C")
    return torch.from_numpy(stored).expand(data.shape)


def integers(name: str, data: Any) -> Tensor:
    """Return indices as a dense int64 tensor, which may be the caller's own."""
    return _widened(_of_integers(name, data))


def _of_integers(name: str, data: Any) -> Tensor:
    tensor = as_tensor(name, data)
    if tensor.dtype == torch.bool or tensor.layout != torch.strided:
        raise TypeError(
            f"{name} must be a dense tensor of integers, got {tensor.dtype} in {tensor.layout}. "
            "For a mask or an adjacency matrix, use Graph.from_dense."
        )
    if tensor.is_floating_point() or tensor.is_complex():
        raise TypeError(
            f"{name} must hold integers, got {tensor.dtype}{_example_of_float(name, tensor)}. "
            "Build it with an integer dtype, or convert it with .long()."
        )
    return tensor


def _widened(tensor: Tensor) -> Tensor:
    if tensor.dtype == torch.uint64:  # Values from 2**63 up would turn negative, and so empty.
        return tensor.long().where(tensor.long() >= 0, 2**63 - 1)
    return tensor.long()


def _used(slots: Tensor) -> Tensor:
    return slots >= 0 if slots.is_signed() else torch.ones_like(slots, dtype=torch.bool)


def _example_of_float(name: str, tensor: Tensor) -> str:
    if tensor.numel() == 0:
        return ""
    at = int((tensor.real != tensor.real.round()).flatten().byte().argmax())
    return f" ({_place(name, tensor, at)} is {tensor.flatten()[at].item()})"


def table(name: str, data: Any) -> Tensor:
    """Return an index table as int64 (queries, slots). A leading axis of size 1 is dropped."""
    tensor = _of_integers(name, data)
    if tensor.dim() == 3 and frozen(tensor.shape[0], f"the leading size of {name}") == 1:
        tensor = tensor[0]
    if tensor.dim() != 2:
        raise ValueError(
            f"{name} must have shape (queries, slots), got {tuple(tensor.shape)}. "
            "One table serves every batch item and head, so pass a single one."
        )
    whole("queries", len(tensor))
    _entries.check_marked(tensor, _used)
    return _widened(tensor)


def edges(name: str, data: Any) -> Tensor:
    """Return an edge list as int64 (2, edges), with no negative node."""
    tensor = _of_integers(name, data)
    if tensor.dim() != 2 or frozen(tensor.shape[0], f"the rows of {name}") != 2:
        raise ValueError(
            f"{name} must have shape (2, edges), got {tuple(tensor.shape)}. "
            "Transpose a list of (source, target) pairs."
        )
    _entries.check(tensor.shape[1])
    tensor = _widened(tensor)
    refuse_any(name, tensor, tensor < 0, "not be negative", "Drop that edge.")
    return tensor


def largest(name: str, tensor: Tensor) -> Entry:
    """Return the first of the largest elements, or a value of -1 if there is none."""
    if frozen(tensor.numel() == 0, f"whether {name} is empty"):
        return Entry(name, -1)
    top, at = tensor.flatten().max(dim=0)
    value = frozen(top.clamp(min=-1), f"the largest entry of {name}")
    return Entry(_place(name, tensor, int(at)), value)


def check_below(entry: Entry, count: int, what: str = "keys") -> None:
    """Refuse an index that is past the end."""
    holds = entry.value < count
    recheck(holds, f"Indices must be below the number of {what}")
    if not holds:
        raise ValueError(
            f"Indices must be below the number of {what}, {count}, but {entry.place} is "
            f"{entry.value}. Indices count from 0; build them for the length that they are used on."
        )


def refuse_any(name: str, tensor: Tensor, wrong: Tensor, rule: str, remedy: str) -> None:
    """Refuse the first element of `tensor` where `wrong` is set."""
    holds = ~wrong.any()
    recheck(holds, f"{name} must {rule}")
    if not holds:
        at = int(wrong.flatten().byte().argmax())
        value = tensor.flatten()[at].item()
        raise ValueError(f"{name} must {rule}, but {_place(name, tensor, at)} is {value}. {remedy}")


def visible(name: str, mask: Tensor) -> Tensor:
    """Return the coordinates, (dimensions, count), of what is set in a dense or sparse mask."""
    remedy = "Pass a bool tensor in which True is visible; for an additive mask, `mask == 0`."
    if mask.layout != torch.strided:
        stored = mask._values() if mask.is_sparse else mask.values()
        _entries.check_marked(stored, lambda values: values)
        sparse = mask.to_sparse_coo().coalesce()
        at = (sparse.values() != 0).nonzero().T  # Its rows after the first are the dense axes.
        return torch.cat([sparse.indices()[:, at[0]], at[1:]])
    _entries.check_marked(mask, lambda values: values)
    if mask.dtype != torch.bool:
        refuse_any(name, mask, (mask != 0) & (mask != 1), "hold only 0 and 1", remedy)
    return (mask != 0 if mask.dtype != torch.bool else mask).nonzero().T


def compressed_rows(
    pointers: Any, indices: Any, column_count: int, names: tuple[str, str] = ("pointers", "indices")
) -> tuple[Tensor, Tensor]:
    """Return compressed rows as checked int64 tensors."""
    pointers, indices = integers(names[0], pointers), integers(names[1], indices)
    if pointers.dim() != 1 or indices.dim() != 1 or len(pointers) == 0:
        raise ValueError(
            f"{names[0]} must have shape (rows + 1,) and {names[1]} (entries,), got "
            f"{tuple(pointers.shape)} and {tuple(indices.shape)}."
        )
    remedy = "Row r lists {1}[{0}[r]:{0}[r + 1]].".format(*names)
    _compressed.check(pointers, indices, column_count, names, remedy)
    return pointers, indices


def _place(name: str, tensor: Tensor, at: int) -> str:
    coordinates = []
    for size in reversed(tensor.shape):
        at, coordinate = divmod(at, int(size))
        coordinates.append(coordinate)
    return f"{name}{coordinates[::-1]}"
