"""What a nest of plain loops computes, and which of its loops may run at once."""

from dataclasses import dataclass
from typing import Any

from tvm import ir, tirx
from tvm_ffi import structural_equal

from longattn.compiler.build.primfunc import trees
from longattn.compiler.build.primfunc.trees import Expr, Stmt, Var

Axes = dict[Var, Expr]  # Loop variables, which count from zero, with their extents.

_PURE = 1  # Of TVM's kinds of effect, the last that has none.


@dataclass(frozen=True)
class Stage:
    """A nest like that of one `te.compute`: each element of `output` is a fold of its own.

    for each point of `space`:
        total = start
        for each point of `sums`:
            total = step
        output[indices] = total
    """

    space: Axes
    sums: Axes
    output: Var
    indices: list[Expr]
    total: Var
    start: Expr
    step: Expr

    def store(self, value: Expr) -> Stmt:
        return tirx.BufferStore(self.output, value, self.indices)

    def registers(self, count: int) -> Var:
        """Return a new buffer for `count` totals."""
        shape, kind = [trees.index(count)], trees.dtype(self.output)
        return tirx.decl_buffer(shape, kind, "totals", scope="local", layout=None)

    def one_element(self) -> Stmt:
        """Return the statements for one point of the space."""
        if not self.sums:
            return self.store(trees.substitute(self.step, {self.total: self.start}))
        totals, first = self.registers(1), [trees.index(0)]
        total = tirx.BufferLoad(totals, first)
        step = tirx.BufferStore(totals, trees.substitute(self.step, {self.total: total}), first)
        start = tirx.BufferStore(totals, self.start, first)
        fold = trees.loops(self.sums, step)
        return trees.sequence([tirx.AllocBuffer(totals), start, fold, self.store(total)])


def as_stage(nest: Stmt) -> Stage | None:
    """Return the nest as a stage, if it is one."""
    axes, body = _perfect_loops(nest)
    *before, last = tirx.stmt_list(body)
    inner, update = _perfect_loops(last, ragged=True)
    stores = [*before, update]
    if len(stores) > 2 or not all(isinstance(each, tirx.BufferStore) for each in stores):
        return None
    output, indices = update.buffer, list(update.indices)
    space = {each: axes[each] for each in indices if isinstance(each, tirx.Var) and each in axes}
    sums = {each: extent for each, extent in (axes | inner).items() if each not in space}
    if (
        len(space) != sum(trees.constant(each) is None for each in indices)
        or (before and len(space) < len(axes))
        or not all(each.buffer.same_as(output) for each in stores)
        or not all(structural_equal(each.indices, indices) for each in _accesses(nest, output))
        or any("x" in trees.dtype(each.value) for each in stores)  # Vectors already.
        or trees.uses(list(inner.values()), output)
        or not _is_plain(nest)
    ):
        return None
    total = tirx.Var("total", trees.dtype(output))
    step = trees.replace(
        update.value, ir.TensorLoad, lambda x: total if x.source.same_as(output) else x
    )
    start = before[0].value if before else tirx.BufferLoad(output, indices)
    return Stage(space, sums, output, indices, total, start, step)


def independent_loops(nest: Stmt) -> tuple[Axes, Stmt]:
    """Take out the outer loops whose steps touch nothing that another step writes."""
    axes, body = _perfect_loops(nest)
    private = {each.buffer for each in trees.find(body, tirx.AllocBuffer)}
    written = {each.buffer for each in trees.find(body, tirx.BufferStore)} - private

    def owns_a_slice(variable: Var, buffer: Var) -> bool:
        columns = zip(*(each.indices for each in _accesses(body, buffer)), strict=True)
        return any(all(variable.same_as(each) for each in column) for column in columns)

    free = [v for v in axes if _is_plain(body) and all(owns_a_slice(v, b) for b in written)]
    if isinstance(nest, tirx.For) and nest.kind == tirx.ForKind.PARALLEL:  # The user's word.
        free = [*list(axes)[:1], *free]
    rest = {variable: extent for variable, extent in axes.items() if variable not in set(free)}
    return {variable: axes[variable] for variable in free}, trees.loops(rest, body)


def _perfect_loops(nest: Stmt, ragged: bool = False) -> tuple[Axes, Stmt]:
    """Take off the outer loops that hold nothing but the next. Only `ragged` ones may vary."""
    axes: Axes = {}

    def fixed(*bounds: Expr) -> bool:
        return not trees.uses(bounds, *axes) and not trees.find(bounds, ir.TensorLoad)

    while (
        isinstance(nest, tirx.For)
        and nest.kind != tirx.ForKind.VECTORIZED
        and (nest.step is None or trees.constant(nest.step) == 1)
        and (ragged or fixed(nest.min, nest.extent))
    ):
        variable, start = nest.loop_var, nest.min
        axes[variable] = nest.extent
        nest = nest.body
        if trees.constant(start) != 0:
            nest = trees.substitute(nest, {variable: variable + start})
    return axes, nest


def _accesses(root: Any, buffer: Var) -> list[Any]:
    return [x for x in trees.find(root, trees.ACCESSES) if trees.buffer_of(x).same_as(buffer)]


def _is_plain(nest: Stmt) -> bool:
    """Say whether loads and stores are all that the nest does."""
    return not trees.find(
        nest, (tirx.Break, tirx.Return, tirx.AssertStmt, tirx.DeclBuffer)
    ) and all(
        call.op.get_attr("TCallEffectKind") <= _PURE and call.op.name != "tirx.address_of"
        for call in trees.find(nest, ir.Call)
    )
