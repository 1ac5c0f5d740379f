"""The transposed panels that the slot products and the block-sparse products share."""

from longattn.compiler.cpu.program import Array, Workspace
from longattn.compiler.ir import Expr, loop, minimum, pieces
from longattn.compiler.isa.vectors import Vectors

_STAGED_COLUMNS = 256


def fill_panel(
    v: Vectors, workspace: Workspace, panel: Array, source: Array, first: Expr, stop: Expr
) -> None:
    """Set `panel[c, n]` to `source[first + n, c]`, so that each lane serves one row.

    Spare lanes repeat row `stop - 1`. The panel's rows are written up to the next multiple of the
    lanes.
    """
    staged = workspace.array((v.lanes, _STAGED_COLUMNS), v.scalar)
    with (
        pieces(0, panel.shape[1], v.lanes) as (lane, _),
        pieces(0, source.shape[1], _STAGED_COLUMNS) as (begin, end),
    ):
        with loop(v.lanes) as n:
            row = source.at(minimum(first + lane + n, stop - 1)).moved(begin)
            v.read_row(staged.at(n), row.view(0, (end - begin,), row.strides))
        v.transpose_matrix(panel.moved(begin, lane), staged, v.lanes, end - begin)
