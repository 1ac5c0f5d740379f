"""float32 products with fewer loads, and the same sums in the same order.

An Ice Lake loads little more than one vector of 512 bits a cycle, broadcasts included. With 10
loads to 16 multiply-adds, a register tile of 8 rows by 2 vectors waits for them. Here it takes 8.
`multiply` keeps its 10: its keys would have to be interleaved, at a cost to all other processors.
"""

from tvm import tirx

from longattn.compiler.cpu.program import Array, index
from longattn.compiler.ir import Expr, let
from longattn.compiler.isa.vector_cores import Operand, Terms, Tile, VectorCores
from longattn.compiler.isa.vectors import Vectors


class PairedCores(VectorCores):
    """One broadcast brings the factors of two rows. It meets a vector's even lanes, then its odd.

    A pair of rows so holds the sums of its even lanes in the first, and of its odd in the second.
    """

    _widening = 2

    def _product(self, terms: Terms, left: Operand, right: Array, start: Tile) -> Tile:
        if not left.transposed:
            return super()._product(terms, left, right, start)
        v, (begin, end), count = self.v, map(let, terms), len(start[0])
        # A load doubles lanes for free. But LLVM would merge two loads of one address, and then
        # shuffle on a multiplier's port. So the second is moved by a zero that it cannot foresee.
        sources = right, right.moved(end >> 62)

        def pair(r: int, t: Expr) -> Expr:
            both = left.array.flat[tirx.Ramp(left.array.position((begin + t, 2 * r)), index(1), 2)]
            return tirx.Shuffle([let(both)] * (v.lanes // 2), list(range(v.lanes)))

        def doubled(t: Expr, c: int) -> Expr:
            odd, column = divmod(c, count)
            vector = let(v.load(sources[odd], (begin + t, column * v.lanes)))
            return tirx.Shuffle([vector], [lane & ~1 | odd for lane in range(v.lanes)])

        joined = [even + odd for even, odd in zip(start[::2], start[1::2], strict=True)]
        sums = v.product(joined, end - begin, pair, doubled)
        return [half for row in sums for half in (row[:count], row[count:])]

    def _as_rows(self, sums: Tile) -> Tile:
        return self.v.exchange_rows(sums, 1)


def paired_if_fewer(v: Vectors, height: int, vectors: int, widest: int) -> VectorCores:
    """Pairs halve a tile's broadcasts, and double its other loads."""
    return (PairedCores if height > 2 * vectors else VectorCores)(v, height, vectors, widest)
