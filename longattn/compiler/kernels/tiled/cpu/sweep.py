"""The order of work in a block of tiled attention, which keeps that work in the caches.

Chunks of keys pass by once. A tile is opened when the first chunk that it sees arrives, and closed
after its last, when another tile takes over its scratch. However long the block is, only a
window's worth of tiles is open.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable

from tvm import tirx

from longattn.compiler.cpu.program import Array, Expr, Variable, Workspace, let, loop, when
from longattn.compiler.kernels.tiled.cpu.piece import Piece
from longattn.compiler.kernels.tiled.cpu.tiling import Block, Chunk

_WAITING, _CLOSED = -1, -2  # Any other state of a tile is its slot.


class Sweep(ABC):
    """One pass over a block. Subclasses do the arithmetic, and name the tensors to prefetch."""

    query_inputs: list[Array]
    query_outputs: list[Array]
    key_tensors: list[Array]

    def __init__(self, block: Block, layout_size: Expr, space: Workspace) -> None:
        self.block, self.problem, self.v = block, block.problem, block.v
        self.chunk = Chunk(block, space, layout_size)
        self._states, self._free = (space.array((block.most_tiles,), "int64") for _ in range(2))

    @abstractmethod
    def open_tile(self, tile: Expr, slot: Expr) -> None:
        """Bring a tile's inputs into a slot of scratch."""

    @abstractmethod
    def visit(self, piece: Piece) -> None:
        """Add one piece to the running sums."""

    @abstractmethod
    def close_tile(self, tile: Expr, slot: Expr) -> None:
        """Write a tile's results."""

    @abstractmethod
    def skip_tile(self, tile: Expr) -> None:
        """Write the results of a tile that saw no key."""

    def visit_chunk(self, visit_pieces: Callable[[], None]) -> None:
        """Handle the chunk in scratch."""
        visit_pieces()

    def run(self) -> None:
        """Generate the pass."""
        block = self.block
        self._open = Variable(0)  # `_free` is a stack of slots, whose top is at this index.
        with loop(block.tiles) as tile:
            self._states[tile], self._free[tile] = _WAITING, tile
        with self.chunk.each():
            self.visit_chunk(self._visit_pieces)

    def _visit_pieces(self) -> None:
        block, chunk, prefetch = self.block, self.chunk, self._prefetcher()
        with loop(block.tiles) as tile, when(self._states[tile] != _CLOSED):
            low, high = block.reach(tile)
            with when(low < chunk.following):
                first, last = chunk.between(low, high)
                with when(first < last):
                    with when(self._states[tile] == _WAITING):
                        self._states[tile] = self._free[self._open.get()]
                        self._open.set(self._open.get() + 1)
                        self.open_tile(tile, let(self._states[tile]))
                    self.visit(Piece(chunk, tile, let(self._states[tile]), (first, last), prefetch))
            with when(high <= chunk.following):
                slot = let(self._states[tile])
                with when(slot == _WAITING):
                    self.skip_tile(tile)
                with when(slot != _WAITING):
                    self.close_tile(tile, slot)
                    self._open.set(self._open.get() - 1)
                    self._free[self._open.get()] = slot
                self._states[tile] = _CLOSED

    def _prefetcher(self) -> Callable[[], None]:
        """Return a step that fetches one more of the rows that the next chunk will need.

        Processors do not foresee them, least of all in transposed or dilated inputs.
        """
        block, problem, done = self.block, self.problem, Variable(0)
        facing = let(self.chunk.following - block.centre)
        streams = []
        for tensors, head, position, first, end in (
            (self.key_tensors, block.key_head, block.key, self.chunk.following, block.high),
            (self.query_inputs, block.head, block.query, facing + problem.left, block.count),
            (self.query_outputs, block.head, block.query, facing - problem.right, block.count),
        ):
            streams.append(([x.at(block.batch, head) for x in tensors], position, let(first), end))

        def step() -> None:
            with when(done.get() < block.shape.chunk):
                for tensors, position, first, end in streams:
                    number = let(first + done.get())
                    with when(tirx.all(number >= 0, number < end)):
                        for rows in tensors:
                            rows.prefetch(position(number))
                done.set(done.get() + 1)

        return step
