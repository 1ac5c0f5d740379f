"""The order of work in gather attention, which keeps the rows that it reads in the cache.

A party of tokens visits the other side one zone at a time, and each token takes the part of its
list that lies there. Where that would not pay, there is one zone, and a party is one token.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from longattn.compiler import ir
from longattn.compiler.cpu.program import Array, Workspace, index, tasks
from longattn.compiler.ir import Expr, Variable, let, loop, maximum, minimum, steps
from longattn.compiler.isa.vector_cores import PITCH
from longattn.compiler.kernels.cpu_scoring import CpuScoring

Range = tuple[Expr, Expr]

_FEWEST_TOKENS, _MOST_TOKENS = 64, 1024  # Of a task. In zones, they are one party.
#: A token's mean picks in a zone: how many to aim for, and below which a visit does not pay.
_PICKS, _FEWEST_PICKS = 24, 16
_FEWEST_READS = 8  # Of a row, on average.
_AHEAD = 4  # How many tokens lie between a prefetch of their lists and its use.
_SCANNED = 64  # Entries at a time, in the search for a zone's end.


class Part(NamedTuple):
    """The entries `[begin, end)` of a list. Of the tokens that they name, those below `length`."""

    begin: Expr
    end: Expr
    length: Expr


@dataclass(frozen=True)
class Zones:
    """`count` zones of `size` tokens. A task has a `run` of the tokens that visit them."""

    s: CpuScoring
    several: bool = False
    count: Expr = 1
    size: Expr = 0
    run: Expr = _FEWEST_TOKENS

    @property
    def party(self) -> Expr:
        return self.run if self.several else 1

    @contextmanager
    def tasks(self, heads: Expr, length: Expr, run: Expr) -> Iterator[tuple[Expr, Expr, Range]]:
        """Share tokens among tasks, each with a batch item, a head and a range."""
        runs = let(steps(length, run))
        with tasks(self.s.a.batch * heads * runs) as task:
            batch, head, number = ir.unravel(task, heads, runs)
            yield batch, head, (number * run, minimum((number + 1) * run, length))

    @contextmanager
    def parties(self, space: Workspace, tokens: Range, rows: int) -> Iterator["Party"]:
        """Loop over some tokens in parties. Each token gets so many rows of scratch."""
        a, lanes, most = self.s.a, self.s.v.lanes, _MOST_TOKENS if self.several else 1
        memory, lists = space.array((most, rows, PITCH)), space.array((most, 3), "int64")
        pitch = steps(maximum(maximum(a.size, a.value_size), 2 * lanes), lanes) * lanes
        memory = memory.view(0, memory.shape, (rows * pitch, pitch, 1)) if self.several else memory
        with ir.pieces(*tokens, self.party) as (first, stop):
            own = first, stop if self.several else first + 1
            yield Party(self, own, memory.moved(-first), lists.moved(-first))


def in_zones(
    s: CpuScoring,
    kilobytes: int,
    sides: tuple[Expr, Expr],
    row_bytes: Expr,
    body: Callable[[Zones], None],
) -> None:
    """Run `body` with zones of up to twice so many `kilobytes`, or else with one.

    `sides` counts the tokens that visit, and those of the other side, whose rows have `row_bytes`.
    Zones change the bits of a softmax, so the forward pass must give the same at any thread count.
    """
    if not kilobytes:
        body(Zones(s))
        return
    a, (own, others), room = s.a, sides, let(ir.div(index(kilobytes * 1024), row_bytes))
    size = ir.clamp(_PICKS * a.spacing, room, 2 * room)
    dense = size >= _FEWEST_PICKS * a.spacing, own >= _FEWEST_READS * a.spacing
    pays = ir.all_of(*dense, others >= 2 * size)
    run = ir.clamp(a.share_rows, _FEWEST_TOKENS, _MOST_TOKENS)
    zones = Zones(s, True, let(steps(others, size)), size, run)
    ir.branch(pays, lambda: body(zones), lambda: body(Zones(s)))


@dataclass(frozen=True)
class Party:
    zones: Zones
    tokens: Range
    _rows: Array
    _lists: Array  # What is left of each token's list, as a `Part`.

    def rows(self, token: Expr) -> list[Array]:
        return [self._rows.at(token, n) for n in range(self._rows.shape[1])]

    @contextmanager
    def visits(
        self, indices: Array, size: Expr, whole: Callable[[Expr], Part]
    ) -> Iterator[tuple[Expr, Part]]:
        """Loop over the zones, and in each over the tokens, with their part of `whole(token)`.

        An entry of `indices` names `size` tokens, and belongs to the zone of the first.
        """
        zones, lists = self.zones, self._lists
        if not zones.several:
            yield self.tokens[0], Part(*map(let, whole(self.tokens[0])))
            return
        with loop(*self.tokens) as token:
            for field, value in enumerate(whole(token)):
                lists[token, field] = value
        with loop(zones.count) as zone:
            limit = let(zones.s.v.splat(steps((zone + 1) * zones.size, size), "int32"))
            with loop(*self.tokens) as token:
                later = let(lists[minimum(token + _AHEAD, self.tokens[1] - 1), 0])
                for n in range(0, _SCANNED + 1, indices.per_line):
                    indices.prefetch_line(later + n, level=1)
                begin, end, length = (let(lists[token, field]) for field in range(3))
                lists[token, 0] = end = self._first_from(indices, begin, end, limit)
                yield token, Part(begin, end, length)

    def _first_from(self, indices: Array, begin: Expr, end: Expr, limit: Expr) -> Expr:
        v, found, taken = self.zones.s.v, Variable(begin), Variable(_SCANNED)
        with ir.repeat_while(taken.value >= _SCANNED):
            count = let(minimum(end - found.value, _SCANNED))
            past = [  # A lane past the list holds 0.
                ir.select(v.load(indices, found.value + n, count - n) >= limit, 1, 0)
                for n in range(0, _SCANNED, v.lanes)
            ]
            taken.value = count - index(v.sum(sum(past[1:], past[0])))
            found.value += taken.value
        return let(found.value)
