"""Hopper's tensor cores, on which four warps multiply together out of shared memory (`wgmma`).

A thread's elements are those of `TensorCores`. A tile is a column of bands of 8 rows, and a band a
row of atoms: 8 rows of 128 bytes, in which the hardware expects the grains to be permuted.
"""

from collections.abc import Callable

from longattn._spec.generations import HOPPER
from longattn.compiler.cuda import primitives as cu
from longattn.compiler.cuda.primitives import Array, Expr
from longattn.compiler.isa.warp_cores import TensorCores

_ATOM_ROWS, _ATOM_COLUMNS = 8, 64
_ATOM = _ATOM_ROWS * _ATOM_COLUMNS
_GROUP_ROWS = 64
_SWIZZLE_OF_128_BYTES = 1 << 62
_RESERVED_BYTES = 1024  # Of shared memory, for each block.


class WarpgroupCores(TensorCores):
    """float16 and bfloat16. Products run on until `wait`, and a group's warps all start each."""

    together, runs_on, size_step = 4, True, _ATOM_COLUMNS
    alignment = 2 * _ATOM

    def __init__(self, dtype: str, size: int, rows: int, columns: int, thread: Expr) -> None:
        super().__init__(dtype, size, rows, columns, thread)
        self.pitch = size
        self._running: list[Array] = []

    @classmethod
    def threads_for(cls, size: int, rows: int, columns: int) -> int:
        return super().threads_for(size, rows, columns) * (rows // _GROUP_ROWS)

    @staticmethod
    def shared_bytes(resident: int) -> int:
        return (HOPPER.shared_bytes + _RESERVED_BYTES) // resident - _RESERVED_BYTES

    def offset(self, row: Expr, grain: Expr, first: Expr = 0) -> Expr:
        near, line = first & 7, row & (_ATOM_ROWS - 1)
        within = line * _ATOM_COLUMNS + (near ^ (grain ^ line)) * self.grain
        return (row - line) * self.pitch + within + (first >> 3) * _ATOM

    def multiplier(self, own: Array, hold: bool) -> Callable[[Array], Array]:
        # Nothing is held: ptxas 13.0 may reuse the registers of a left operand after one turn of
        # a loop, though the next needs them. The PTX is right, so no simulator sees it.
        group = cu.div(self.warp, self.together)
        left = self._descriptor(own.moved(group * _GROUP_ROWS * self.pitch))

        def multiply(visited: Array) -> Array:
            scores = cu.registers((self.thread_rows, self.thread_columns), "float32", name="scores")
            right = self._descriptor(visited)
            cu.ptx("wgmma.fence.sync.aligned")
            for step in range(self.size // 16):
                at = step // 4 * _ATOM + step % 4 * 16
                self._start(scores, [left(at)], right(at), adds=step > 0, transposed=False)
            return self._commit(scores)

        return multiply

    def accumulate(self, sums: Array, weights: Array, visited: Array) -> None:
        steps, right = self.columns // 16, self._descriptor(visited)
        left = [self._packed(weights, step) for step in range(steps)]
        cu.ptx("wgmma.fence.sync.aligned")
        for step in range(steps):
            first = [left[step][0, i] for i in range(4)]
            self._start(sums, first, right(step * 16 * self.pitch), adds=True, transposed=True)
        self._commit(sums)

    def wait(self) -> None:
        cu.ptx("wgmma.wait_group.sync.aligned", 0)
        while self._running:  # The moves cost nothing, and keep the results' uses after the wait.
            results = self._running.pop()
            with cu.each(*results.shape) as cell:
                cu.ptx("mov.b32", results[cell], results[cell])

    def publish(self) -> None:
        cu.ptx("fence.proxy.async.shared::cta")

    def _put(self, sums: Array, width: int, tile: Array) -> None:
        for step in range(width // 16):
            words = self._packed(sums, step)
            offset = self.offset(self.lane & 15, self.lane >> 4, 2 * step)
            store = "stmatrix.sync.aligned.m8n8.x4.shared.b16"
            cu.ptx(store, tile.address(offset), *(words[0, i] for i in range(4)))

    def _descriptor(self, tile: Array) -> Callable[[int], Expr]:
        """Return a function that describes the matrix so many elements into a tile."""
        across, down = (2 * x // 16 for x in (_ATOM, _ATOM_ROWS * self.pitch))
        low = cu.let(cu.shared_address(tile.address()) >> cu.const(4, "uint32"))
        high = cu.const(_SWIZZLE_OF_128_BYTES | down << 32, "uint64")
        return lambda at: cu.cast(low + cu.const(across << 16 | at // 8, "uint32"), "uint64") | high

    def _start(
        self, sums: Array, left: list[Expr], right: Expr, adds: bool, transposed: bool
    ) -> None:
        kind, pairs = cu.PTX_HALVES[self.dtype], range(0, sums.shape[1], 2)
        cells = [sums[r, first + c] for first in pairs for r in (0, 1) for c in (0, 1)]
        flags = [cu.const(adds, "bool"), 1, 1, *[0] * (len(left) == 1), int(transposed)]
        shape = f"m64n{sums.shape[1] * self.lanes}k16"
        cu.ptx(
            f"wgmma.mma_async.sync.aligned.{shape}.f32.{kind}.{kind}", *cells, *left, right, *flags
        )

    def _commit(self, results: Array) -> Array:
        cu.ptx("wgmma.commit_group.sync.aligned")
        self._running.append(results)
        return results
