"""The emulator runs the primitives as a GPU would, through the real launcher."""

import pytest
import torch
import tvm_ffi
from emulator import compiler, device, samples

from longattn._spec.dropout import DROPOUT_MIX, DROPOUT_STREAM
from longattn._spec.kernel import Kernel


def sample(generator, **options):
    kernel = Kernel("sample", f"{samples.__file__}:{generator}", options)
    return device.Kernel(kernel.name, compiler.translation_unit(kernel))


@pytest.mark.parametrize("schedule", device.SCHEDULES)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_sums_strided_rows(dtype, schedule):
    torch.manual_seed(0)
    x = torch.randint(-64, 64, (150, 7)).div(8).to(getattr(torch, dtype))[1:].t()[::2]
    mask = torch.rand(149) < 0.5
    out = torch.full((4,), torch.nan, dtype=x.dtype)
    sample("row_sums", dtype=dtype)(x, mask, out, 0.75, schedule=schedule)
    assert torch.equal(out, (0.75 * x.double()[:, mask].sum(1)).to(x.dtype))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_rounds_halves_as_torch_does(dtype):
    x = torch.arange(-(2**15), 2**15, 61).short().view(getattr(torch, dtype))
    out = torch.empty_like(x)
    for scale in (1.5, 0.3):  # The first lands on ties.
        sample("row_sums", dtype=dtype)(x[:, None], torch.tensor([True]), out, scale)
        expected = (x.float() * scale).to(x.dtype)
        torch.testing.assert_close(out, expected, rtol=0, atol=0, equal_nan=True)


def mix(x):
    x &= 0xFFFFFFFF
    x = (x ^ x >> 16) * DROPOUT_MIX[0] & 0xFFFFFFFF
    x = (x ^ x >> 15) * DROPOUT_MIX[1] & 0xFFFFFFFF
    return x ^ x >> 16


def test_dropout_follows_the_specification():
    x, out = torch.randn(2, 3, 128), torch.empty(2, 3, 128)
    seed, threshold = -0x1234_5678_9ABC_DEF1, int(0.7 * 2**32)
    sample("dropped_weights")(x, out, torch.tensor([seed]), threshold, 2.0)

    def kept(head, query, key):
        stream = head * DROPOUT_STREAM
        row, column = mix(mix(seed + stream) + query), mix(mix((seed >> 32) + stream) + key)
        return mix(row ^ column) >= threshold

    mask = [[[kept(h, i, j) for j in range(128)] for i in range(3)] for h in range(2)]
    torch.testing.assert_close(out, torch.exp2(2 * torch.tanh(x / 2)) * torch.tensor(mask))


def test_launcher_uses_the_tensors_device_and_its_current_stream():
    kernel = sample("row_sums", dtype="float32")
    with tvm_ffi.use_raw_stream(tvm_ffi.device("cuda", 3), 0x1230):
        kernel(torch.ones(1, 1), torch.tensor([True]), torch.ones(1), 1.0, device_index=3)
    runtime = device.runtime()
    assert (runtime.emulator_last_device(), runtime.emulator_last_stream()) == (3, 0x1230)
    assert runtime.emulator_current_device() == 0


def test_launcher_checks_dtypes_and_sizes():
    kernel, mask = sample("row_sums", dtype="bfloat16"), torch.tensor([True])
    x = torch.ones(2, 1, dtype=torch.bfloat16)
    with pytest.raises(TypeError, match="bfloat16"):
        kernel(x.half(), mask, x.new_empty(2), 1.0)
    with pytest.raises(ValueError, match="shape"):
        kernel(x, mask, x.new_empty(3), 1.0)


def test_finds_a_misaligned_vector():
    x, seed = torch.zeros(129)[1:].view(1, 1, 128), torch.zeros(1, dtype=torch.int64)
    with pytest.raises(device.Fault, match="misaligned"):
        sample("dropped_weights")(x, torch.empty(1, 1, 128), seed, 0, 1.0)


def test_refuses_what_it_cannot_translate():
    with pytest.raises(NotImplementedError, match="__shared__"):
        compiler.translate("__shared__ float tile[4][4];")
