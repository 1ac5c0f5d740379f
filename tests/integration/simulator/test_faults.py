"""The simulator finds faults that are planted in a shipped kernel's PTX, and in small programs."""

import re

import pytest
import torch
from simulated import programs
from support import oracle

from longattn import Window, runtime
from longattn._spec.generations import GENERATIONS, HOPPER, architecture_of
from longattn._spec.targets import CUDA
from longattn.compiler import simulator
from longattn.ops import _backends
from longattn.ops._backends.cuda import tiled
from longattn.runtime import _loader

KERNEL = "tiled_forward_bfloat16_32"
ROW_BYTES = 32 * 2
_BARRIER = r"bar\.sync\s+0;"
_STORE = r"(st\.global\.v4\.\w+\s+\[%\w+)(?:\+(\d+))?"
_COPY = r"(cp\.async\.cg\.shared\.global\S*\s+\[[^\]]*\],\s*\[%\w+)(?:\+(\d+))?"


def replacing(pattern, replacement):
    def mutate(text):
        changed, count = re.subn(pattern, replacement, text)
        if not count:
            pytest.fail(f"The kernel's PTX no longer has {pattern!r}.")
        return changed

    return mutate


def without_barrier(index):
    def mutate(text):
        found = list(re.finditer(_BARRIER, text))[index]
        return text[: found.start()] + text[found.end() :]

    return mutate


def only_if(register, comparison, value):
    """Guard an instruction, which has no guard of its own."""
    test = f"setp.{comparison}.s32 %planted, {register}, {value};"
    return lambda match: f"{{ .reg .pred %planted; {test} @%planted {match[0]} }}"


def one_row_on(match):
    return f"{match[1]}+{int(match[2] or 0) + ROW_BYTES}"


FAULTS = {
    "no barrier after the first tile": (without_barrier(-2), "race in shared memory"),
    "no barrier between tiles": (without_barrier(-1), "race in shared memory"),
    "no wait for the copies": (replacing(r"cp\.async\.wait_\w+[^;]*;", ""), "cp.async"),
    "no barrier within a warp": (replacing(r"bar\.warp\.sync[^;]*;", ""), "race in shared memory"),
    "a barrier that one warp misses": (
        replacing(_BARRIER, only_if("%tid.x", "ge", 32)),
        "divergent barrier|race",
    ),
    "a read past the last key": (replacing(_COPY, one_row_on), "out of bounds: a read"),
    "a write one row too far": (replacing(_STORE, one_row_on), "out of bounds: a write"),
    "an unwritten tile": (
        replacing(r"st\.global\.v4[^;]*;", only_if("%ctaid.x", "ne", 1)),
        "out is off by nan",
    ),
}


@pytest.fixture(scope="module")
def library():
    folder = _loader.kernel_folder()
    return simulator.Library(
        folder / _loader.find_library(_loader.read_manifest(folder), CUDA).file
    )


@pytest.fixture(params=simulator.SCHEDULES)
def attend(request, library, monkeypatch):
    """Send tensors on the CPU through the CUDA launch code, to a changed kernel."""
    choose = _backends.launcher
    monkeypatch.setattr(Window, "_plans", {})
    monkeypatch.setattr(_backends, "launcher", lambda _, *x: choose(torch.device("cuda", 0), *x))
    monkeypatch.setattr(
        runtime,
        "kernel",
        lambda name, _: lambda *x: library.call(name, *x, schedule=request.param).result,
    )

    def attend(mutate, kernel=KERNEL):
        monkeypatch.setattr(tiled, "generation", lambda _: GENERATIONS.get(architecture_of(kernel)))
        unit = library.module.units[f"{kernel}_kernel"]
        monkeypatch.setattr(library, "module", simulator.Module(mutate(unit)))
        inputs = oracle.inputs(150, heads=1, size=32, dtype=torch.bfloat16)
        oracle.check(*inputs, Window(None, None), backward=False)

    return attend


def test_the_untouched_kernel_passes(attend):
    attend(lambda text: text)


@pytest.mark.parametrize("fault", FAULTS)
def test_finds_the_fault_under_every_schedule(fault, attend):
    mutate, report = FAULTS[fault]
    with pytest.raises((simulator.Fault, AssertionError), match=report):
        attend(mutate)


@pytest.mark.parametrize(
    ("mutate", "report"),
    [
        (replacing(r"wgmma\.mma_async[^;]*;", only_if("%tid.x", "ge", 32)), "divergent warpgroup"),
        (replacing(r"wgmma\.wait_group[^;]*;", ""), "before the wait"),
    ],
)
def test_finds_the_faults_of_a_warpgroup(mutate, report, attend):
    with pytest.raises(simulator.Fault, match=report):
        attend(mutate, f"tiled_forward_bfloat16_64_{HOPPER.architecture}")


#: In a kernel of two blocks of 64 threads. x is every other element of six, and `one` is 1.
STATEMENTS = {
    "shared[2 * one] = 0;": "out of bounds in shared memory",
    "shared[-one] = 0;": "out of bounds in shared memory",
    "own[threadIdx.x] = 0;": "out of bounds in local memory",
    "sum = x[(int)threadIdx.x / 63 * (0x7FFFFFFF * one + one + one)];": r"at offset -\d{10} ",
    "sum = x[1];": "out of bounds: a read of no tensor's element, at offset 1 from argument 0",
    "if (!threadIdx.x) out[0] = 0;": "a write of what another block wrote",
    "sum = out[one - blockIdx.x];": "race in global memory",
    "if (threadIdx.x) __syncwarp(); sum = __shfl_sync(~0u, threadIdx.x, one);": "divergent warp",
    "if (threadIdx.x < 32) __syncthreads();": "divergent barrier",
    "if (threadIdx.x % 2) __syncthreads();": "divergent warp",
    "shared[0] = threadIdx.x;": "a write of what another thread wrote",
    "if (threadIdx.x % 32 == 0) shared[threadIdx.x / 32] = 1; __syncwarp();": "race in shared",
    "sum = shared[0]; if (threadIdx.x == 31) shared[0] = sum + 1;": "race in shared memory",
    "atomicAdd(out + blockIdx.x, 1);": "race in global memory",
    "float2 pair = *(float2*)(out + one); sum = pair.x + pair.y;": "misaligned",
    "sum = 5 / (one - 1);": "integer division by zero",
    "while (((volatile float*)x)[0]) {}": "does not end",
    "if (blockIdx.x) return;": r"unwritten output: 1 elements of argument 1, the first at \[1\]",
    "if (one) __trap();": "trapped",
}
PROGRAM = """
KERNEL %s(float* x, float* out, int one) {
  __shared__ float shared[2];
  float own[8] = {1, 2, 3}, sum = 0;
  %s
  sum += own[one] + ((volatile float*)shared)[one];
  if (sum == 12345) __trap();
  if (!threadIdx.x) out[blockIdx.x] = sum;
}
"""


@pytest.fixture(scope="module")
def run():
    statements = ["", *STATEMENTS]
    module = programs.compiled("".join(PROGRAM % (f"k{i}", x) for i, x in enumerate(statements)))

    def run(statement, grid=(2,), block=(64,), **options):
        kernel, arguments = (
            f"k{statements.index(statement)}",
            (torch.ones(6)[::2], torch.ones(2), 1),
        )
        programs.launch(module, kernel, *arguments, grid=grid, block=block, outputs=[1], **options)

    return run


@pytest.mark.parametrize("schedule", simulator.SCHEDULES)
@pytest.mark.parametrize("statement", STATEMENTS)
def test_finds_other_kinds_of_fault(statement, schedule, run, monkeypatch):
    monkeypatch.setattr(simulator.module, "INSTRUCTION_LIMIT", 10_000)
    with pytest.raises(simulator.Fault, match=STATEMENTS[statement]):
        run(statement, schedule=schedule)
    run("", schedule=schedule)


@pytest.mark.parametrize(
    "sizes", [{"grid": (1, 65536)}, {"grid": (0,)}, {"block": (64, 32)}, {"shared": 99 * 1024}]
)
def test_refuses_the_launches_that_a_gpu_would(sizes, run):
    with pytest.raises(simulator.Fault, match="a GPU refuses this launch"):
        run("", **sizes)
