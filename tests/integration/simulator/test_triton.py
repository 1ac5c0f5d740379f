"""Calibration against code that we did not generate: attention kernels that Triton compiled."""

import functools
import json
import lzma
import math
import struct
from pathlib import Path

import pytest
import torch

from longattn.compiler import simulator

KERNELS = json.loads(lzma.decompress((Path(__file__).parent / "data/triton.json.xz").read_bytes()))
LENGTH, SIDE, ROWS, COLUMNS = 300, 70, 128, 64
#: With the relative error that rounding explains. Tensor cores cut float32 to 10 bits.
DTYPES = {
    "bf16": (torch.bfloat16, 3e-3),
    "fp16": (torch.float16, 4e-4),
    "fp32": (torch.float32, 2e-3),
}


@functools.cache
def module(name):
    return simulator.Module(KERNELS[name]["ptx"])


@pytest.fixture(scope="module", autouse=True)
def one_engine_for_all():
    simulator.Module("\n".join(k["ptx"].replace("window", name) for name, k in KERNELS.items()))


def excess_error(name, code, schedule=simulator.ASCENDING):
    """Return a kernel's error against float64, as a multiple of what rounding explains."""
    kernel = KERNELS[name]
    size, (dtype, rounding) = kernel["size"], DTYPES[kernel["dtype"]]
    tensors = torch.randn(4, LENGTH, size, generator=torch.Generator().manual_seed(0)).to(dtype)
    parameters = []
    for x, rows in zip(tensors, (ROWS, COLUMNS, COLUMNS, ROWS), strict=True):
        if kernel["tma"]:
            parameters.append(simulator.tensor_map(x, (rows, size), swizzle_bytes=128))
            parameters += map(struct.pack, "iiqq", (*x.shape, *x.stride()))
        else:
            parameters.append(struct.pack("P", x.data_ptr()))
    scale = math.log2(math.e) / size**0.5
    parameters += map(struct.pack, "iifPP", (LENGTH, SIDE, scale, 0, 0))

    call = simulator.Call(code, dict(enumerate(map(simulator.View.of, tensors))), schedule)
    call.launch("window", [math.ceil(LENGTH / ROWS)], [128], parameters, kernel["shared"])
    call.check_written(name, [3])

    query, key, value, out = tensors.double()
    hidden = (torch.arange(LENGTH)[:, None] - torch.arange(LENGTH)).abs() > SIDE
    expected = (query @ key.T / size**0.5).masked_fill(hidden, -math.inf).softmax(-1) @ value
    return ((out - expected).norm() / expected.norm()).item() / rounding


@pytest.mark.parametrize("schedule", simulator.SCHEDULES)
@pytest.mark.parametrize("name", KERNELS)
def test_the_kernel_is_right_to_rounding(name, schedule):
    assert excess_error(name, module(name), schedule) < 1
