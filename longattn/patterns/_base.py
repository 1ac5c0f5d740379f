"""What every pattern offers."""

from abc import ABC, abstractmethod
from typing import TypeVar

import torch

from longattn.ops._backends.interface import Traversal

_Pattern = TypeVar("_Pattern", bound="Pattern")


class Pattern(ABC):
    """Says which keys each query sees. Patterns are immutable and can be pickled."""

    _causal_globals = False  # Whether `global_mask` shows no token a later one.

    @abstractmethod
    def to_dense(self, queries: int, keys: int, *, q_offset: int | None = None) -> torch.Tensor:
        """Return a bool mask in which True is visible.

        Its shape is (queries, keys), or (heads, queries, keys) if heads differ. `q_offset` is
        the key position of query 0, `keys - queries` by default.
        """

    @abstractmethod
    def _traversal(
        self, heads: int, queries: int, keys: int, q_offset: int, device: torch.device
    ) -> Traversal:
        """Check that the pattern fits these sizes, and return it as data on `device`.

        This runs on every call, and torch.compile traces it with symbolic sizes.
        """


def storable(pattern: type[_Pattern]) -> type[_Pattern]:
    """Store a class under its public name, and let `torch.load(weights_only=True)` build it."""
    pattern.__module__ = "longattn"
    torch.serialization.add_safe_globals([pattern])
    return pattern
