"""The share of the processor's measured multiply-add peak that goes into in-band work."""

import ctypes
import os
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

import peers
import torch
from harness import Call, Figure, amount, time_calls

from longattn._spec.targets import CPU_TARGETS, CpuTarget
from longattn.runtime import _loader

SOURCE = Path(__file__).parents[1] / "fma_loop.c"
#: About as long as a call of attention, so that both meet the same clock and the same noise.
STEPS = 4_000_000
#: Products per visible pair: 2 forward, and 5 more backward, whatever the kernels really do.
PRODUCTS = {False: 2, True: 7}


def run(quick: bool) -> Iterator[Figure]:
    name = _loader.load(_loader.kernel_folder()).library.target
    loop, loop_flops = fma_loop(next(target for target in CPU_TARGETS if target.name == name))
    inputs = peers.random_inputs(512 if quick else 4096)
    _, heads, length, size = inputs[0].shape
    for window in (256, 64):
        pairs = heads * (length * (2 * window + 1) - window * (window + 1))
        for backward, products in PRODUCTS.items():
            call = peers.as_call(peers.ours(window), inputs, backward)
            times = time_calls({"loop": loop, "attention": call}, seconds=2)
            peak, reached = (
                loop_flops / times["loop"],
                2 * products * size * pairs / times["attention"],
            )
            yield amount(
                f"Window {window}, {peers.pass_name(backward)}",
                100 * reached / peak,
                "% of peak",
                f"{reached / 1e9:.0f} of {peak / 1e9:.0f} GFLOP/s with {name}",
                at_least=80 if (window, backward) == (256, False) else None,
            )


def fma_loop(target: CpuTarget) -> tuple[Call, int]:
    """Return a call that runs the loop on each of torch's threads, and its FLOPs."""
    chains = target.registers - 4
    flags = [f"-DVECTOR_BYTES={target.vector_bytes}", f"-DCHAINS={chains}", "-ffp-contract=fast"]
    if target.machine == "x86_64":
        flags.append(f"-march={target.llvm_cpu}")
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/fma_loop.so"
        compiler = os.environ.get("CC", "cc")
        subprocess.run(
            [compiler, "-O2", "-shared", "-fPIC", *flags, SOURCE, "-o", path], check=True
        )
        work = ctypes.CDLL(path).multiply_add

    threads, steps = torch.get_num_threads(), ctypes.c_int64(STEPS)
    parallel_for = ctypes.CDLL(torch._C.__file__).torch_parallel_for
    parallel_for.argtypes = [ctypes.c_int64] * 3 + [ctypes.c_void_p] * 2
    flops = threads * STEPS * chains * (target.vector_bytes // 4) * 2
    return lambda: parallel_for(0, threads, 1, work, ctypes.byref(steps)), flops
