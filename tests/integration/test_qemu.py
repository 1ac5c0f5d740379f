"""CPU libraries under qemu-user, launched by the real Python code and compared with the oracle.

This covers the other architecture, and shows that no library needs more than its target promises.
"""

import contextlib
import functools
import platform
import signal
from unittest import mock

import pytest
from support import qemu, workloads
from support.children import run_python
from support.sweep import each_workload

from longattn._spec.targets import CPU_TARGETS, PACKED
from longattn.ops._backends.cpu import tiled
from longattn.runtime import _loader

TARGETS = {target.name: target for target in CPU_TARGETS}


@pytest.fixture(scope="module")
def library_of(tmp_path_factory):
    """This machine's libraries are the ones that were built for it. The others are built here."""

    @functools.cache
    def find(name):
        folder = _loader.kernel_folder()
        if TARGETS[name].machine != platform.machine():
            folder = tmp_path_factory.mktemp(name)
            options = "--target", name, "--output", folder
            run_python("-m", "longattn.compiler", "kernels", *options)
        library = _loader.find_library(_loader.read_manifest(folder), name)
        assert library, f"{folder} has no library for {name}."
        return folder / library.file, set(library.kernels)

    return find


@pytest.fixture(scope="module")
def emulate(tmp_path_factory, library_of):
    @functools.cache
    def driver(machine):
        return qemu.build_driver(machine, tmp_path_factory.mktemp(machine))

    @contextlib.contextmanager
    def start(name, processor, extended=False):
        machine = TARGETS[name].machine
        with (
            mock.patch.object(tiled, "has_extension", lambda: extended),
            qemu.emulated(machine, processor, driver(machine), library_of(name)[0]) as launched,
        ):
            yield launched

    return start


@pytest.mark.parametrize("name", qemu.PROCESSORS)
def test_a_library_is_right_on_the_least_processor_of_its_target(name, emulate, library_of):
    with emulate(name, qemu.PROCESSORS[name]) as launched:
        for workload in each_workload(12, longest=70):
            workload.check()
    assert launched == {kernel for kernel in library_of(name)[1] if not kernel.endswith(PACKED)}


def test_the_products_of_arm_for_bfloat16(emulate):
    """qemu has no AVX-512, whose own are tested wherever a processor has them."""
    with emulate("neon", "max", extended=True) as launched:
        for family in "window", "blocks", "ranges":
            for seed in range(2, 12, 3):
                workloads.make(family, seed, longest=70).check()
    assert {f"tiled_{step}_bfloat16{PACKED}" for step in ("forward", "backward")} <= launched


def test_the_baseline_processor_refuses_newer_instructions(emulate):
    with pytest.raises(qemu.CrashError) as crash, emulate("avx2", qemu.PROCESSORS["sse2"]):
        workloads.make("window", 0, longest=70).run()
    assert crash.value.returncode == -signal.SIGILL
