"""Parts that the slot products and the block-sparse products share."""

from longattn.compiler.cpu.program import Array, Workspace
from longattn.compiler.ir import Expr, loop, minimum, pieces, steps
from longattn.compiler.isa.vectors import Vectors

_STAGED_COLUMNS = 256


def scratch_rows(v: Vectors, workspace: Workspace, rows: int, size: Expr, limit: int) -> Array:
    """Reserve rows of `size <= limit`, padded to whole vectors and close together."""
    memory = workspace.array((rows, limit), v.scalar)
    return memory.view(0, (rows, size), (steps(size, v.lanes) * v.lanes, 1))


class Transposer:
    """Turns rows of a tensor into columns of a panel, so that each lane serves one row."""

    def __init__(self, v: Vectors, workspace: Workspace) -> None:
        self._v = v
        self._staged = workspace.array((v.lanes, _STAGED_COLUMNS), v.scalar)

    def __call__(self, panel: Array, source: Array, first: Expr, stop: Expr) -> None:
        """Set `panel[c, n]` to `source[first + n, c]`. Spare lanes repeat row `stop - 1`.

        The panel's rows are written up to the next multiple of the lanes.
        """
        v, staged = self._v, self._staged
        with (
            pieces(0, panel.shape[1], v.lanes) as (lane, _),
            pieces(0, source.shape[1], _STAGED_COLUMNS) as (begin, end),
        ):
            with loop(v.lanes) as n:
                row = source.at(minimum(first + lane + n, stop - 1)).moved(begin)
                v.read_row(staged.at(n), row.view(0, (end - begin,), row.strides))
            v.transpose_matrix(panel.moved(begin, lane), staged, v.lanes, end - begin)
