"""Cuts tiled attention's backward pass into portions that can add to gradients side by side.

The portions of one phase share no query and no key. The cut depends on shapes alone, so sums are
taken in the same order, and give the same bits, at any thread count.
"""

from typing import NamedTuple

#: Tasks per phase to aim for. More of them cost a little, because each copies its keys again.
_TASKS = 32
_SHORTEST = 256  # Queries of one residue class per portion.
_USUAL = 1024
_MOST_PORTIONS = 512


class Reach(NamedTuple):
    """Query `i` sees no key outside `i + first` to `i + last`, both included."""

    first: int
    last: int


class Portion(NamedTuple):
    """Some queries against some keys, for every batch item and head."""

    begin: int
    end: int
    key_begin: int
    key_end: int
    clear_begin: int  # Keys whose gradients this portion zeroes, before it adds to them.
    clear_end: int
    fresh: bool  # Whether it is the first to write its queries' gradients.


def phases(
    heads: int, queries: int, keys: int, reach: Reach, dilation: int, most_parts: int = _TASKS
) -> list[list[Portion]]:
    """Return the phases for `heads` independent heads: batch items times key heads."""
    wanted = min(_steps(_TASKS, heads), most_parts)
    shortest = _SHORTEST * dilation
    size = min(_USUAL * dilation, _steps(queries, 2 * wanted))
    size = _round_up(max(size, reach.last - reach.first, _steps(queries, _MOST_PORTIONS)), shortest)
    parts = min(wanted, _steps(max(queries, keys), shortest))
    if size < queries and _steps(queries, 2 * size) >= parts:
        return _alternate(queries, keys, reach, size)
    return _rotate(queries, keys, reach, parts)


def _alternate(queries: int, keys: int, reach: Reach, size: int) -> list[list[Portion]]:
    """Run even portions of the queries, then odd ones. Each is at least as long as the window.

    An even portion clears all that it may see, and an odd one what lies between.
    """
    plan: list[list[Portion]] = [[], []]
    for number, begin in enumerate(range(0, queries, size)):
        end = min(begin + size, queries)
        before, after = reversed(reach) if number % 2 else reach
        low, high = (min(max(key, 0), keys) for key in (begin + before, end + after))
        clear = low if begin else 0, high if end < queries else keys
        plan[number % 2].append(Portion(begin, end, 0, keys, *clear, True))
    return plan


def _rotate(queries: int, keys: int, reach: Reach, parts: int) -> list[list[Portion]]:
    """Pair each part of the queries with each part of the keys in turn."""
    query_cuts, key_cuts = _cuts(queries, parts), _cuts(keys, parts)
    plan = []
    for turn in range(parts):
        portions = []
        for part, (begin, end) in enumerate(query_cuts):
            low, high = key_cuts[(part + turn) % parts]
            if turn == 0:
                portions.append(Portion(begin, end, low, high, low, high, True))
            elif begin < end and max(begin + reach.first, low) < min(end + reach.last, high):
                portions.append(Portion(begin, end, low, high, 0, 0, False))
        if portions:
            plan.append(portions)
    return plan


def _cuts(length: int, parts: int) -> list[tuple[int, int]]:
    size = _round_up(_steps(length, parts), 64)  # Whole tiles.
    return [(min(part * size, length), min((part + 1) * size, length)) for part in range(parts)]


def _steps(count: int, size: int) -> int:
    return -(-count // size)


def _round_up(count: int, size: int) -> int:
    return _steps(count, size) * size
