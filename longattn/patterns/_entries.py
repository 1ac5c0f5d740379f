"""Count a pattern's entries without listing them, to refuse too many before any allocation."""

from collections.abc import Callable

from torch import Tensor

from longattn import _checks
from longattn._spec.limits import MAX_ENTRIES
from longattn.ops._strides import unexpanded


def check(entries: int) -> None:
    """Refuse more than an index can count. Call it before those entries are listed."""
    _checks.entries("A pattern", entries, "Use larger blocks, or split the sequence.")


def check_marked(tensor: Tensor, marks: Callable[[Tensor], Tensor]) -> None:
    """Refuse a tensor in which too many elements become entries, reading each stored one once."""
    if tensor.numel() > MAX_ENTRIES:
        stored = tensor[unexpanded(tensor.stride())]
        check(int(marks(stored).count_nonzero()) * int(tensor.numel() // stored.numel()))


def band(size: int, reach: int, extra: int = 0) -> int:
    """Count the entries of a square band, `reach` to each side, with up to `extra` more per row."""
    full = min(size, 2 * reach + 1 + extra)
    return sum(ramp(rows, reach + 1 + extra, full) for rows in (size // 2, size - size // 2))


def ramp(count: int, first: int, most: int) -> int:
    """Return the sum of `min(first + i, most)` for `0 <= i < count`."""
    rising = min(count, max(most - first, 0))
    return rising * first + rising * (rising - 1) // 2 + (count - rising) * most
