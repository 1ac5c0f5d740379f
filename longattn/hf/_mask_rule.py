"""Solve a transformers mask function for the keys that each query sees.

A mask is a function of (batch, head, query, key). Evaluating it is quadratic and sampling it proves
nothing, so it is called once, on symbols. They follow sums, floor division, `abs`, look-ups in
tables, comparisons, `&` and `|`. Anything else raises.
"""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

MaskFunction = Callable[..., Any]
#: One number for all queries, or a tensor that broadcasts to (batch, queries).
Number = Any
#: The tables that a position has been looked up in, one after the other.
Tables = tuple[Tensor, ...]

FAR = 2**40


class Extent(NamedTuple):
    """The keys from `first` to `last` places after the query that equal it under each of `same`."""

    first: Number = -FAR
    last: Number = FAR
    same: tuple[Tables, ...] = ()

    def is_fixed(self) -> bool:
        return not isinstance(self.first, Tensor) and not isinstance(self.last, Tensor)


class Tokens:
    """The positions in the whole sequence of the queries and of the keys."""

    def __init__(self, batch: int, queries: Any, keys: Any, device: Any) -> None:
        """`queries` and `keys` are each a count and the first position."""
        self._batch, self._queries, self._keys, self.device = batch, queries, keys, device
        #: Look-ups that were taken to rise by one from a query to each key that it sees.
        self.rising: list[Tables] = []
        #: Look-ups whose values for the queries went into an extent's first or last key.
        self.read: list[Tables] = []

    def of_queries(self, tables: Tables = ()) -> Tensor:
        return self._looked_up(self._queries, tables)

    def of_keys(self, tables: Tables = ()) -> Tensor:
        return self._looked_up(self._keys, tables)

    def _looked_up(self, positions: Any, tables: Tables) -> Tensor:
        count, first = positions
        values = (torch.arange(count, device=self.device) + first)[None]
        for table in tables:
            rows = torch.arange(self._batch, device=self.device)[:, None]
            table = table.to(self.device)
            values = (table[values] if table.dim() == 1 else table[rows, values]).long()
        return values


def solve(function: MaskFunction, tokens: Tokens) -> list[Extent]:
    """Return extents whose union is the mask, or raise if it is beyond the symbols."""
    query, key = _Term(tokens, query=1), _Term(tokens, key=1)
    with _LookUps(tokens):
        keys = function(_Batch(), _Symbol(), query, key)
    return _Truth.of(keys).extents


def is_among(tables: Tables, others: Any) -> bool:
    return any(
        len(tables) == len(other) and all(a is b for a, b in zip(tables, other, strict=True))
        for other in others
    )


def greater(a: Number, b: Number) -> Number:
    if isinstance(a, Tensor):
        return a.clamp(min=b) if not isinstance(b, Tensor) else torch.maximum(a, b)
    return b.clamp(min=a) if isinstance(b, Tensor) else max(a, b)


def lesser(a: Number, b: Number) -> Number:
    return -greater(-a, -b)


class _Symbol:
    """Python gives these operators a meaning for any object, and here it would be wrong."""

    def _beyond(self, *others: object) -> NoReturn:
        raise TypeError("The mask function is beyond the symbols.")

    __bool__ = __eq__ = __ne__ = _beyond
    __hash__ = object.__hash__


class _Batch(_Symbol):
    pass


class _Truth(_Symbol):
    """A truth value for each query and key."""

    device = None

    def __init__(self, *extents: Extent) -> None:
        self.extents = [x for x in extents if not (x.is_fixed() and x.first > x.last)]

    @staticmethod
    def of(value: Any) -> "_Truth":
        if not isinstance(value, _Truth):
            raise TypeError("The mask function is beyond the symbols.")
        return value

    def to(self, device: None) -> "_Truth":
        return self if device is None else self._beyond()

    def __and__(self, other: Any) -> "_Truth":
        return _Truth(*[_overlap(a, b) for a in self.extents for b in _Truth.of(other).extents])

    def __or__(self, other: Any) -> "_Truth":
        extents = self.extents + _Truth.of(other).extents
        if len(extents) == 2 and all(x.is_fixed() and not x.same for x in extents):
            a, b = extents
            if max(a.first, b.first) <= min(a.last, b.last) + 1:
                return _Truth(Extent(min(a.first, b.first), max(a.last, b.last)))
        return _Truth(*extents)


def _overlap(a: Extent, b: Extent) -> Extent:
    same = (*a.same, *[tables for tables in b.same if not is_among(tables, a.same)])
    return Extent(greater(a.first, b.first), lesser(a.last, b.last), same)


@dataclass(frozen=True, eq=False)
class _Term(_Symbol):
    """`key * ((k + shift) // size) + query * q + rest`, with k and q looked up in `tables`."""

    tokens: Tokens
    key: int = 0
    query: int = 0
    rest: Number = 0
    tables: Tables = ()
    shift: Number = 0
    size: int = 1

    def new_ones(self, shape: Any, dtype: torch.dtype) -> _Truth:
        return _Truth(Extent()) if shape == () and dtype == torch.bool else self._beyond()

    def new_zeros(self, shape: Any, dtype: torch.dtype) -> _Truth:
        return _Truth() if shape == () and dtype == torch.bool else self._beyond()

    def is_position(self) -> bool:
        adds_nothing = not isinstance(self.rest, Tensor) and self.rest == 0
        return adds_nothing and self.size == 1 and (self.key, self.query) in ((0, 1), (1, 0))

    def _term(self, other: Any) -> "_Term":
        if isinstance(other, _Term):
            return other
        if isinstance(other, float) and other == math.inf:
            return _Term(self.tokens, rest=FAR)
        if isinstance(other, Tensor) and not other.dim() and not other.is_floating_point():
            return _Term(self.tokens, rest=other.to(self.tokens.device, torch.long))
        return _Term(self.tokens, rest=other) if isinstance(other, int) else self._beyond()

    def _of_queries(self) -> Tensor:
        self.tokens.read.append(self.tables)
        return self.tokens.of_queries(self.tables)

    def _without_key(self) -> Number:
        if not self.query:
            return self.rest
        return self.query * self._of_queries() + self.rest

    def __neg__(self) -> "_Term":
        return replace(self, key=-self.key, query=-self.query, rest=-self.rest)

    def __add__(self, other: Any) -> "_Term":
        other = self._term(other)
        if self.key and other.key:
            self._beyond()
        a, b = (other, self) if other.key else (self, other)
        if is_among(a.tables, [b.tables]):
            return replace(a, query=a.query + b.query, rest=a.rest + b.rest)
        return replace(a, rest=a.rest + b._without_key())

    __radd__ = __add__

    def __sub__(self, other: Any) -> "_Term":
        return self + -self._term(other)

    def __rsub__(self, other: Any) -> "_Term":
        return -self + other

    def __floordiv__(self, size: Any) -> "_Term":
        if not isinstance(size, int) or size < 1 or self.key < 0 or self.size > 1:
            self._beyond()
        if size == 1:
            return self
        if self.key:
            return _Term(self.tokens, 1, 0, 0, self.tables, self._without_key(), size)
        return _Term(self.tokens, rest=self._without_key() // size)

    def __abs__(self) -> "_Size":
        return _Size(self)

    def __ge__(self, other: Any) -> _Truth:
        return (self - other)._not_negative()

    def __gt__(self, other: Any) -> _Truth:
        return (self - other - 1)._not_negative()

    def __le__(self, other: Any) -> _Truth:
        return (-self + other)._not_negative()

    def __lt__(self, other: Any) -> _Truth:
        return (-self + other - 1)._not_negative()

    def __eq__(self, other: Any) -> _Truth:  # type: ignore[override]
        other = self._term(other)
        compares_ids = self.is_position() and other.is_position() and self.key != other.key
        if compares_ids and len(self.tables) > 0 and is_among(self.tables, [other.tables]):
            return _Truth(Extent(same=(self.tables,)))
        return (self >= other) & (self <= other)

    __hash__ = object.__hash__

    def _not_negative(self) -> _Truth:
        if not self.key:
            is_fixed = len(self.tables) == 0 and not isinstance(self.rest, Tensor)
            if is_fixed and self.query >= 0 and self.rest >= 0:
                return _Truth(Extent())
            holds = self._without_key() >= 0
            if not isinstance(holds, Tensor):
                return _Truth(Extent()) if holds else _Truth()
            return _Truth(Extent(first=torch.where(holds, -FAR, FAR + 1)))
        if len(self.tables) > 0 and not is_among(self.tables, self.tokens.rising):
            self.tokens.rising.append(self.tables)
        if self.size == 1 and self.query == -self.key:
            return _Truth(Extent(first=-self.rest) if self.key > 0 else Extent(last=self.rest))
        rest, origin = self._without_key(), self.shift + self._of_queries()
        if self.key > 0:
            return _Truth(Extent(first=-rest * self.size - origin))
        return _Truth(Extent(last=(rest + 1) * self.size - 1 - origin))


class _Size(_Symbol):
    """The absolute value of a term."""

    def __init__(self, term: _Term) -> None:
        self._term = term

    def __le__(self, other: Any) -> _Truth:
        return (self._term <= other) & (-self._term <= other)

    def __lt__(self, other: Any) -> _Truth:
        return (self._term < other) & (-self._term < other)


class _LookUps(TorchFunctionMode):
    """Lets symbols index a tensor. `torch.compile` would not ask the symbols themselves."""

    def __init__(self, tokens: Tokens) -> None:
        super().__init__()
        self._tokens = tokens

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is Tensor.__getitem__ or function is operator.getitem:
            table, index = args[0], args[1] if isinstance(args[1], tuple) else (args[1],)
            if any(isinstance(x, _Symbol) for x in index):
                return self._look_up(table, index)
        return function(*args, **(kwargs or {}))

    def _look_up(self, table: Tensor, index: tuple[Any, ...]) -> _Term:
        last, by_batch = index[-1], isinstance(index[0], _Batch)
        # Arithmetic in fewer bits may wrap around, and that of terms does not.
        if table.dim() == len(index) and table.dtype in (torch.int32, torch.int64):
            if by_batch and len(index) == 1:
                return _Term(self._tokens, rest=table.to(self._tokens.device, torch.long)[:, None])
            if len(index) == 1 + by_batch and isinstance(last, _Term) and last.is_position():
                return replace(last, tables=(*last.tables, table))
        raise TypeError("The mask function is beyond the symbols.")
