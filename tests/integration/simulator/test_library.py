"""The simulator runs a built library through its real launchers, here one of our primitives."""

import pytest
import torch
import tvm_ffi
from support import cuda_samples
from support.children import run_python

from longattn._spec.dropout import DROPOUT_MIX, DROPOUT_STREAM
from longattn._spec.kernel import Kernel
from longattn.compiler import simulator
from longattn.compiler.build import sources
from longattn.compiler.build.cache import Cache
from longattn.compiler.build.cuda import link, target
from longattn.runtime import _loader

DTYPES = ["float16", "bfloat16", "float32", "float64"]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    kernels = [Kernel(x, f"{cuda_samples.__file__}:row_sums", {"dtype": x}) for x in DTYPES]
    kernels.append(Kernel("dropped", f"{cuda_samples.__file__}:dropped_weights", {}))
    cuda, cache = target.Cuda.find(), Cache.default().folder
    objects = {x.name: cuda.compile(x, sources.load_generator(x.generator), cache) for x in kernels}
    path = tmp_path_factory.mktemp("simulator") / "samples.so"
    path.write_bytes(link.link(objects, cuda.setup, cache))
    return path


@pytest.fixture(scope="module")
def library(path):
    return simulator.Library(path)


@pytest.mark.parametrize("schedule", simulator.SCHEDULES)
@pytest.mark.parametrize("dtype", DTYPES)
def test_sums_strided_rows(dtype, schedule, library):
    torch.manual_seed(0)
    x = torch.randint(-64, 64, (150, 7)).div(8).to(getattr(torch, dtype))[1:].t()[::2]
    mask = torch.rand(149) < 0.5
    out = torch.full((4,), torch.nan, dtype=x.dtype)
    library.call(dtype, x, mask, out, 0.75, outputs=[2], schedule=schedule)
    assert torch.equal(out, (0.75 * x.double()[:, mask].sum(1)).to(x.dtype))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_rounds_halves_as_torch_does(dtype, library):
    x = torch.arange(-(2**15), 2**15, 61).short().view(getattr(torch, dtype))
    out = torch.empty_like(x)
    for scale in (1.5, 0.3):  # The first lands on ties.
        library.call(dtype, x[:, None], torch.tensor([True]), out, scale)
        expected = (x.float() * scale).to(x.dtype)
        torch.testing.assert_close(out, expected, rtol=0, atol=0, equal_nan=True)


def mix(x):
    x &= 0xFFFFFFFF
    x = (x ^ x >> 16) * DROPOUT_MIX[0] & 0xFFFFFFFF
    x = (x ^ x >> 15) * DROPOUT_MIX[1] & 0xFFFFFFFF
    return x ^ x >> 16


def test_dropout_follows_the_specification(library):
    x, out = torch.randn(2, 3, 128), torch.empty(2, 3, 128)
    seed, threshold = -0x1234_5678_9ABC_DEF1, int(0.7 * 2**32)
    library.call("dropped", x, out, torch.tensor([seed]), threshold, 2.0)

    def kept(head, query, key):
        stream = head * DROPOUT_STREAM
        row, column = mix(mix(seed + stream) + query), mix(mix((seed >> 32) + stream) + key)
        return mix(row ^ column) >= threshold

    mask = [[[kept(h, i, j) for j in range(128)] for i in range(3)] for h in range(2)]
    torch.testing.assert_close(out, torch.exp2(2 * torch.tanh(x / 2)) * torch.tensor(mask))


def test_launcher_uses_the_tensors_device_and_its_current_stream(library):
    arguments = torch.ones(1, 1), torch.tensor([True]), torch.ones(1), 1.0
    with tvm_ffi.use_raw_stream(tvm_ffi.device("cuda", 3), 0x1230):
        (launch,) = library.call("float32", *arguments, device=3).launches
    assert (launch.device, launch.stream, library.current_device) == (3, 0x1230, 0)


def test_launcher_checks_dtypes_and_sizes(library):
    x, mask = torch.ones(2, 1, dtype=torch.bfloat16), torch.tensor([True])
    with pytest.raises(TypeError, match="bfloat16"):
        library.call("bfloat16", x.half(), mask, x.new_empty(2), 1.0)
    with pytest.raises(ValueError, match="shape"):
        library.call("bfloat16", x, mask, x.new_empty(3), 1.0)


def test_a_fault_names_the_kernel_the_thread_and_the_instruction(library):
    x, seed = torch.zeros(129)[1:].view(1, 1, 128), torch.zeros(1, dtype=torch.int64)
    report = r"dropped_kernel: misaligned .* thread 0 of block \(0, 0, 0\).* `ld\.global"
    with pytest.raises(simulator.Fault, match=report):
        library.call("dropped", x, torch.empty(1, 1, 128), seed, 0, 1.0)


def test_an_output_that_overlaps_an_input_races(library):
    x = torch.ones(3, 3)
    with pytest.raises(simulator.Fault, match="race in global memory"):
        library.call("float32", x, torch.ones(3, dtype=torch.bool), x[0], 1.0)


def test_an_input_is_no_output_even_if_an_earlier_call_wrote_it(library):
    x, mask = torch.ones(2, 1), torch.tensor([True])
    library.call("float32", x.clone(), mask, x[:, 0], 1.0)
    with pytest.raises(simulator.Fault, match="unwritten output: 2 elements of argument 0"):
        library.call("float32", x, mask, torch.ones(2), 1.0, outputs=[0])


WITHOUT_TORCH = """
import sys
sys.modules["torch"] = None
import numpy as np
from longattn.compiler import simulator

x, out = np.arange(6, dtype="float32").reshape(2, 3), np.empty(2, "float32")
simulator.Library(sys.argv[1]).call("float32", x, np.ones(3, bool), out, 2.0, outputs=[2])
print(out.tolist())
"""


def test_it_needs_neither_torch_nor_a_program_on_the_path(path):
    assert run_python("-c", WITHOUT_TORCH, path, PATH="").stdout == "[6.0, 24.0]\n"


def test_refuses_a_library_for_the_cpu():
    folder = _loader.kernel_folder()
    with pytest.raises(simulator.Unsupported, match="no CUDA library"):
        simulator.Library(folder / _loader.load(folder).library.file)
