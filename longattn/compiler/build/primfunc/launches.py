"""Makes the parallel parts of a lowered function safe to start."""

from typing import Any

from tvm import tirx

from longattn.compiler.build.primfunc import trees
from longattn.compiler.build.primfunc.trees import Stmt, UnsupportedError

_MOST_BLOCKS = 2**31 - 1
_STACK_ELEMENTS = 4096


def on_cpu(body: Stmt) -> Stmt:
    """Tell the thread shim how long each parallel loop is, and keep small arrays on the stack."""
    for each in trees.find(body, tirx.AttrStmt):
        if trees.is_launch(each):
            raise UnsupportedError(
                f"It binds {each.node.thread_tag}, which a CPU lacks. Bind threads in `schedule`, "
                'if target.kind.name == "cuda", or build with --target cuda alone.',
                each,
                each.node.thread_tag,
            )

    def announced(loop: Stmt, descend: Any) -> Stmt:
        if loop.kind != tirx.ForKind.PARALLEL:
            return descend(loop)
        call = tirx.call_extern("int32", "longattn_announce_loop", trees.index(loop.extent))
        return trees.when(loop.extent > 0, trees.sequence([tirx.Evaluate(call), loop]))

    def placed(allocation: Stmt) -> Stmt:
        size = trees.constant(trees.count(allocation.buffer.ty.shape))
        if allocation.buffer.scope() == "global" or size is None or size > _STACK_ELEMENTS:
            return allocation
        return tirx.AllocBuffer(allocation.buffer, {"disable_lower_builtin": tirx.const(1, "bool")})

    body = trees.mutate(body, tirx.For, announced)
    return trees.replace(body, tirx.AllocBuffer, placed)


def on_cuda(body: Stmt) -> Stmt:
    """Give each launch a grid of one axis, and skip an empty one.

    A grid's other axes end at 65,535. TVM's launcher turns an empty grid into one block, which
    writes out of bounds, and wraps an oversized one around.
    """

    def visit(node: Any, descend: Any) -> Stmt:
        private = isinstance(node, tirx.AllocBuffer) and node.buffer.scope() != "global"
        if private or isinstance(node, trees.ACCESSES):
            raise UnsupportedError(
                f"It uses {trees.buffer_of(node).name} outside the GPU's threads. Move that into "
                'the loops. In a `schedule`, bind every block to "blockIdx.x" and "threadIdx.x".',
                "def schedule",
                trees.buffer_of(node).name + "[",
            )
        return _guarded(node) if trees.is_launch(node) else descend(node)

    return trees.mutate(body, (tirx.AttrStmt, tirx.AllocBuffer, *trees.ACCESSES), visit)


def _guarded(launch: Stmt) -> Stmt:
    def is_grid(node: Stmt) -> bool:
        return trees.is_launch(node) and node.node.thread_tag.startswith("blockIdx")

    axes = [each for each in trees.find(launch, tirx.AttrStmt) if trees.is_launch(each)]
    for buffer in (each.buffer for each in trees.find(launch, tirx.AllocBuffer)):
        fixed = trees.constant(trees.count(buffer.ty.shape)) is not None
        if buffer.scope() == "global" or not (fixed or buffer.scope() == "shared.dyn"):
            raise UnsupportedError(
                f'{buffer.name} must be "local" or "shared", and of a constant size, as GPU '
                f"threads make it. It is {buffer.scope()}, of shape {list(buffer.ty.shape)}.",
                buffer,
                "def schedule",
            )
    blocks = sorted(filter(is_grid, axes), key=lambda each: each.node.thread_tag, reverse=True)
    grid = {each.node.var: each.value for each in blocks}
    total = trees.count(grid.values())
    if len(grid) > 1 or any(each.node.thread_tag != "blockIdx.x" for each in blocks):
        flat = tirx.Var("block", "int64")
        inside = trees.replace(launch, tirx.AttrStmt, lambda x: x.body if is_grid(x) else x)
        inside = trees.sequence([*trees.unravel(flat, grid), inside])
        launch = trees.launch("blockIdx.x", flat, total, inside)
    message = f"A CUDA launch has at most {_MOST_BLOCKS:,} blocks. Split the call."
    checked = trees.sequence([trees.require(total <= _MOST_BLOCKS, message), launch])
    return trees.when(tirx.all(*(each.value > 0 for each in axes)), checked)
