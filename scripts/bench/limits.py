"""Loops that find the machine's limits on torch's threads: its arithmetic, and its memory."""

import ctypes
import functools
from pathlib import Path
from typing import Any

import torch
from harness import Call
from harness.native import c_library
from torch import Tensor

from longattn._spec.targets import CPU_TARGETS, CpuTarget
from longattn.runtime import _loader

#: About as long as a call of attention, so that both meet the same clock and the same noise.
_STEPS = 4_000_000


def target() -> CpuTarget:
    """Return the instruction set of the loaded kernels, which the loops are compiled for."""
    name = _loader.load(_loader.kernel_folder()).library.target
    return next(each for each in CPU_TARGETS if each.name == name)


def multiply_adds() -> tuple[Call, int]:
    """Return a call that does nothing else, and its FLOPs."""
    flops = torch.get_num_threads() * _STEPS * _chains() * (target().vector_bytes // 4) * 2
    return _on_each_thread(_library().multiply_add, _STEPS), flops


def read(memory: Tensor, streams: int) -> Call:
    """Return a call that brings each cache line of a contiguous tensor in once."""
    share = memory.nbytes // torch.get_num_threads() // (64 * streams) * (64 * streams)
    return _on_each_thread(_library().read_memory, memory.data_ptr(), share, streams)


def _chains() -> int:
    return target().registers - 4


@functools.cache
def _library() -> ctypes.CDLL:
    flags = [f"-DVECTOR_BYTES={target().vector_bytes}", f"-DCHAINS={_chains()}"]
    flags += [f"-march={target().llvm_cpu}"] if target().machine == "x86_64" else []
    return c_library(Path(__file__).with_suffix(".c"), "-ffp-contract=fast", *flags)


def _on_each_thread(work: Any, *context: int) -> Call:
    parallel_for = ctypes.CDLL(torch._C.__file__).torch_parallel_for
    parallel_for.argtypes = [ctypes.c_int64] * 3 + [ctypes.c_void_p] * 2
    words = (ctypes.c_int64 * len(context))(*context)
    return functools.partial(parallel_for, 0, torch.get_num_threads(), 1, work, words)
