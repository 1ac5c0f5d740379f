"""The entries that scipy.sparse.save_npz writes, read without SciPy."""

from typing import Any

import torch
from torch import Tensor

from longattn.patterns import _adjacency, _indices

_COMPRESSED = ("indptr", "indices")
_NEEDED = {
    "csr": _COMPRESSED,
    "csc": _COMPRESSED,
    "bsr": (*_COMPRESSED, "data"),
    "coo": ("row", "col"),
    "dia": ("offsets", "data"),
}


def holds_matrix(entries: dict[str, Any]) -> bool:
    """Bare `indptr` and `indices` count too, as a square CSR matrix."""
    return set(_COMPRESSED) <= set(entries) or {"format", "shape"} <= set(entries)


def as_mask(entries: dict[str, Any]) -> Tensor:
    """Return the non-zero entries, or the stored blocks of BSR, as a checked sparse tensor."""
    form, data = entries.get("format", "csr"), entries.get("data")
    if form not in _NEEDED or not all(isinstance(entries.get(n), Tensor) for n in _NEEDED[form]):
        raise ValueError(
            f"a sparse matrix must be one of {', '.join(_NEEDED)} with two axes, got {form!r} with "
            f"{', '.join(entries)}. Convert it with .tocsr(), and save it with save_npz."
        )
    sizes = entries["shape"] if "shape" in entries else [len(entries["indptr"]) - 1] * 2
    shape = [_indices.whole("shape", size) for size in sizes]
    if form == "bsr":
        blocks = entries["data"]
        if blocks.dim() != 3 or not 0 < blocks.shape[1] == blocks.shape[2]:
            raise ValueError("a BSR matrix must have square blocks. Convert it with .tocsr().")
        shape, data = [size // blocks.shape[1] for size in shape], None
    try:
        if form == "dia":
            pairs, data = _diagonals(entries["offsets"], entries["data"], shape), None
        elif form == "coo":
            pairs = [_indices.integers(name, entries[name]) for name in _NEEDED[form]]
        else:
            order = -1 if form == "csc" else 1
            pointers, indices = _indices.compressed_rows(
                entries["indptr"], entries["indices"], shape[::order][1]
            )
            pairs = [_adjacency.expand(pointers).long(), indices][::order]
        values = torch.ones(len(pairs[0])) if data is None else (data != 0).float()
        return torch.sparse_coo_tensor(torch.stack(pairs), values, shape, check_invariants=True)
    except (IndexError, RuntimeError) as error:
        raise ValueError(f"its sparse matrix is damaged: {error}.") from None


def _diagonals(offsets: Tensor, data: Tensor, shape: list[int]) -> list[Tensor]:
    """`data[d, j]` stands in column `j` and row `j - offsets[d]`, if there is such a place."""
    diagonal, column = (data != 0).nonzero().T
    row = column - _indices.integers("offsets", offsets)[diagonal]
    inside = (row >= 0) & (row < shape[0]) & (column < shape[1])
    return [row[inside], column[inside]]
