"""Schedules a function, and lowers it to flat loops with TVM's own passes."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import ir, s_tir, tirx
from tvm.s_tir import transform as blocks
from tvm.tirx import transform as loops

from longattn._spec.targets import CpuTarget
from longattn.compiler.build.primfunc import (
    cpu_schedule,
    cuda_schedule,
    launches,
    repairs,
    trees,
    widening,
)
from longattn.compiler.build.primfunc.trees import Stmt

#: Takes a `tvm.s_tir.Schedule` and a `tvm.target.Target`. It may return another schedule.
Scheduler = Callable[[Any, Any], Any]

# These are the steps of TVM's s_tir pipeline, less three. NarrowDataType would make offsets 32-bit,
# StorageRewrite assumes aligned tensors, and `widening` takes the place of BF16ComputeLegalize.
_TO_PLAIN_LOOPS = (
    blocks.CanonicalizeLoop,
    blocks.LowerCrossThreadReduction,
    blocks.LowerInitBlock,
    blocks.PlanAndUpdateBufferAllocationLocation,
    blocks.ConvertBlocksToOpaque,
    blocks.LiftThreadBinding,
    blocks.ManifestSharedMemoryLocalStage,
    lambda: repairs.compact_buffers,
    blocks.UnifyThreadBinding,
    blocks.LowerMatchBuffer,
    blocks.StmtSimplify,
    blocks.InjectSoftwarePipeline,
    blocks.LowerOpaqueBlock,
)
_TO_FLAT_LOOPS = (
    loops.ConvertSSA,
    loops.FlattenBuffer,
    blocks.LoopPartition,
    loops.VectorizeLoop,
    blocks.InjectVirtualThread,
    blocks.InjectDoubleBuffer,
    loops.UnrollLoop,
    loops.ConvertSSA,
    blocks.RewriteUnsafeSelect,
)
_FOR_CUDA = (
    lambda: blocks.ThreadSync("shared"),
    lambda: blocks.ThreadSync("shared.dyn"),
    blocks.LowerThreadAllreduce,
    blocks.MergeSharedMemoryAllocations,
)


def lower(function: Any, name: str, cpu: CpuTarget | None, scheduler: Scheduler | None) -> Any:
    """Return a function for the CPU target, or for CUDA if there is none."""
    target = _target(cpu)

    def lowered(function: Any, by_default: bool) -> Any:
        function = _run(_TO_PLAIN_LOOPS, repairs.start_sums_apart(function), target)
        if by_default:
            function = function.with_body(_by_default(function.body, name, cpu))
        function = _run(_TO_FLAT_LOOPS, widening.with_wide_floats(function, not cpu), target)
        if cpu:
            return function.with_body(launches.on_cpu(function.body))
        function = _run(_FOR_CUDA, function, target)
        return function.with_body(launches.on_cuda(function.body))

    with target:
        if scheduler and (scheduled := _by_user(function, scheduler, target)) is not None:
            return lowered(scheduled, by_default=False)
        # A rule of dlight's may find at any step, by any error, that it does not fit.
        with contextlib.suppress(Exception):
            if not cpu and (scheduled := cuda_schedule.by_dlight(function)) is not None:
                return lowered(scheduled, by_default=False)
        return lowered(repairs.pin_buffers(_inlined(function)), by_default=True)


def _target(cpu: CpuTarget | None) -> Any:
    if cpu:
        triple = f"{cpu.machine}-linux-gnu"
        return tvm.target.Target({"kind": "llvm", "mtriple": triple, "mcpu": cpu.llvm_cpu})
    limits = {"max_num_threads": 1024, "max_shared_memory_per_block": 48 << 10}
    return tvm.target.Target({"kind": "cuda", "arch": "sm_80", **limits})


def _run(passes: Sequence[Callable[[], Any]], function: Any, target: Any) -> Any:
    module = tvm.IRModule({"main": function.with_attr("target", target)})
    for step in passes:
        module = step()(module)
    return module["main"]


def _by_user(function: Any, scheduler: Scheduler, target: Any) -> Any:
    """Return the function as the user schedules it, or None if they leave it alone."""
    schedule = s_tir.Schedule(function)
    before = schedule.mod["main"]
    result = scheduler(schedule, target)
    after = (result if isinstance(result, s_tir.Schedule) else schedule).mod["main"]
    return None if tvm_ffi.structural_equal(before, after) else after


def _inlined(function: Any) -> Any:
    """Inline the stages that cost less to compute again than to store."""
    if not isinstance(function.body, s_tir.SBlockRealize):
        return function
    schedule = s_tir.Schedule(function)
    for each in schedule.get_child_blocks(schedule.get_sblock(function.body.block.name_hint)):
        calls = trees.find(schedule.get(each).body, ir.Call)
        if all(call.op.name.startswith("prim.") for call in calls):
            with contextlib.suppress(s_tir.ScheduleError):  # An output or a sum cannot be.
                schedule.compute_inline(each)
    return schedule.mod["main"]


def _by_default(body: Stmt, name: str, cpu: CpuTarget | None) -> Stmt:
    """Schedule each nest, under whatever declarations and tests of sizes come before it."""
    views = [[each.buffer, each.data] for each in trees.find(body, tirx.DeclBuffer)]
    aliases = set(filter(tirx.is_buffer_var, trees.find(views, tirx.Var)))

    def scheduled(node: Stmt) -> Stmt:
        if node is None or not trees.find(node, tirx.BufferStore):
            return node
        if isinstance(node, tirx.SeqStmt):
            return trees.sequence([scheduled(each) for each in node.seq])
        if isinstance(node, tirx.IfThenElse) and not trees.find(node.condition, ir.TensorLoad):
            return trees.when(node.condition, scheduled(node.then_case), scheduled(node.else_case))
        # Where one memory has two names, nothing can be said of which steps are independent.
        tangled = len(aliases.intersection(trees.find(node, tirx.Var))) > 1
        if cpu:
            return node if tangled else cpu_schedule.apply(node, cpu)
        return cuda_schedule.apply(node, name, tangled)

    return scheduled(body if cpu else cuda_schedule.with_shared_state(body))
