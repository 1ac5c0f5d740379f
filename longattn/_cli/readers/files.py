"""Patterns from files: choose an entry, add the settings saved with it, and build the pattern."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from longattn._cli.readers import arrays, kinds, scipy_files
from longattn._cli.readers.scipy_files import Matrix
from longattn._cli.readers.sized import Sized, table_of
from longattn.patterns import BlockSparse, Graph, Neighborhood, Pattern, Ranges, Select, _indices


@dataclass(frozen=True)
class Request:
    """What the command line adds to a file."""

    length: int | None = None
    keys: int | None = None
    kind: str | None = None
    entry: str | None = None
    block_size: int | None = None
    causal: bool | None = None


def read_pattern(path: Path, request: Request) -> Sized:
    """Return the pattern in a file, checked as if it had been passed to its constructor."""
    entries = scipy_files.grouped(arrays.scan(path))
    try:
        name = _choose_entry(entries, request.entry)
        found = entries[name]
        origin = f"{path.name}[{name}]" if name and not isinstance(found, Matrix) else path.name
        if isinstance(found, Pattern):
            _check_agrees(found, request)
            return _sized(found, request, origin)
        array, request = _as_array(found, name, request)
        pattern, reading = _construct(array, name, entries, request)
        return _sized(pattern, request, f"{origin}, read as {reading}")
    except (RuntimeError, TypeError, ValueError) as error:  # Torch refuses rare dtypes.
        raise ValueError(f"{path}: {error}") from None


def _last(name: str) -> str:
    return name.rpartition(".")[2]


def _choose_entry(entries: dict[str, Any], wanted: str | None) -> str:
    """What cannot be read might be the pattern, so it is never passed over for an unnamed array."""
    possible = [
        name
        for name, value in entries.items()
        if isinstance(value, Pattern | Matrix | arrays.Unread)
        or getattr(value, "ndim", 0) > 1
        or arrays.is_rows(value)
    ]
    known = [n for n in possible if _last(n) in kinds.NAMES or isinstance(entries[n], Matrix)]
    choices = [wanted] if wanted is not None else known or possible
    if len(choices) == 1 and choices[0] in possible:
        return choices[0]
    if not possible:
        raise ValueError("it holds no pattern, and no array with two or more axes.")
    listed = [*known, *(name for name in possible if name not in known)]
    more = f" and {len(listed) - 20} more" if len(listed) > 20 else ""
    asked = "" if wanted is None else f", not {wanted!r}"
    raise ValueError(
        f"it holds {', '.join(map(repr, listed[:20]))}{more}{asked}. Choose one with --entry."
    )


def _check_agrees(pattern: Pattern, request: Request) -> None:
    is_causal = getattr(pattern, "causal", getattr(pattern, "right", None) == 0)
    if (
        request.kind
        or request.block_size not in (None, getattr(pattern, "block_size", None))
        or request.causal not in (None, is_causal)
    ):
        raise ValueError(
            f"--as, --block-size and --causal describe an array, and this is {pattern!r}. "
            "Drop them, or save the pattern that you mean."
        )


def _as_array(found: Any, name: str, request: Request) -> tuple[Tensor, Request]:
    if isinstance(found, arrays.Unread):
        raise ValueError(arrays.why_unread(name, found.source))
    if arrays.is_rows(found):
        raise ValueError(f"{name or 'the list'} is no array. Pad rows of unequal length with -1.")
    if isinstance(found, Matrix):
        array, size = found.read()
        if found.has_blocks and request.block_size not in (None, size or 1):
            raise ValueError(
                "--block-size may mean the size of a BSR matrix's blocks, or of its entries. "
                "Drop it, or save the layout with .tocsr()."
            )
        return array, replace(request, block_size=size) if found.has_blocks and size else request
    array = _indices.as_tensor(name or "the array", found)
    while array.dim() > 2 and len(array) == 1 and array.layout == torch.strided:
        array = array[0]
    return array, request


def _construct(
    array: Tensor, name: str, entries: dict[str, Any], request: Request
) -> tuple[Pattern, str]:
    """Return the pattern, and how the array was read."""
    kind = request.kind or kinds.kind_of(array, _last(name), request.block_size is not None)
    size, causal, reading = request.block_size, request.causal, kinds.KINDS[kind]
    if causal is None:
        causal = _stored_causal(entries, name)
    if kind in ("index", "edges"):
        if size is not None or request.causal:
            raise ValueError(f"--block-size and --causal apply to a mask, and this is {reading}.")
        pairs = kind == "edges" and array.dim() == 2 and len(array) != 2 and array.shape[1] == 2
        if kind == "index":
            graph = Graph(array)
        else:
            graph = Graph.from_edges(array.T if pairs else array, request.length, request.keys)
    else:
        mask = kinds.visible(array, kind)
        reading = "an additive mask" if kinds.is_additive(array) else reading
        size = _stored_block_size(entries, name) if size is None else size
        if size is not None:
            layout = BlockSparse(mask, size, causal=causal)
            return layout, f"{reading}, in blocks of {layout.block_size}{', causal' * causal}"
        if request.causal or _last(name) == "layout" or mask.dim() == 3:
            raise ValueError(
                f"only a layout of blocks can be causal or differ by head, and this one, of shape "
                f"{tuple(mask.shape)}, needs their size. Pass --block-size, which may be 1."
            )
        graph = Graph.from_dense(mask)
    if causal:
        _check_causal(graph, request)
    return graph, reading


def _nearest(entries: dict[str, Any], name: str, setting: str) -> str | None:
    """Return the name of a setting beside the entry `name`, or else in a container around it."""
    folders = name.split(".")[:-1]
    places = (".".join([*folders[:depth], setting]) for depth in range(len(folders), -1, -1))
    return next((place for place in places if entries.get(place) is not None), None)


def _stored_block_size(entries: dict[str, Any], name: str) -> int | None:
    if (place := _nearest(entries, name, "block_size")) is None:
        return None
    if place.count(".") < name.count(".") and _last(name) != "layout":
        raise ValueError(
            f"{place}, {entries[place]}, may or may not describe {name}. Pass it as --block-size, "
            "or --block-size 1 for a mask of tokens."
        )
    try:
        return _indices.whole(place, entries[place], least=1)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{error} Or pass --block-size.") from None


def _stored_causal(entries: dict[str, Any], name: str) -> bool:
    if (place := _nearest(entries, name, "causal")) is None:
        return False
    value = entries[place]
    if (isinstance(value, Tensor) and value.numel() != 1) or value not in (False, True):
        raise ValueError(
            f"{place} must be True or False, got {value!r}. Pass --causal or --no-causal."
        )
    return bool(value)


def _check_causal(graph: Graph, request: Request) -> None:
    sized = _sized(graph, request, "")
    query, key = graph._pairs()
    if (key > query + sized.keys - sized.queries).any():
        raise ValueError(
            "it says causal, yet some queries see later keys. Pass --no-causal to read it as it "
            "is, or --block-size 1 to hide them in a mask."
        )


def _first_item(pattern: Ranges | Select) -> Pattern:
    if isinstance(pattern, Ranges):
        return Ranges(pattern.start[:1], pattern.stop[:1])
    return Select(pattern.index[:1], pattern.block, pattern.causal)


def _sized(pattern: Pattern, request: Request, origin: str) -> Sized:
    queries, keys = request.length, request.keys
    if isinstance(pattern, Graph):
        queries = pattern.num_queries if queries is None else queries
        keys = pattern._keys if keys is None else keys
    elif isinstance(pattern, BlockSparse):
        rows, columns = (blocks * pattern.block_size for blocks in pattern._shape[-2:])
        queries = rows if queries is None else queries
        keys = columns if keys is None and rows != columns else keys
    elif isinstance(pattern, Neighborhood):
        queries = math.prod(pattern.grid) if queries is None else queries
    elif isinstance(pattern, Ranges | Select):
        table = table_of(pattern)
        if table.dim() == 4 and len(table) > 1:
            pattern, origin = (
                _first_item(pattern),
                f"{origin}, the first of {len(table)} in a batch",
            )
        rows = table.shape[-2] * getattr(pattern, "block", (1,))[0]
        queries = rows if queries is None else queries
    elif queries is None:
        raise ValueError(f"{pattern!r} fits any length. Pass --length.")
    try:
        return Sized(pattern, queries, queries if keys is None else keys, origin)
    except ValueError as error:
        raise ValueError(f"{error} To use other sizes, pass --length and --keys.") from None
