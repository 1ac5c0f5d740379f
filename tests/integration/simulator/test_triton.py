"""Calibration against code that we did not generate: attention kernels that Triton compiled."""

import ctypes
import functools
import json
import lzma
import math
import re
import struct
from pathlib import Path

import pytest
import torch

from longattn.compiler import simulator
from longattn.compiler.simulator import engine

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


#: An expression of the engine's source, and what a wrong reading of the ISA would put there.
MISREADINGS = {
    "the left operand's lower rows come first": ("i % 2 * 8", "8 - i % 2 * 8"),
    "the right operand's registers hold rows": ("(kWidth == 8)", "false"),
    "a register of sums holds neighbouring columns": ("rows[r].even", "rows[r].lo"),
    "ldmatrix never transposes": ("(kTransposed)", "false"),
    "cvt puts its first source in the low half": (
        "encode<bf16>(a) << 16 | encode<bf16>(b)",
        "encode<bf16>(b) << 16 | encode<bf16>(a)",
    ),
    "a wait leaves one more group pending": (
        "committed - piece.group",
        "committed - piece.group - 1",
    ),
    "a butterfly adds its mask": ("lane ^ b", "lane + b"),
    "wgmma never transposes": ("x.uniform(x.operand_count - 1)", "0"),
    "wgmma always adds to its sums": ("x.uniform<pred>(right + 1)", "1"),
    "wgmma has no swizzle": ("swizzled(start + offset, width)", "start + offset"),
    "a bulk copy has no swizzle": (
        "swizzled(corner + offset, map.swizzle_bytes)",
        "corner + offset",
    ),
}


@pytest.fixture(scope="module")
def misreading_engine():
    """One build holds them all, and a variable picks one."""
    opcodes = module("tma_bfloat16").engine.forms
    files = engine.sources(opcodes)
    for index, (right, wrong) in enumerate(MISREADINGS.values()):
        assert any(right in text for text in files.values()), right
        choice = f"(misreading == {index} ? ({wrong}) : ({right}))"
        files = {name: text.replace(right, choice) for name, text in files.items()}
    variable = 'extern "C" { __attribute__((visibility("default"))) int misreading = -1; }\n'
    return engine.Engine(opcodes, files | {"engine.cc": variable + files["engine.cc"]})


@pytest.mark.parametrize("misreading", [None, *MISREADINGS])
def test_a_misreading_of_the_isa_breaks_a_kernel(misreading, misreading_engine):
    index = list(MISREADINGS).index(misreading) if misreading else -1
    ctypes.c_int.in_dll(misreading_engine._library, "misreading").value = index

    def is_right(name):
        code = simulator.Module(KERNELS[name]["ptx"])
        code.engine = misreading_engine
        try:
            return excess_error(name, code) < 10
        except simulator.Fault:
            return False

    assert all(map(is_right, ["tma_bfloat16", "mma_bfloat16"])) == (misreading is None)


@pytest.mark.parametrize(
    ("instruction", "report"),
    [
        (r"@!complete bra\.uni waitLoop", "a read of what a bulk copy wrote, before the wait"),
        (r"wgmma\.wait_group", "a write of what a cp.async or wgmma read, before the wait"),
        (r"@%p\d+ mbarrier\.arrive", "deadlock"),
    ],
)
def test_finds_a_missing_wait_or_arrival_on_hopper(instruction, report):
    text = re.sub(rf"{instruction}[^;]*;", "", KERNELS["tma_bfloat16"]["ptx"])
    with pytest.raises(simulator.Fault, match=report):
        excess_error("tma_bfloat16", simulator.Module(text))
