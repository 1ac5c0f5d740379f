"""Passes that stand in for TVM's, where those would give a wrong number or none."""

from collections.abc import Iterator
from typing import Any

from tvm import ir, s_tir, tirx

from longattn.compiler.build.primfunc import trees
from longattn.compiler.build.primfunc.trees import Expr, Stmt

_HIDDEN = "longattn_hidden"


def start_sums_apart(function: Any) -> Any:
    """Run each block's `init` before its loops over terms.

    TVM runs it at the first term, and so leaves a sum that has no term unwritten.
    """
    seen: set[Any] = set()

    def visit(loop: Stmt, descend: Any) -> Stmt:
        starts, variable = {}, loop.loop_var
        for path, realize in _blocks(loop, []):
            block = realize.block
            if (
                block.init is not None
                and block not in seen
                and trees.uses(_values(realize)[1], variable)
            ):
                seen.add(block)
                if (start := _start(path, realize)) is not None:
                    starts[block] = start
        if starts:
            loop = trees.replace(
                loop, s_tir.SBlock, lambda x: _without_init(x) if x in starts else x
            )
        return trees.sequence([*starts.values(), descend(loop)])

    return function.with_body(trees.mutate(function.body, tirx.For, visit))


def _blocks(node: Stmt, path: list[Stmt]) -> Iterator[tuple[list[Stmt], Any]]:
    """Yield the blocks that lie under loops alone, each with those loops."""
    if isinstance(node, s_tir.SBlockRealize):
        yield path, node
    elif isinstance(node, tirx.For):
        yield from _blocks(node.body, [*path, node])
    elif isinstance(node, tirx.SeqStmt):
        for each in node.seq:
            yield from _blocks(each, path)


def _values(realize: Any) -> tuple[list[Expr], list[Expr]]:
    """Return the values of a block's spatial axes, and those of its axes of terms."""
    values: tuple[list[Expr], list[Expr]] = [], []
    for axis, value in zip(realize.block.iter_vars, realize.iter_values, strict=True):
        values[axis.iter_type == tirx.IterVar.CommReduce].append(value)
    return values


def _start(path: list[Stmt], realize: Any) -> Stmt | None:
    """Return a nest that runs the `init`, or None where threads share the sum and start it."""
    block, (places, terms) = realize.block, _values(realize)
    sums = [each for each in path if trees.uses(terms, each.loop_var)]
    counters = [each.loop_var for each in sums]
    others = [each for each in path if not trees.uses(terms, each.loop_var)]
    if (
        any(each.thread_binding is not None for each in sums)
        or trees.uses([places, [[each.min, each.extent] for each in others]], *counters)
        or block.match_buffers
        or block.alloc_buffers
    ):
        return None
    axes = [each.var for each in block.iter_vars]
    start = trees.substitute(block.init, dict(zip(axes, realize.iter_values, strict=True)))
    for test in _conjuncts(realize.predicate):
        start = start if trees.uses(test, *counters) else trees.when(test, start)
    for loop in reversed(others):
        variable = tirx.Var(loop.loop_var.name, "int64")
        start = trees.substitute(start, {loop.loop_var: variable})
        start = tirx.For(variable, loop.min, loop.extent, loop.kind, start, loop.thread_binding)
    return start


def _without_init(block: Any) -> Any:
    head = block.iter_vars, block.reads, block.writes, block.name_hint
    return s_tir.SBlock(*head, block.body, annotations=block.annotations)


def _conjuncts(test: Expr) -> list[Expr]:
    return [*_conjuncts(test.a), *_conjuncts(test.b)] if isinstance(test, tirx.And) else [test]


def pin_buffers(function: Any) -> Any:
    """Leave at the top the buffers that plain loops write.

    TVM would move one into the loop that uses it, though a step may read what the last one left.
    """
    if not isinstance(function.body, s_tir.SBlockRealize):
        return function
    root = function.body.block
    blocks = [each for each in trees.find(root.body, s_tir.SBlock) if each.iter_vars]
    plain = set(trees.find(root.body, tirx.BufferStore)) - set(trees.find(blocks, tirx.BufferStore))
    pinned = {each.buffer for each in plain}
    allocations = [tirx.AllocBuffer(each) for each in root.alloc_buffers if each in pinned]
    free = [each for each in root.alloc_buffers if each not in pinned]
    body = trees.sequence([*allocations, root.body])
    head = root.iter_vars, root.reads, root.writes, root.name_hint
    block = s_tir.SBlock(*head, body, root.init, free, root.match_buffers, root.annotations)
    realize = s_tir.SBlockRealize(function.body.iter_values, function.body.predicate, block)
    return function.with_body(realize)


def compact_buffers(module: Any) -> Any:
    """Shrink each buffer to the tile that is used of it.

    Where TVM sees the test of a ragged last tile, it finds no constant size and keeps the whole.
    """

    def hide(realize: Any) -> Any:
        if trees.constant(realize.predicate) is not None:
            return realize
        hidden = tirx.call_pure_extern("bool", _HIDDEN, realize.predicate)
        return s_tir.SBlockRealize(realize.iter_values, hidden, realize.block)

    def show(call: Any) -> Expr:
        hidden = trees.is_call(call, "tirx.call_pure_extern") and call.args[0].value == _HIDDEN
        return call.args[1] if hidden else call

    def edited(module: Any, kind: Any, change: Any) -> Any:
        function = module["main"]
        return ir.IRModule({"main": function.with_body(trees.replace(function.body, kind, change))})

    compact = s_tir.transform.CompactBufferAllocation(is_strict=False)
    return edited(compact(edited(module, s_tir.SBlockRealize, hide)), ir.Call, show)
