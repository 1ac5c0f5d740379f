"""What every pattern offers."""

from abc import ABC, abstractmethod
from typing import Any, TypeVar

import torch

from longattn.ops._backends.interface import Traversal

_Stored = TypeVar("_Stored", bound=object)
#: The version of the pickled state.
_FORMAT = 1


class Pattern(ABC):
    """Says which keys each query sees. Patterns have no setters, and can be pickled."""

    _causal_globals = False  # Whether `global_mask` shows no token a later one.
    #: A fixed pattern's calls, for `ops._plans`. Windows share theirs, and differ by `_band`.
    _plans: dict[Any, Any]
    _band: Any = None

    @abstractmethod
    def to_dense(self, queries: int, keys: int, *, q_offset: int | None = None) -> torch.Tensor:
        """Return a bool mask in which True is visible.

        Its shape is (queries, keys), after any heads, or batch and heads, that differ. `q_offset`
        is the key position of query 0, `keys - queries` by default.
        """

    @abstractmethod
    def _traversal(
        self, heads: int, queries: int, keys: int, q_offset: int, device: torch.device
    ) -> Traversal:
        """Check that the pattern fits these sizes, and return it as data on `device`.

        This runs on every call, and torch.compile traces it with symbolic sizes.
        """


def storable(pattern: type[_Stored]) -> type[_Stored]:
    """Store a class under its public name, and let `torch.load(weights_only=True)` build it."""
    pattern.__module__ = "longattn"
    torch.serialization.add_safe_globals([pattern])
    return pattern


def stored(**fields: Any) -> dict[str, Any]:
    """Return a pattern's pickled state."""
    return {"format": _FORMAT, **fields}


def checked_state(pattern: object, state: Any, *names: str) -> list[Any]:
    """Return some fields of a state that `stored` made."""
    kind, found = type(pattern).__name__, state.get("format") if isinstance(state, dict) else None
    if found != _FORMAT:
        raise ValueError(
            f"This longattn reads a stored {kind} of format {_FORMAT}, got format {found!r}. "
            "Upgrade longattn, or build the pattern again."
        )
    if missing := [name for name in names if name not in state]:
        raise ValueError(f"The stored {kind} lacks {missing[0]!r}. Build the pattern again.")
    return [state[name] for name in names]
