"""The emulator finds faults that are planted in the generated source of a real kernel."""

import functools
import re
from types import SimpleNamespace

import pytest
import torch
from emulator import compiler, device, samples
from emulator.plugin import Emulation
from support import oracle

from longattn import Window
from longattn._spec.kernel import Kernel

KERNEL = "tiled_forward_bfloat16_32"


def without_barrier(index):
    def mutate(source):
        found = list(re.finditer(r"__syncthreads\(\);", source))[index]
        return source[: found.start()] + source[found.end() :]

    return mutate


def replacing(pattern, replacement):
    def mutate(source):
        changed, count = re.subn(pattern, replacement, source)
        if not count:
            pytest.fail(f"The generated source no longer has {pattern!r}.")
        return changed

    return mutate


_STORE = r"(\n *)\(\(uint4\*\)(pointer\w*)\)\[0\] ="
FAULTS = {
    "no barrier after the first tile": (without_barrier(-2), "race in shared memory"),
    "no barrier between tiles": (without_barrier(-1), "race in shared memory"),
    "no wait for the copies": (
        replacing(r"cp\.async\.wait_all", "cp.async.commit_group"),
        "cp.async",
    ),
    "no barrier within a warp": (replacing(r"__syncwarp\(\);", ""), "race in shared memory"),
    "a barrier that one warp misses": (
        replacing(r"__syncthreads\(\);", "if (threadIdx.x >= 32) __syncthreads();"),
        "divergent barrier|race",
    ),
    "a read past the last key": (
        replacing(r"\(\(int\)keys\) - 1\b", "((int)keys)"),
        "a read of no",
    ),
    "a write one row too far": (
        replacing(_STORE, r"\1((uint4*)\2)[out_stride2 / 8] ="),
        "out of bounds: a write",
    ),
    "an unwritten tile": (
        replacing(_STORE, r"\1if (blockIdx.x != 1) ((uint4*)\2)[0] ="),
        "out is off by nan",
    ),
}


def attend(monkeypatch, mutate, schedule):
    emulation = Emulation()
    emulation.install(monkeypatch)
    kernel = device.Kernel(KERNEL, mutate(compiler.translation_unit(emulation.catalogue[KERNEL])))
    emulation.loaded[KERNEL] = functools.partial(kernel, schedule=schedule)
    inputs = oracle.inputs(150, heads=1, size=32, dtype=torch.bfloat16)
    oracle.check(*inputs, Window(None, None), backward=False)


@pytest.mark.parametrize("schedule", device.SCHEDULES)
def test_the_untouched_kernel_passes(schedule, monkeypatch):
    attend(monkeypatch, lambda source: source, schedule)


@pytest.mark.parametrize("schedule", device.SCHEDULES)
@pytest.mark.parametrize("fault", FAULTS)
def test_finds_the_fault_under_every_schedule(fault, schedule, monkeypatch):
    mutate, report = FAULTS[fault]
    with pytest.raises(AssertionError, match=report):
        attend(monkeypatch, mutate, schedule)


@pytest.mark.parametrize(
    ("statement", "report"),
    [
        ("shared_ptr[2] = 0;", "out of bounds in shared memory"),
        ("variable_ptr[threadIdx.x] = 0;", "out of bounds in a register array"),
        ("variable_ptr[0] = (int)threadIdx.x * 0x7000000;", "integer overflow"),
        ("variable_ptr[0] = ((float*)x_ptr)[1];", "out of bounds: a read"),
        ("if (!threadIdx.x) out_ptr[0] = 0;", "what another block wrote"),
        ("if (threadIdx.x) __syncwarp();", "divergent warp"),
    ],
)
def test_finds_other_kinds_of_fault(statement, report):
    """The read is of a gap in a view, inside its allocation."""
    entry = Kernel("sample", f"{samples.__file__}:row_sums", {"dtype": "float32"})
    mutate = replacing(r"(?=  for \(int)", statement)
    kernel = device.Kernel(entry.name, mutate(compiler.translation_unit(entry)))
    with pytest.raises(device.Fault, match=report):
        kernel(torch.ones(2, 6)[:, ::2], torch.ones(3, dtype=torch.bool), torch.ones(2), 1.0)


def test_a_full_run_fails_if_a_kernel_was_never_launched(request):
    emulation, tests = Emulation(), request.path.parents[1]
    options = SimpleNamespace(keyword="", markexpr="", deselect=None, collectonly=False)

    def status(*arguments):
        config = SimpleNamespace(option=options, args=arguments)
        session = SimpleNamespace(config=config, exitstatus=pytest.ExitCode.OK)
        emulation.pytest_sessionfinish(session)
        return session.exitstatus

    emulation.launches.update(name for name in emulation.catalogue if name != KERNEL)
    assert status(str(tests / "attention")) == pytest.ExitCode.OK
    assert status(str(tests)) == pytest.ExitCode.TESTS_FAILED
    emulation.launches[KERNEL] += 1
    assert status(str(tests)) == pytest.ExitCode.OK
