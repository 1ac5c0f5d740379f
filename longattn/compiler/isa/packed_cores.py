"""The products of tiled attention with a processor's own bfloat16 instructions.

These multiply units of `depth` neighbours along the summed axis, and add in float32. Operands are
packed from float32 scratch, which is exact for inputs. Weights are rounded, as on a GPU.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable

from tvm import tirx
from tvm.ir import StringImm
from tvm.tirx.script import builder as T

from longattn.compiler.cpu.program import Array, Workspace, index
from longattn.compiler.ir import Expr, div, let, loop, steps
from longattn.compiler.isa.vector_cores import Operand, Terms, Tile, VectorCores

#: TVM turns bfloat16 into integers before LLVM sees it, so LLVM's own language makes the call.
_WRAPPER = """
declare <{lanes} x float> @{name}(<{lanes} x float>, <{halves} x bfloat>, <{halves} x bfloat>)
define <{lanes} x float> @packed_step(
    <{lanes} x float> %sums, <{lanes} x float> %left, <{lanes} x float> %right) {{
  %a = bitcast <{lanes} x float> %left to <{halves} x bfloat>
  %b = bitcast <{lanes} x float> %right to <{halves} x bfloat>
  %result = call <{lanes} x float> @{name}(
    <{lanes} x float> %sums, <{halves} x bfloat> %a, <{halves} x bfloat> %b)
  ret <{lanes} x float> %result
}}
"""


class PackedCores(VectorCores, ABC):
    """Words of two bfloat16 values lie in float32 scratch, under that type."""

    intrinsic: str

    def declare(self) -> None:
        text = _WRAPPER.format(name=self.intrinsic, lanes=self.v.lanes, halves=2 * self.v.lanes)
        T.add_to_parent(tirx.AttrStmt(0, "pragma_import_llvm", StringImm(text), tirx.Evaluate(0)))

    def split_scale(self, scale: Expr) -> tuple[Expr, Expr]:
        return None, scale

    def twin(self, space: Workspace, rows: Array) -> Array:
        return space.array(rows.shape)

    def to_factors(self, target: Array, rows: Array, count: Expr, size: Expr) -> None:
        v, both = self.v, range(2 * self.v.lanes)
        with loop(count) as n, loop(steps(size, 2 * v.lanes)) as step:
            pair = [let(v.load(rows, (n, (2 * step + half) * v.lanes))) for half in range(2)]
            halves = (tirx.Shuffle(pair, list(both[half::2])) for half in range(2))
            v.store(target, (n, step * v.lanes), self._words(*halves))

    def to_terms(self, target: Array, rows: Array, count: Expr, size: Expr) -> None:
        """The units of `depth` rows take the place of the first half of them."""
        v = self.v
        with loop(steps(count, self.depth)) as unit, v.each(size) as column:
            first = let(unit * self.depth)
            each = [v.load(rows, (first + n, column)) for n in range(self.depth)]
            words = [self._words(*each[n : n + 2]) for n in range(0, self.depth, 2)]
            for n, vector in enumerate(self._zip(words)):
                v.store(target, (first + n, column), vector)

    def _words(self, low: Expr, high: Expr) -> Expr:
        """Round to nearest, and ties away from zero."""
        v, word = self.v, lambda x: self.v.splat(x, "uint32")
        low, high = (T.reinterpret(v.of("uint32"), x) + word(0x8000) for x in (low, high))
        return let(T.reinterpret(v.dtype, low >> word(16) | high & word(0xFFFF0000)))

    def _zip(self, words: list[Expr]) -> list[Expr]:
        lanes, count = self.v.lanes, len(words)
        order = [n * lanes + lane for lane in range(lanes) for n in range(count)]
        return [tirx.Shuffle(words, order[n * lanes : (n + 1) * lanes]) for n in range(count)]

    def _product(self, terms: Terms, left: Operand, right: Array, start: Tile) -> Tile:
        first = let(div(index(terms[0]), self.depth))

        def word(r: int, step: Expr, n: int) -> Expr:
            unit, half = first + step, self.depth // 2
            if not left.transposed:
                return left.array[r, unit * half + n]
            row, column = divmod(r % self.v.lanes * half + n, self.v.lanes)
            return left.array[unit * self.depth + row, r - r % self.v.lanes + column]

        def vector(step: Expr, c: int, n: int) -> Expr:
            return let(self.v.load(right, ((first + step) * self.depth + n, c * self.v.lanes)))

        return self._sum(let(steps(terms[1], self.depth) - first), word, vector, start)

    @abstractmethod
    def _sum(
        self, units: Expr, word: Callable[..., Expr], vector: Callable[..., Expr], start: Tile
    ) -> Tile:
        """Add the products of `word(row, unit, n)` and `vector(unit, column, n)` to a tile."""

    def _step(self, sums: Expr, left: Expr, right: Expr) -> Expr:
        return T.call_pure_extern(self.v.dtype, "packed_step", sums, left, right)


class DotCores(PackedCores):
    """AVX-512's `vdpbf16ps`: each lane adds the dot product of two pairs."""

    depth, intrinsic = 2, "llvm.x86.avx512bf16.dpbf16ps.512"

    def _sum(
        self, units: Expr, word: Callable[..., Expr], vector: Callable[..., Expr], start: Tile
    ) -> Tile:
        return self.v.product(
            start,
            units,
            lambda r, unit: word(r, unit, 0),
            lambda unit, c: vector(unit, c, 0),
            lambda a, b, sums: self._step(sums, a, b),
        )


class MatrixCores(PackedCores):
    """Arm's BFMMLA: a vector holds two rows by two columns, and adds products of four."""

    depth, intrinsic = 4, "llvm.aarch64.neon.bfmmla"

    def _sum(
        self, units: Expr, word: Callable[..., Expr], vector: Callable[..., Expr], start: Tile
    ) -> Tile:
        v, rows, columns = self.v, range(len(start)), range(len(start[0]))
        sums = v.registers(v.exchange_rows(start, 2))  # Two rows become two squares, and go back.
        with loop(units) as unit:
            right = [[vector(unit, c, n) for n in range(2)] for c in columns]
            for r in rows[::2]:
                words = [word(r + row, unit, n) for row in range(2) for n in range(2)]
                left = let(tirx.Shuffle(words, list(range(4))))
                for c in columns:
                    for n, other in enumerate(right[c]):
                        sums[r + n, c] = self._step(sums[r + n, c], left, other)
        return v.exchange_rows([[sums[r, c] for c in columns] for r in rows], 2)
