"""Patterns from files. Where an array could mean two things, the user is asked which."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from longattn._cli.readers import scipy_files
from longattn._cli.readers.arrays import read_entries
from longattn._cli.readers.sized import Sized
from longattn.patterns import BlockSparse, Graph, _indices
from longattn.patterns._base import Pattern

#: What an array can be, for `--as`.
KINDS = {
    "index": "an index table",
    "edges": "an edge list",
    "mask": "a mask in which True is visible",
    "blocked": "a mask in which True is blocked",
}
#: Names that say what an array is.
_NAMED = {
    "index": "index",
    "q_k_mask": "index",
    "edge_index": "edges",
    "edges": "edges",
    "layout": "mask",
}
_LOWEST_BIAS = -1e4  # An additive mask hides keys with this, or less.


@dataclass(frozen=True)
class Request:
    """What the command line adds to a file."""

    length: int | None = None
    keys: int | None = None
    kind: str | None = None
    entry: str | None = None
    block_size: int | None = None
    causal: bool = False


def read_pattern(path: Path, request: Request) -> Sized:
    """Return the pattern in a file, checked as if it had been passed to its constructor."""
    entries = read_entries(path)
    try:
        if request.entry is None and scipy_files.holds_matrix(entries):
            name, found = "", scipy_files.as_mask(entries)
            if entries.get("format") == "bsr" and request.block_size is None:
                request = replace(request, block_size=entries["data"].shape[1])
        else:
            name, found = _choose_entry(entries, request.entry)
        if isinstance(found, Pattern):
            return _sized(found, request, path.name)
        request = _with_stored_settings(request, entries, name)
        found = _squeeze(_indices.as_tensor(name or "the array", found))
        kind = request.kind or _NAMED.get(name.rpartition(".")[2]) or _guess_kind(found, request)
        origin = f"{path.name}{f'[{name}]' if name else ''}, read as {KINDS[kind]}"
        return _sized(_construct(found, kind, request), request, origin)
    except (RuntimeError, TypeError, ValueError) as error:  # Torch refuses rare dtypes.
        raise ValueError(f"{path}: {error}") from None


def _choose_entry(entries: dict[str, Any], wanted: str | None) -> tuple[str, Any]:
    usable = {
        name: value
        for name, value in entries.items()
        if isinstance(value, Pattern) or (isinstance(value, Tensor) and value.dim() > 1)
    }
    known = [name for name in usable if name.rpartition(".")[2] in (*_NAMED, "mask", "pattern")]
    choices = [wanted] if wanted is not None else known or list(usable)
    if len(choices) == 1 and choices[0] in usable:
        return choices[0], usable[choices[0]]
    if not usable:
        raise ValueError("it holds no pattern, and no array with two or more axes.")
    asked = "" if wanted is None else f", not {wanted!r}"
    raise ValueError(f"it holds {', '.join(map(repr, usable))}{asked}. Choose one with --entry.")


def _with_stored_settings(request: Request, entries: dict[str, Any], name: str) -> Request:
    """Read the `block_size` and `causal` that were saved beside a layout."""
    if request.block_size is None and "block_size" in entries:
        request = replace(request, block_size=entries["block_size"])
    if request.block_size is None and (request.causal or name == "layout"):
        raise ValueError("a layout of blocks needs their size. Pass --block-size.")
    return replace(request, causal=request.causal or bool(entries.get("causal", False)))


def _squeeze(array: Tensor) -> Tensor:
    while array.dim() > 2 and len(array) == 1 and array.layout == torch.strided:
        array = array[0]
    return array


def _guess_kind(array: Tensor, request: Request) -> str:
    if array.layout != torch.strided or array.numel() == 0:
        return "mask"
    binary = bool(((array == 0) | (array == 1)).all())
    if array.dtype == torch.bool or binary or request.block_size is not None:
        square = array.dim() == 2 and array.shape[0] == array.shape[1]
        if square and not array.diagonal().bool().any() and array.bool().float().mean() > 0.5:
            raise ValueError(
                "most of this mask is True but none of its diagonal, so True may mean blocked, as "
                "in Pyraformer. Pass --as blocked, or --as mask if True is visible."
            )
        return "mask"
    if _is_additive(array):
        return "mask"
    if array.dim() == 2 and array.shape[1] == 2 and not (array.long() < 0).any():
        raise ValueError(
            f"integers of shape {tuple(array.shape)} may be two keys per query, or (source, "
            "target) pairs. Pass --as index or --as edges."
        )
    return "edges" if array.dim() == 2 and len(array) == 2 else "index"


def _is_additive(array: Tensor) -> bool:
    if not array.is_floating_point() or array.layout != torch.strided:
        return False
    hidden = array <= _LOWEST_BIAS
    return bool(hidden.any() and (hidden | (array == 0)).all())


def _construct(array: Tensor, kind: str, request: Request) -> Pattern:
    if kind in ("index", "edges") and request.block_size is not None:
        raise ValueError(f"--block-size applies to a mask, and this is {KINDS[kind]}. Drop it.")
    if kind == "index":
        return Graph(array)
    if kind == "edges":
        pairs = array.dim() == 2 and len(array) != 2 and array.shape[1] == 2
        return Graph.from_edges(array.T if pairs else array, request.length, request.keys)
    mask = array == 0 if kind == "blocked" or _is_additive(array) else array
    if request.block_size is None:
        if mask.dim() == 3:
            raise ValueError(
                f"a mask of shape {tuple(mask.shape)} differs by head, as only a layout of blocks "
                "can. Pass --block-size, which may be 1."
            )
        return Graph.from_dense(mask)
    return BlockSparse(mask, request.block_size, causal=request.causal)


def _sized(pattern: Pattern, request: Request, origin: str) -> Sized:
    queries, keys = request.length, request.keys
    if isinstance(pattern, Graph):
        queries = pattern.num_queries if queries is None else queries
        keys = pattern._keys if keys is None else keys
    elif isinstance(pattern, BlockSparse):
        rows, columns = (blocks * pattern.block_size for blocks in pattern._shape[-2:])
        queries = rows if queries is None else queries
        keys = columns if keys is None and rows != columns else keys
    elif queries is None:
        raise ValueError(f"{pattern!r} fits any length. Pass --length.")
    try:
        return Sized(pattern, queries, queries if keys is None else keys, origin)
    except ValueError as error:
        raise ValueError(f"{error} To use other sizes, pass --length and --keys.") from None
