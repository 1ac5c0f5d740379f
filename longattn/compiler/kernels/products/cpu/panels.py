"""Parts that the slot products and the block-sparse products share."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from tvm.tirx.script import builder as T

from longattn._spec.targets import CpuTarget
from longattn.compiler.cpu.program import Array, Expr, Workspace, index, let, loop, steps
from longattn.compiler.cpu.vector import Vectors

_STAGED_COLUMNS = 256


def vectors_for(target: CpuTarget, dtype: str) -> Vectors:
    """Return the arithmetic for tensors of a dtype: float64 for itself, else float32."""
    return Vectors(target, "float64" if dtype == "float64" else "float32")


def clamp(value: Expr, low: Expr, high: Expr) -> Expr:
    """Return the nearest integer from `low` to `high`, where `low <= high`."""
    return let(T.min(T.max(value, index(low)), index(high)))


@contextmanager
def pieces(start: Expr, stop: Expr, size: Expr) -> Iterator[tuple[Expr, Expr]]:
    """Loop over a range in pieces of at most `size`, giving each one's start and stop."""
    with loop(let(steps(T.max(index(stop) - start, 0), size))) as step:
        first = let(start + step * size)
        yield first, let(T.min(first + size, index(stop)))


def matrix(array: Array, shape: Sequence[Expr], strides: Sequence[Expr], start: Expr = 0) -> Array:
    """View an array's memory with other sizes and strides, from `start` elements in."""
    offset = let(index(array.offset) + start)
    return Array(array.flat, array.dtype, shape, [let(stride) for stride in strides], offset)


def scratch_rows(v: Vectors, workspace: Workspace, rows: int, size: Expr, limit: int) -> Array:
    """Reserve rows of `size <= limit`, padded to whole vectors and close together."""
    memory = workspace.array((rows, limit), v.scalar)
    return matrix(memory, (rows, size), (steps(size, v.lanes) * v.lanes, 1))


def vector_groups(v: Vectors, count: Expr, group: int, body: Callable[[Expr, int], None]) -> None:
    """Cover `count` vectors with `body(column, vectors)`: whole groups, then one at a time."""
    groups = let(T.truncdiv(count, group))
    with loop(groups) as step:
        body(let(step * (group * v.lanes)), group)
    with loop(groups * group, count) as step:
        body(let(step * v.lanes), 1)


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
                start = source.position((T.min(first + lane + n, stop - 1), begin)) - source.offset
                v.read_row(staged.at(n), matrix(source, (end - begin,), source.strides[1:], start))
            v.transpose_matrix(panel.shifted(begin, lane), staged, v.lanes, end - begin)
