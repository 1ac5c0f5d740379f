"""The entries that scipy.sparse.save_npz writes, read without SciPy."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from longattn.patterns import _adjacency, _indices

_COMPRESSED = ("indptr", "indices")
_NEEDED = {
    "csr": _COMPRESSED,
    "csc": _COMPRESSED,
    "bsr": (*_COMPRESSED, "data", "shape"),
    "coo": ("row", "col", "shape"),
    "dia": ("offsets", "data", "shape"),
}
_PARTS = ("format", "shape", "data", "coords", "row", "col", "offsets", *_COMPRESSED)


@dataclass(frozen=True)
class Matrix:
    """The entries that make up one sparse matrix, not yet checked."""

    parts: dict[str, Any]

    def read(self) -> tuple[Tensor, int | None]:
        """Return it as a sparse tensor, and no block size; or as a layout of BSR's blocks.

        SciPy chooses BSR and its blocks by itself, so they are a layout only if each is full.
        """
        parts, form = dict(self.parts), self.parts.get("format", "csr")
        if len(parts.get("coords", ())) == 2:
            parts["row"], parts["col"] = parts["coords"]
        sizes = parts.get("shape", [len(parts.get("indptr", ())) - 1] * 2)
        if form not in _NEEDED or not set(_NEEDED[form]) <= set(parts) or len(sizes) != 2:
            raise ValueError(
                f"a sparse matrix must be one of {', '.join(_NEEDED)} with two axes, got {form!r} "
                f"with {', '.join(parts)}. Convert it with .tocsr(), and save it with save_npz."
            )
        shape = [_indices.whole("shape", size) for size in sizes]
        data = _indices.as_tensor("data", parts["data"]) if "data" in parts else None
        try:
            if form == "bsr" and data is not None:
                return _blocks(parts, data, shape)
            if form == "dia" and data is not None:
                return _diagonals(_indices.integers("offsets", parts["offsets"]), data, shape), None
            if form == "coo":
                pairs = [_indices.integers(name, parts[name]) for name in ("row", "col")]
            else:
                order = -1 if form == "csc" else 1
                pairs = _compressed_pairs(parts, shape[::order])[::order]
            return _sparse(pairs, data, shape), None
        except (IndexError, RuntimeError, ZeroDivisionError) as error:
            raise ValueError(f"its sparse matrix is damaged: {error}.") from None

    @property
    def has_blocks(self) -> bool:
        return self.parts.get("format") == "bsr" and self.parts["data"].shape[1:] != (1, 1)


def grouped(entries: dict[str, Any]) -> dict[str, Any]:
    """Replace the parts of each sparse matrix by one `Matrix`, named after its first index.

    Bare `indptr` and `indices` count too, as a square CSR matrix.
    """
    entries = dict(entries)
    for prefix, first in list(_matrices(entries)):
        parts = {name: entries.pop(prefix + name) for name in _PARTS if prefix + name in entries}
        entries[prefix + first] = Matrix(parts)
    return entries


def _matrices(entries: dict[str, Any]) -> Iterator[tuple[str, str]]:
    for name in entries:
        last = name.rpartition(".")[2]
        prefix = name.removesuffix(last)
        form = entries.get(f"{prefix}format")
        is_declared = isinstance(form, str) and form in _NEEDED
        if (last == "indptr" and f"{prefix}indices" in entries) or (
            is_declared and last in ("row", "coords", "offsets")
        ):
            yield prefix, last


def _compressed_pairs(parts: dict[str, Any], shape: list[int]) -> list[Tensor]:
    pointers, indices = _indices.compressed_rows(
        parts["indptr"], parts["indices"], shape[1], _COMPRESSED
    )
    if len(pointers) != shape[0] + 1:
        raise ValueError(
            f"indptr must have {shape[0] + 1} entries for this shape and format, got "
            f'{len(pointers)}. If it lists columns, save format="csc" beside it.'
        )
    return [_adjacency.expand(pointers).long(), indices]


def _sparse(pairs: list[Tensor], data: Tensor | None, shape: list[int]) -> Tensor:
    """Values at the same place add up, as in SciPy."""
    values = torch.ones(len(pairs[0])) if data is None else data
    values = values.abs() if values.is_complex() else values.double()
    return torch.sparse_coo_tensor(torch.stack(pairs), values, shape, check_invariants=True)


def _blocks(parts: dict[str, Any], data: Tensor, shape: list[int]) -> tuple[Tensor, int | None]:
    height, width = data.shape[1], data.shape[2]
    grid = [shape[0] // height, shape[1] // width]
    rows, columns = _compressed_pairs(parts, grid)
    is_set = (data != 0).flatten(1)
    if height == width and torch.equal(is_set.all(dim=1), is_set.any(dim=1)):
        return _sparse([rows, columns], data[:, 0, 0], grid), height
    block, down, across = (data != 0).nonzero().T
    pairs = [rows[block] * height + down, columns[block] * width + across]
    return _sparse(pairs, data[block, down, across], shape), None


def _diagonals(offsets: Tensor, data: Tensor, shape: list[int]) -> Tensor:
    """`data[d, j]` stands in column `j` and row `j - offsets[d]`, if there is such a place."""
    diagonal, column = (data != 0).nonzero().T
    row = column - offsets[diagonal]
    inside = (row >= 0) & (row < shape[0]) & (column < shape[1])
    return _sparse([row[inside], column[inside]], data[diagonal[inside], column[inside]], shape)
