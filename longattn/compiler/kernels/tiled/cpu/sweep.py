"""The order of work in a stretch of tiled attention, which keeps that work in the caches.

Chunks of keys pass by once. A tile is opened when the first chunk that it sees arrives, and closed
after its last, when another tile takes over its bay of scratch. However long the stretch is, only
a window's worth of tiles is open.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from longattn.compiler.cpu.program import Array
from longattn.compiler.ir import Expr, Variable, all_of, any_of, branch, let, loop, when
from longattn.compiler.kernels.tiled.cpu.chunk import Chunk
from longattn.compiler.kernels.tiled.cpu.piece import Piece
from longattn.compiler.kernels.tiled.cpu.stretch import Stretch

_WAITING, _CLOSED = -1, -2  # Any other state of a tile is its bay.


class Sweep(ABC):
    """One pass over a stretch. Subclasses do the arithmetic, and name the tensors to prefetch."""

    query_inputs: list[Array]
    query_outputs: list[Array]
    key_outputs: Sequence[Array] = ()
    opens_all: Expr = False  # Whether even a tile that sees no key is opened and closed.

    def __init__(self, stretch: Stretch) -> None:
        self.stretch, self.chunk, space = stretch, Chunk(stretch), stretch.space
        self.scoring, self.cores = stretch.tiling.scoring, stretch.tiling.cores
        self.a, self.v = self.scoring.a, self.cores.v
        self._states, self._free = (space.array((stretch.most_tiles,), "int64") for _ in range(2))

    @abstractmethod
    def open_tile(self, tile: Expr, bay: Expr) -> None:
        """Bring a tile's inputs into scratch."""

    @abstractmethod
    def visit(self, piece: Piece) -> None:
        """Add one piece to the running sums."""

    @abstractmethod
    def close_tile(self, tile: Expr, bay: Expr) -> None:
        """Write a tile's results."""

    @abstractmethod
    def skip_tile(self, tile: Expr) -> None:
        """Write the results of a tile that was never opened."""

    def visit_chunk(self, visit_pieces: Callable[[], None]) -> None:
        """Handle the chunk in scratch."""
        visit_pieces()

    def run(self) -> None:
        """Generate the pass."""
        self._open = Variable(0)  # `_free` is a stack of bays, whose top is at this index.
        with loop(self.stretch.tiles) as tile:
            self._states[tile], self._free[tile] = _WAITING, tile
        with self.chunk.each():
            self.visit_chunk(self._visit_pieces)

    def _visit_pieces(self) -> None:
        chunk, states, self.cores.idle = self.chunk, self._states, self._prefetcher()
        following = let(chunk.position(chunk.following))
        with loop(self.stretch.tiles) as tile, when(states[tile] != _CLOSED):
            low, high = self.stretch.seen_by_some(tile)
            first = chunk.rank(low)
            count, done = let(chunk.rank(high + 1) - first), let(high < following)
            with when(all_of(states[tile] == _WAITING, any_of(count > 0, done & self.opens_all))):
                states[tile] = self._free[self._open.value]
                self._open.value += 1
                self.open_tile(tile, let(states[tile]))
            with when(count > 0):
                self.visit(Piece(chunk, tile, let(states[tile]), first, count))
            with when(done):
                branch(
                    states[tile] == _WAITING,
                    lambda: self.skip_tile(tile),
                    lambda: self._close(tile),
                )
                states[tile] = _CLOSED

    def _close(self, tile: Expr) -> None:
        self._open.value -= 1
        self._free[self._open.value] = bay = let(self._states[tile])
        self.close_tile(tile, bay)

    def _prefetcher(self) -> Callable[[], None]:
        """Return a step that fetches one more of the rows that the next chunk will need.

        Processors do not foresee them, least of all in transposed or dilated inputs.
        """
        stretch, chunk, done = self.stretch, self.chunk, Variable(0)
        facing, queries = let(chunk.following - chunk.centre), (stretch.query, stretch.count)
        own, shared = (stretch.batch, stretch.head), (stretch.batch, stretch.key_head)
        keys = [*self.scoring.key_rows(*shared), *(x.at(*shared) for x in self.key_outputs)]
        streams = [
            (keys, chunk.following, chunk.position, chunk.end),
            ([x.at(*own) for x in self.query_inputs], let(facing + self.a.left), *queries),
            ([x.at(*own) for x in self.query_outputs], let(facing - self.a.right), *queries),
        ]

        def step() -> None:
            with when(done.value < stretch.tiling.chunk):
                for tensors, first, position, end in streams:
                    number = let(first + done.value)
                    with when(all_of(number >= 0, number < end)):
                        for rows in tensors:
                            rows.prefetch(position(number))
                done.value += 1

        return step
