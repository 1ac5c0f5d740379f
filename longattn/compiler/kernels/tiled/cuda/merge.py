"""Adds up what the splits of a line have left, a warp to each row."""

from longattn._spec.signatures.attention import CUDA_TILED_MERGE, TOP, TOTAL
from longattn.compiler import ir, scoring
from longattn.compiler.cuda import primitives as cu
from longattn.compiler.cuda.primitives import WARP, Expr
from longattn.compiler.ir import Declared
from longattn.compiler.isa import scalars
from longattn.compiler.kernels.tiled.cuda.grid import Grid, Share

_WARPS = 8
_RUN = 4  # A lane's neighbouring sums.


@cu.generator(CUDA_TILED_MERGE)
def generate(kernel: cu.Definition, a: Declared) -> None:
    """With `split_softmax`, finish a softmax. Without, the sums are gradients."""
    grid = Grid(kernel, a, a.length, a.heads)
    share, number, thread = grid.launch(a.spread, _WARPS * WARP, merging=True)
    kernel.leave_unless(cu.all_of(share.splits > 1, share.taken > 0))
    blocks, (warp, lane) = cu.let(cu.maximum(a.spread, share.splits)), cu.unravel(thread, WARP)
    with cu.loop(share.first_split + number + warp * blocks, share.rows, _WARPS * blocks) as row:
        _merge_row(a, share, row, lane)


def _merge_row(a: Declared, share: Share, row: Expr, lane: Expr) -> None:
    where, weighted = (share.batch, *share.line.row(row, share.head)), ir.given(a.split_softmax)

    def softmax(split: Expr, field: int) -> Expr:
        return a.split_softmax[share.slot(split, row), field]

    highest, part, factor = (cu.Variable(x) for x in (scoring.LOWEST, 0.0, 1.0))
    with cu.when(weighted):
        with cu.loop(lane, share.splits, WARP) as split:
            highest.value = cu.maximum(highest.value, softmax(split, TOP))
        highest.value = cu.warp_max(highest.value)
        with cu.loop(lane, share.splits, WARP) as split:
            decay = scoring.decay(scalars, cu.let(softmax(split, TOP)), highest.value)
            part.value += decay * softmax(split, TOTAL)
        total = cu.warp_sum(part.value)
        factor.value, lse = scoring.finish(scalars, highest.value, total, a.boost)
        with cu.when(lane == 0):
            a.lse[where] = lse

    with cu.loop(lane * _RUN, cu.cast(a.size, "int32"), WARP * _RUN) as column:
        sums = cu.registers((_RUN,), "float32", 0, "sums")
        with cu.loop(0, share.splits, unroll=8) as split:
            top = cu.let(ir.read(weighted, lambda: softmax(split, TOP), scoring.LOWEST))
            decay = scoring.decay(scalars, top, highest.value)
            values = a.split_sums.load_vector((share.slot(split, row), column), _RUN)
            for n, value in enumerate(values):
                sums[n] += decay * value
        for n in range(_RUN):
            place = *where, column + n
            earlier = ir.read(a.adding != 0, lambda: a.result[place], 0.0)  # noqa: B023
            a.result[place] = cu.select(factor.value == 0, 0, sums[n] * factor.value) + earlier
