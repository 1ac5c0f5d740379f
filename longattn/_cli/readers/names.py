"""Patterns by name: `window:256`, `pyramid:4/4/4,neighbours=5`."""

import inspect
import math
from collections.abc import Callable
from typing import Any

import torch

from longattn._cli.readers.arrays import FORMATS
from longattn._cli.readers.sized import Sized
from longattn.patterns import BlockSparse, Graph, Neighborhood, Ranges, Select, Window, _entries
from longattn.patterns._base import Pattern
from longattn.patterns._indices import whole

FORMS = (
    "window:LEFT[,RIGHT][,dilation=D]",
    "random:KEYS[,seed=S]",
    "pyramid[:STRIDE/STRIDE/...][,neighbours=N]",
    "bigbird[:BLOCK][,random_blocks=N][,...]",
    "first:FIRST,LEFT[,right=R]",
    "prefix:LENGTH",
    "chunks:SIZE[,causal=true]",
    "select:ENTRIES[,block=QUERIES/KEYS][,causal=true][,seed=S]",
    "neighborhood:KERNEL[,grid=A/B/C][,stride=S][,dilation=D][,causal=true]",
)
_WORDS = {"none": None, "true": True, "false": False}


def _window(length: int, keys: int, /, left: Any, right: Any = ..., dilation: Any = 1) -> Pattern:
    return Window(left, left if right is ... else right, dilation)


def _random(length: int, keys: int, /, slots: int, seed: int = 0) -> Pattern:
    generator = torch.Generator().manual_seed(whole("seed", seed))
    _entries.check(length * whole("KEYS", slots))
    return Graph(torch.randint(keys, (length, slots), generator=generator), keys)


def _pyramid(length: int, keys: int, /, strides: Any = (4, 4, 4), neighbours: int = 3) -> Pattern:
    return Graph.pyramid(length, [strides] if isinstance(strides, int) else strides, neighbours)


def _bigbird(length: int, keys: int, /, block_size: int = 64, **settings: Any) -> Pattern:
    return BlockSparse.bigbird(length, block_size, **settings)


def _first(length: int, keys: int, /, first: int, left: int, right: int = 0) -> Pattern:
    return Ranges.first_and_window(first, left, length, keys, right=right)


def _prefix(length: int, keys: int, /, prefix: int) -> Pattern:
    return Ranges.prefix_lm(prefix, length, keys)


def _chunks(length: int, keys: int, /, size: int, causal: bool = False) -> Pattern:
    return Ranges.chunks(size, length, keys, causal=causal)


def _select(
    length: int, keys: int, /, entries: int, block: Any = 1, causal: bool = False, seed: int = 0
) -> Pattern:
    block = (block, block) if isinstance(block, int) else block
    rows, columns = Select(torch.zeros(0, 0, dtype=torch.int32), block, causal).block
    shape = -(-length // rows), whole("ENTRIES", entries)
    _entries.check(shape[0] * shape[1])
    generator = torch.Generator().manual_seed(whole("seed", seed))
    return Select(torch.randint(-(-keys // columns), shape, generator=generator), block, causal)


def _neighborhood(length: int, keys: int, /, kernel: Any, grid: Any = None, **more: Any) -> Pattern:
    return Neighborhood(length if grid is None else grid, kernel, **more)


_MAKERS: dict[str, Callable[..., Pattern]] = {
    "window": _window,
    "random": _random,
    "pyramid": _pyramid,
    "bigbird": _bigbird,
    "first": _first,
    "prefix": _prefix,
    "chunks": _chunks,
    "select": _select,
    "neighborhood": _neighborhood,
}


def is_name(text: str) -> bool:
    return text.partition(":")[0].lower() in _MAKERS


def named_pattern(text: str, length: int, keys: int | None) -> Sized:
    """Make the pattern for a sequence of `length` tokens. A pyramid or a grid has its own."""
    usage = f"Pass a {FORMATS} file, or one of: {'; '.join(FORMS)}."
    if not is_name(text):
        raise ValueError(f"No pattern or file is called {text!r}. {usage}")
    name, _, arguments = text.lower().partition(":")
    pairs = [part.strip().rpartition("=") for part in arguments.split(",") if part.strip()]
    positional = [_value(value) for key, _, value in pairs if not key]
    named = {key.strip().replace("-", "_"): _value(value) for key, _, value in pairs if key}
    sizes = whole("--length", length, 1), length if keys is None else whole("--keys", keys, 1)
    try:
        inspect.signature(_MAKERS[name]).bind(*sizes, *positional, **named)
    except TypeError as error:
        raise ValueError(f"Cannot read {text!r}: {error}. {usage}") from None
    pattern = _MAKERS[name](*sizes, *positional, **named)
    queries = pattern.num_queries if isinstance(pattern, Graph) else length
    queries = math.prod(pattern.grid) if isinstance(pattern, Neighborhood) else queries
    return Sized(pattern, queries, queries if keys is None else keys, text)


def _value(text: str) -> Any:
    if "/" in text:
        return tuple(_value(part) for part in text.split("/"))
    try:
        return _WORDS[text.strip()] if text.strip() in _WORDS else int(text)
    except ValueError:
        raise ValueError(
            f"A setting is a whole number, none, true, false or a list such as 4/4/4, got {text!r}."
        ) from None
