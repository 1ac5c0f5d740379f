"""A pattern together with the sizes that it is used at."""

from dataclasses import dataclass

import torch

from longattn import _checks
from longattn.ops._backends.interface import Traversal
from longattn.patterns import BlockSparse, Ranges, Select
from longattn.patterns._base import Pattern
from longattn.patterns._indices import whole


@dataclass(frozen=True)
class Sized:
    pattern: Pattern
    queries: int
    keys: int
    origin: str  # The name, or the file and how it was read.

    def __post_init__(self) -> None:
        whole("The length", self.queries, least=1)
        whole("The number of keys", self.keys, least=1)
        sizes = 1, self.heads, self.queries, self.keys
        _checks.tables(torch.empty(0, device="cpu"), sizes, self.traversal())

    @property
    def heads(self) -> int:
        """How many heads the pattern tells apart: 1 if it is the same for all."""
        if isinstance(self.pattern, BlockSparse):
            return self.pattern._layers
        if isinstance(self.pattern, Ranges | Select):
            return (1, *table_of(self.pattern).shape)[-3]
        dilation = getattr(self.pattern, "dilation", 1)
        return 1 if isinstance(dilation, int) else len(dilation)

    def traversal(self) -> Traversal:
        offset, cpu = self.keys - self.queries, torch.device("cpu")
        return self.pattern._traversal(self.heads, self.queries, self.keys, offset, cpu)


def table_of(pattern: Ranges | Select) -> torch.Tensor:
    return pattern.start if isinstance(pattern, Ranges) else pattern.index
