"""What the patterns that are driven by an index share: its devices and its stored form."""

import pickle
from abc import abstractmethod
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any, TypeVar

import torch
from torch import Tensor

from longattn.ops._backends.interface import Adjacency
from longattn.patterns import _adjacency, _entries
from longattn.patterns._base import Pattern, checked_state, stored

_Self = TypeVar("_Self", bound="IndexedPattern")


class IndexedPattern(Pattern):
    """A pattern that owns a checked index and its transpose, and one copy per device in use."""

    _index: Adjacency
    _copies: dict[str, Adjacency]

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        # Between processes, torch would share the tensors of `__getstate__` by file descriptor.
        # Those are copies, closed before a spawned child exists, so a pattern travels as bytes.
        ForkingPickler.register(cls, lambda pattern: (pickle.loads, (pickle.dumps(pattern),)))

    def to(self: _Self, device: torch.device | str | int) -> _Self:
        """Copy the index to a device now, and return this pattern.

        An eager call does this by itself, once. Do it beforehand if the first call on that device
        is compiled, exported or captured in a CUDA graph.
        """
        self._index_on(torch.empty(0, device=device).device)
        return self

    def _set_index(
        self, rows: Tensor, columns: Tensor, row_count: int, column_count: int, layers: int = 1
    ) -> None:
        """Derive the index from checked pairs, as `_adjacency.adjacency` takes them."""
        _entries.check(max(len(rows), layers * row_count, layers * column_count))
        self._index = _lasting(_adjacency.adjacency, rows, columns, row_count, column_count, layers)
        self._copies, self._plans = {}, {}

    def _index_on(self, device: torch.device) -> Adjacency:
        if device == self._index.pointers.device:
            return self._index
        name = f"{device.type}:{device.index}"
        if name in self._copies:
            return self._copies[name]
        if torch.compiler.is_compiling() or torch.jit.is_tracing():
            return _moved(self._index, device)
        copy = _lasting(_moved, self._index, device)
        if type(copy.pointers) is Tensor:  # A tracer's stand-ins must not outlive the trace.
            self._copies[name] = copy
        return copy

    def _pairs(self) -> tuple[Tensor, Tensor]:
        """Return the row and the column of each entry, as int64 on the CPU."""
        rows = _adjacency.expand(self._index.pointers.cpu())
        return rows.long(), self._index.indices.cpu().long()

    @abstractmethod
    def _settings(self) -> dict[str, Any]:
        """Return the plain values that define this pattern together with its rows."""

    @abstractmethod
    def _restore(self, state: dict[str, Any]) -> None:
        """Check a stored state as if a user had passed it, and initialise from it."""

    def __getstate__(self) -> dict[str, Any]:
        pointers, indices = (part.to("cpu", copy=True) for part in self._index[:2])
        return stored(pointers=pointers, indices=indices, **self._settings())

    def __setstate__(self, state: dict[str, Any]) -> None:
        name = type(self).__name__
        checked_state(self, state)
        try:
            self._restore(state)
        except KeyError as error:
            raise ValueError(f"The stored {name} lacks {error}. Build the pattern again.") from None

    def __deepcopy__(self: _Self, memo: dict[int, Any]) -> _Self:
        return self  # Immutable, so cloned layers share one index.


def _moved(index: Adjacency, device: torch.device) -> Adjacency:
    return Adjacency(*(part.to(device) for part in index))


def _lasting(make: Callable[..., Adjacency], *arguments: Any) -> Adjacency:
    """Make an index that serves later calls, in whatever mode they and this one run.

    Autograd cannot save a tensor of inference mode, and a wrapper of `torch.func` has no memory.
    """
    with torch.inference_mode(False):
        return Adjacency(*map(torch.func.debug_unwrap, make(*arguments)))
