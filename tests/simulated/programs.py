"""Small CUDA programs for the simulator's own tests, compiled by the build's nvcc."""

import struct

import torch

from longattn.compiler import pins, simulator
from longattn.compiler.build.cache import Cache, make_key
from longattn.compiler.build.cuda import audit, nvcc

_HEADER = """\
#include <stdint.h>
namespace std { template <class T> __host__ __device__ T&& move(T& x) { return (T&&)x; } }
#include <cuda_fp16.h>
#include <cuda_bf16.h>
#define KERNEL extern "C" __global__ void
"""


def compiled(source):
    def make():
        cuda = nvcc.Setup(nvcc.find_toolkit(), nvcc.ARCHITECTURES[:1])
        return audit.dump(
            "-ptx", nvcc.compile_object(_HEADER + source, cuda), cuda.toolkit
        ).encode()

    key = make_key(program=_HEADER + source, nvcc=pins.NVCC)
    return simulator.Module(Cache.default().get_or_make(key, make).decode())


def launch(module, kernel, *arguments, grid=(1,), block=(32,), shared=0, outputs=(), **options):
    """The arguments are tensors, passed as pointers, and 32-bit integers."""
    tensors = {i: x for i, x in enumerate(arguments) if isinstance(x, torch.Tensor)}
    call = simulator.Call(module, {i: simulator.View.of(x) for i, x in tensors.items()}, **options)
    parameters = [
        struct.pack("P", x.data_ptr()) if i in tensors else struct.pack("i", x)
        for i, x in enumerate(arguments)
    ]
    done = call.launch(kernel, grid, block, parameters, shared)
    call.check_written(kernel, outputs)
    return done
