"""The biases that are functions of the distance from a query to a key."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from longattn import _checks
from longattn._spec.limits import MAX_LENGTH
from longattn._spec.signatures.attention import BIAS_MARGIN, BY_DISTANCE, BY_KEY, SLOPE
from longattn.ops._tracing import frozen
from longattn.patterns._base import storable

_MOST_ENTRIES = MAX_LENGTH - 2 * BIAS_MARGIN


@storable
@dataclass(frozen=True, eq=False)
class Alibi:
    """Adds `-slopes[h] * abs(j - position)` to the score of key `j` in head `h`.

    `slopes` is (heads,) or (batch, heads), and may require gradients.
    """

    slopes: Tensor

    def __post_init__(self) -> None:
        _checks.dense("Alibi's slopes", self.slopes)


@storable
@dataclass(frozen=True, eq=False)
class RelativeBias:
    """Adds `table[h, clamp(origin + j - position, 0, n - 1)]` to the score of key `j` in head `h`.

    `table` is (heads, n), and may require gradients. `origin` is the column for a distance of 0.
    """

    table: Tensor
    origin: int

    def __post_init__(self) -> None:
        _checks.dense("RelativeBias's table", self.table)
        if self.table.dim() != 2 or not 0 < self.table.shape[1] <= _MOST_ENTRIES:
            raise ValueError(
                f"RelativeBias's table must be (heads, n) with n from 1 to {_MOST_ENTRIES}, got "
                f"{tuple(self.table.shape)}. If it is (n, heads), use .T."
            )
        if abs(_checks.integer("origin", self.origin)) > _MOST_ENTRIES:
            raise ValueError(
                f"origin must be within {_MOST_ENTRIES} of 0, got {self.origin}. "
                "Pass the table's column for a distance of 0."
            )


def bias_fields(bias: Any) -> tuple[Tensor | None, int, int]:
    """Return the `bias`, `bias_kind` and `origin` of `Options`."""
    if bias is None or isinstance(bias, Tensor):
        return bias, BY_KEY, 0
    if isinstance(bias, Alibi):
        return bias.slopes, SLOPE, 0
    if isinstance(bias, RelativeBias):
        return bias.table, BY_DISTANCE, _checks.integer("origin", frozen(bias.origin, "origin"))
    raise TypeError(
        f"bias must be a tensor, an Alibi or a RelativeBias, got {type(bias).__name__}. "
        "Use torch.as_tensor."
    )
