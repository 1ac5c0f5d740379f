"""Undoes broadcasting, so that each stored element is read once."""

from collections.abc import Sequence


def unexpanded(strides: Sequence[int]) -> tuple[slice, ...]:
    """Return the index that keeps one element of each broadcast axis."""
    return tuple(slice(None if stride else 1) for stride in strides)
