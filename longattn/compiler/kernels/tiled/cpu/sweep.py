"""The order of work in a stretch of tiled attention, which keeps that work in the caches.

Chunks of keys pass by once in each lap. A tile is opened when the first chunk that it sees arrives,
and closed after its last, when another tile takes over its bay of scratch. However long the stretch
is, one lap keeps only a window's worth of tiles open.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from longattn.compiler.cpu.program import Array
from longattn.compiler.ir import Expr, Variable, all_of, any_of, branch, let, loop, when
from longattn.compiler.kernels.tiled.cpu.bias import TileBias
from longattn.compiler.kernels.tiled.cpu.chunk import Chunk
from longattn.compiler.kernels.tiled.cpu.piece import Piece
from longattn.compiler.kernels.tiled.cpu.prefetch import Prefetcher
from longattn.compiler.kernels.tiled.cpu.stretch import Stretch

_WAITING, _CLOSED = -1, -2  # Any other state of a tile is its bay.


class Sweep(ABC):
    """One pass over a stretch. Subclasses do the arithmetic, and name the tensors to prefetch."""

    query_inputs: list[Array]
    query_outputs: list[Array]
    key_outputs: Sequence[Array] = ()
    opens_all: Expr = False  # Whether even a tile that sees no key is opened and closed.
    is_cut_by_threads = False  # Whether the thread count decides where stretches end.

    def __init__(self, stretch: Stretch) -> None:
        self.stretch, space = stretch, stretch.space
        self.chunk = Chunk(stretch, whole=self.is_cut_by_threads and stretch.tiling.cores.depth > 1)
        self.scoring, self.cores = stretch.tiling.scoring, stretch.tiling.cores
        self.a, self.v, self.bias = self.scoring.a, self.cores.v, TileBias(stretch)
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

    @abstractmethod
    def visit_chunk(self, visit_pieces: Callable[[], None]) -> None:
        """Handle the chunk in scratch."""

    def start_lap(self, lap: Expr) -> tuple[Expr, Expr]:
        """Return the first and the last key of a lap."""
        return self.stretch.start_lap(lap)

    def run(self) -> None:
        """Generate the pass."""
        self._open = Variable(0)  # `_free` is a stack of bays, whose top is at this index.
        tensors = self.query_inputs, self.query_outputs, self.key_outputs
        self._prefetcher = Prefetcher(self.chunk, *tensors)
        with loop(self.stretch.tiles) as tile:
            self._states[tile], self._free[tile] = _WAITING, tile
        with loop(self.scoring.laps) as lap, self.chunk.each(*self.start_lap(lap)):
            self.visit_chunk(lambda: self._visit_pieces(lap + 1 >= self.scoring.laps))

    def _visit_pieces(self, last_lap: Expr) -> None:
        chunk, states = self.chunk, self._states
        following = let(chunk.position(chunk.following))
        self._prefetcher.start_chunk(following, last_lap)
        with loop(self.stretch.tiles) as tile, when(states[tile] != _CLOSED):
            low, high = self.stretch.seen_by_some(tile)
            done, ends = let(all_of(last_lap, high < following)), (Variable(low), Variable(high))
            with when(chunk.has_gaps, chunk.count > 0, low < following):
                held = chunk.positions[0], chunk.positions[chunk.count - 1]
                ends[0].value, ends[1].value = self.stretch.seen_among((tile, tile + 1), *held)
            first = chunk.first_from(let(ends[0].value))
            count = let(chunk.rank(let(ends[1].value + 1)) - first)
            with when(states[tile] == _WAITING, any_of(count > 0, done & self.opens_all)):
                states[tile] = self._free[self._open.value]
                self._open.value += 1
                self.open_tile(tile, let(states[tile]))
            with when(count > 0):
                self.cores.idle = self._prefetcher.during(tile)
                self.visit(Piece(chunk, self.bias, tile, let(states[tile]), first, count))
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
