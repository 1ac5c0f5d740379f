"""Reading, editing and making TVM's syntax trees."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import tvm_ffi
from tvm import ir, tirx

Expr = Any  # A TVM expression, or a Python int that stands for an int64.
Stmt = Any
Var = Any  # A scalar variable, or a buffer.

ACCESSES = (ir.TensorLoad, tirx.BufferStore)


class UnsupportedError(Exception):
    """The function holds something that cannot be built.

    The `clue` leads to the user's line: it is a node from TVMScript, or else a word on that line.
    """

    def __init__(self, message: str, *clues: Any) -> None:
        super().__init__(message)
        self.clues = clues


def find(root: Any, kinds: Any) -> list[Any]:
    """Return every node of these kinds, outer ones first."""
    found: list[Any] = []
    tvm_ffi.structural_walk(root, (kinds, found.append), order="pre")
    return found


def uses(root: Any, *variables: Var) -> bool:
    return not set(find(root, tirx.Var)).isdisjoint(variables)


def replace(root: Any, kind: Any, change: Callable[[Any], Any]) -> Any:
    """Put `change(node)` in place of each node of a kind, inner ones first."""
    return tvm_ffi.structural_map(root, (kind, change))


def mutate(root: Any, kinds: Any, visit: Callable[[Any, Callable[[Any], Any]], Any]) -> Any:
    """Put `visit(node, descend)` in place of outer nodes. `descend(node)` goes on inside one."""
    refusals: list[UnsupportedError] = []

    def callback(node: Any, mutator: Any) -> Any:
        try:
            return visit(node, mutator.default_mutate)
        except UnsupportedError as error:  # It would lose its type on the way through TVM.
            refusals.append(error)
            return node

    result = tvm_ffi.structural_mutate(root, (kinds, callback))
    if refusals:
        raise refusals[0]
    return result


def substitute(root: Any, values: Mapping[Var, Expr]) -> Any:
    return replace(root, tirx.Var, lambda variable: values.get(variable, variable))


def dtype(node: Any) -> str:
    """Return the type of an expression, or of a buffer's elements. A pointer's is "handle"."""
    kind = node.ty
    with contextlib.suppress(AttributeError):
        return str((kind.dtype if tirx.is_buffer_var(node) else kind).dtype)
    return "handle"


def cast(value: Expr, to: str) -> Expr:
    if isinstance(value, int | float):
        return tirx.const(value, to)
    if dtype(value) == to:
        return value
    literal = isinstance(value, tirx.IntImm) and to == "int64"
    return tirx.IntImm(to, value.value) if literal else tirx.Cast(to, value)


def index(value: Expr) -> Expr:
    return cast(value, "int64")


def constant(value: Expr) -> int | None:
    return value.value if isinstance(value, tirx.IntImm) else None


def count(sizes: Iterable[Expr]) -> Expr:
    """Return the product of sizes, of which a negative one counts as zero."""
    factors = (tirx.max(index(size), index(0)) for size in sizes)
    return functools.reduce(operator.mul, factors, index(1))


def steps(size: Expr, step: int) -> Expr:
    """Return how many steps cover `size`."""
    return tirx.truncdiv(size + (step - 1), index(step))


def unravel(flat: Expr, axes: Mapping[Var, Expr]) -> list[Stmt]:
    """Bind variables, given with their extents, to the parts of a flat index, the fastest last."""
    statements = []
    for variable, extent in reversed(list(axes.items())[1:]):
        rest = tirx.Var("rest", "int64")
        statements.append(tirx.Bind(variable, tirx.truncmod(flat, index(extent))))
        statements.append(tirx.Bind(rest, tirx.truncdiv(flat, index(extent))))
        flat = rest
    return [*statements, *(tirx.Bind(variable, flat) for variable in list(axes)[:1])]


def buffer_of(access: Any) -> Var:
    return access.source if isinstance(access, ir.TensorLoad) else access.buffer


def buffer_like(buffer: Var, **changes: Any) -> Var:
    """Return a new buffer. It has no layout, so its strides alone say where an element lies."""
    kind = buffer.ty
    fields = {
        "name": buffer.name,
        "shape": list(kind.shape),
        "dtype": dtype(buffer),
        "strides": list(kind.strides),
        "elem_offset": kind.elem_offset,
        "scope": buffer.scope(),
        "data_alignment": kind.data_alignment,
        "offset_factor": kind.offset_factor,
    }
    return tirx.decl_buffer(**(fields | changes), layout=None)


def is_call(node: Any, name: str) -> bool:
    return isinstance(node, ir.Call) and getattr(node.op, "name", None) == name


def is_launch(node: Any) -> bool:
    return isinstance(node, tirx.AttrStmt) and node.attr_key == "thread_extent"


def sequence(statements: Sequence[Stmt]) -> Stmt:
    flat = [each for statement in statements for each in tirx.stmt_list(statement)]
    return tirx.stmt_seq(*flat) if flat else tirx.Evaluate(0)


def loop(name: str, extent: Expr, body: Callable[[Var], Stmt], kind: int = 0) -> Stmt:
    """Count from zero. `kind` is a `ForKind`."""
    variable = tirx.Var(name, "int64")
    return tirx.For(variable, index(0), index(extent), kind, body(variable))


def loops(axes: Mapping[Var, Expr], body: Stmt) -> Stmt:
    """Nest serial loops over variables, given with their extents."""
    for variable, extent in reversed(list(axes.items())):
        body = tirx.For(variable, index(0), index(extent), tirx.ForKind.SERIAL, body)
    return body


def when(condition: Expr, then: Stmt, otherwise: Stmt = None) -> Stmt:
    if constant(condition) is None:
        return tirx.IfThenElse(condition, then, otherwise)
    return then if condition.value else sequence([] if otherwise is None else [otherwise])


def require(condition: Expr, message: str) -> Stmt:
    """Raise ValueError from the call unless the condition holds."""
    return tirx.AssertStmt(condition, ir.StringImm("ValueError"), [ir.StringImm(message)])


def launch(tag: str, variable: Var, extent: Expr, body: Stmt) -> Stmt:
    """Run `body` on GPU threads or blocks."""
    axis = tirx.IterVar(ir.Range(index(0), index(extent)), variable, tirx.IterVar.ThreadIndex, tag)
    return tirx.AttrStmt(axis, "thread_extent", index(extent), body)
