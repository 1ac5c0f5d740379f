"""The default schedule for CUDA: dlight's for products and for rows, else a thread per element."""

import sys
from typing import Any

import tvm
from tvm import ir, s_tir, tirx
from tvm.s_tir import dlight

from longattn.compiler.build.primfunc import nests, trees
from longattn.compiler.build.primfunc.trees import Expr, Stmt, Var

_THREADS = 128
_LOCAL_ELEMENTS = 256
#: What dlight schedules for. Told of a newer card, it would use TVM's tensor-core intrinsics.
_PLAIN_CARD = {"kind": "cuda", "arch": "sm_60", "max_num_threads": 1024}


def by_dlight(function: Any) -> Any:
    """Return the function as one of dlight's rules schedules it, or None if none fits."""
    blocks = [each for each in trees.find(function.body, s_tir.SBlock) if each.iter_vars]
    accesses = [each for block in blocks for each in trees.find(block.body, trees.ACCESSES)]
    if (
        not blocks
        or not all(isinstance(block.body, tirx.BufferStore) for block in blocks)
        or not all(isinstance(at, tirx.Var) for each in accesses for at in each.indices)
        or any(each.kind != tirx.ForKind.SERIAL for each in trees.find(function.body, tirx.For))
        or len({block.body.buffer for block in blocks} & set(function.params)) > 1
    ):
        return None
    if len(blocks) == 1 and _is_product(blocks[0]):
        rule = dlight.gpu.Matmul()
    elif _reduces_rows(blocks[0]):
        rule = dlight.gpu.GeneralReduction()
    else:
        return None
    schedule = rule.apply(function, tvm.target.Target(_PLAIN_CARD), False)
    return schedule and schedule.mod["main"]


def _is_product(block: Any) -> bool:
    """dlight pads the operands with zeros, which is right for a sum of products alone."""
    step = block.body.value
    if block.init is None or not isinstance(step, tirx.Add) or not isinstance(step.b, tirx.Mul):
        return False
    factors = [each.value if isinstance(each, tirx.Cast) else each for each in (step.b.a, step.b.b)]
    if not all(isinstance(each, ir.TensorLoad) for each in factors):
        return False
    a, b, output = (set(each.indices) for each in (*factors, block.body))
    return bool((a - b) & output and (b - a) & output)


def _reduces_rows(block: Any) -> bool:
    """Say whether a block folds the last axis of a tensor that has a row for each result."""
    axes = [each.var for each in block.iter_vars]
    loads = trees.find(block.body, ir.TensorLoad)
    whole = any(
        len(x.indices) == len(axes) and all(map(ir.Expr.same_as, x.indices, axes)) for x in loads
    )
    return whole and len(axes) > 1 and block.init is not None and len(block.body.indices) > 0


def with_shared_state(body: Stmt) -> Stmt:
    """Make global the variables that outlive a nest, as each nest is a launch of its own."""
    outer = [each.buffer for each in tirx.stmt_list(body) if isinstance(each, tirx.AllocBuffer)]
    if any(map(trees.is_launch, trees.find(body, tirx.AttrStmt))):
        return body
    return trees.substitute(body, {old: trees.buffer_like(old, scope="global") for old in outer})


def apply(nest: Stmt, name: str, in_order: bool) -> Stmt:
    """Schedule one nest of plain loops, unless its author has."""
    if any(map(trees.is_launch, trees.find(nest, tirx.AttrStmt))):
        return nest
    if stage := None if in_order else nests.as_stage(nest):
        axes, body = stage.space, stage.one_element()
    else:
        axes, body = ({}, nest) if in_order else nests.independent_loops(nest)
    if not axes and not stage and isinstance(nest, tirx.For):
        print(
            f"warning: {name} runs a loop on one GPU thread, as its steps may depend on each "
            "other. If they do not, mark it T.parallel.",
            file=sys.stderr,
        )
    body = trees.replace(body, tirx.For, _serial)
    block, thread = tirx.Var("block", "int64"), tirx.Var("thread", "int64")
    flat, total = block * _THREADS + thread, trees.count(axes.values())
    allocations, body = _with_private_memory(body, flat, total)
    body = trees.when(flat < total, trees.sequence([*trees.unravel(flat, axes), body]))
    body = trees.launch("threadIdx.x", thread, _THREADS, body)
    body = trees.launch("blockIdx.x", block, trees.steps(total, _THREADS), body)
    return trees.sequence([*allocations, body])


def _with_private_memory(body: Stmt, thread: Expr, threads: Expr) -> tuple[list[Stmt], Stmt]:
    """A thread cannot allocate. Make its small buffers local, and give it a row of a large one."""
    allocations = []
    for old in (each.buffer for each in trees.find(body, tirx.AllocBuffer)):
        size = trees.constant(trees.count(old.ty.shape))
        if size is not None and size <= _LOCAL_ELEMENTS:
            body = trees.substitute(body, {old: trees.buffer_like(old, scope="local")})
        else:
            new = trees.buffer_like(old, scope="global", shape=[threads, *old.ty.shape], strides=[])
            allocations.append(tirx.AllocBuffer(new))
            body = _in_row(body, old, new, thread)
    return allocations, body


def _in_row(body: Stmt, old: Var, new: Var, row: Expr) -> Stmt:
    def moved(node: Any) -> Any:
        if not trees.buffer_of(node).same_as(old):
            return node
        if isinstance(node, tirx.AllocBuffer):
            return trees.sequence([])
        if isinstance(node, tirx.BufferStore):
            return tirx.BufferStore(new, node.value, [row, *node.indices])
        return tirx.BufferLoad(new, [row, *node.indices])

    return trees.replace(body, (*trees.ACCESSES, tirx.AllocBuffer), moved)


def _serial(loop: Stmt) -> Stmt:
    if loop.kind != tirx.ForKind.PARALLEL:
        return loop
    return tirx.For(loop.loop_var, loop.min, loop.extent, tirx.ForKind.SERIAL, loop.body)
