"""Fetches the rows that a sweep needs next, a few before each register tile.

Processors do not foresee them, least of all in transposed or dilated inputs. Such rows also share
few of the cache's sets, so only keys and values come a chunk early: more would push each other out.
"""

from collections.abc import Callable, Sequence

from longattn.compiler.cpu.program import Array, index
from longattn.compiler.ir import Expr, Variable, let, loop, maximum, minimum, select, steps, when
from longattn.compiler.kernels.tiled.cpu.chunk import Chunk

_LEAD = 64  # So many rows after the tile at work, the queries' inputs are fetched.


class Prefetcher:
    """Has cursors over the rows that tiles read, over those that they write, and over keys.

    The last fetches the next chunk's keys and values, and this one's `key_outputs`.
    """

    def __init__(
        self, chunk: Chunk, inputs: list[Array], outputs: list[Array], key_outputs: Sequence[Array]
    ) -> None:
        self._chunk, self._stretch = chunk, chunk.stretch
        self._streams = (inputs, Variable(0)), (outputs, Variable(0))
        head = self._stretch.batch, self._stretch.key_head
        self._keys = self._stretch.tiling.scoring.key_rows(*head)
        self._grads = [x.at(*head) for x in key_outputs]

    def start_chunk(self, following: Expr, last_lap: Expr) -> None:
        """`following` is the first key that a later chunk may have."""
        stretch, tiling, self._key = self._stretch, self._stretch.tiling, Variable(0)
        busy, ended, first = Variable(0), Variable(0), let(index(self._chunk.positions[0]))
        with loop(stretch.tiles) as tile:
            low, high = stretch.seen_by_some(tile)
            busy.value += index(low < following) & index(high >= first)
            ended.value += index(high < following)
        # With few tiles there are few steps, and each must fetch more.
        each = (tiling.chunk + tiling.scoring.a.value_size) * maximum(busy.value, 1)
        self._rate = let(steps(tiling.chunk * tiling.cores.height, each))
        self._written = let(select(last_lap, ended.value * stretch.width + tiling.chunk, 0))

    def during(self, tile: Expr) -> Callable[[], None]:
        """Return the step for a tile's products."""
        chunk, stretch, key = self._chunk, self._stretch, self._key
        row = let(tile * stretch.width)
        for (_, cursor), least in zip(self._streams, (row + stretch.width, row), strict=True):
            cursor.value = maximum(cursor.value, least)
        ends = [
            let(minimum(x, stretch.count)) for x in (row + stretch.width + _LEAD, self._written)
        ]

        def step() -> None:
            with loop(self._rate):
                with when(key.value < stretch.tiling.chunk):
                    with chunk.upcoming(key.value) as position:
                        for rows in self._keys:
                            rows.prefetch(position)
                    for rows in self._grads:
                        with when(key.value < chunk.count):
                            rows.prefetch(chunk.positions[key.value])
                    key.value += 1
                for (tensors, cursor), end in zip(self._streams, ends, strict=True):
                    with when(cursor.value < end):
                        where = stretch.row(0, cursor.value)
                        for rows in tensors:
                            rows.prefetch(*where)
                        cursor.value += 1

        return step
