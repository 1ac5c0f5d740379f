"""No kernel touches memory outside the tensors that it is handed.

A stray access kills the process, so each test runs this file as a child.
"""

import faulthandler
import resource
import signal
import sys

import pytest
import torch
from support import guard
from support.children import run_python
from support.sweep import each_workload
from support.targets import runnable_targets

import longattn
from longattn import runtime
from longattn._spec.targets import PACKED
from longattn.ops._backends.cpu import tiled
from longattn.runtime import _loader

SEEDS = 16


@pytest.mark.parametrize("target", runnable_targets(extensions=True))
def test_random_shapes_strides_and_indices_stay_in_bounds(target):
    child = run_python(__file__, "sweep", LONGATTN_CPU_TARGET=target, OMP_NUM_THREADS="1")
    assert child.stdout.endswith(f"Every kernel of {target} ran.\n")


@pytest.mark.parametrize("side", guard.SIDES)
def test_a_kernel_that_goes_one_element_too_far_is_caught(side):
    child = run_python(__file__, "overrun", side, check=False)
    assert child.stdout == "overhang 0\noverhang 1\n"
    assert child.returncode == -signal.SIGSEGV


@pytest.mark.parametrize(("offset", "words"), [(1, "between"), (7, "outside")])
def test_a_stray_write_within_the_page_is_caught(offset, words):
    def stray_kernel(tensor):
        tensor.as_strided((), (), tensor.storage_offset() + offset).zero_()

    with pytest.raises(AssertionError, match=words):
        guard.call_guarded(stray_kernel, [torch.ones(8)[::2]], "start")


def sweep():
    launched, extended = set(), tiled.has_extension()
    for workload in each_workload(SEEDS):
        if extended and workload.inputs[0].dtype != torch.bfloat16:
            continue
        with guard.guard_pages("end") as names:
            workload.check()
        launched |= names
        # Another thread count divides the work in another way.
        torch.set_num_threads(3)
        with guard.guard_pages("start"):
            workload.run()
        torch.set_num_threads(1)
    library = _loader.load(_loader.kernel_folder()).library
    own = {name for name in library.kernels if name.endswith(PACKED) == extended}
    assert own and own <= launched, own - launched
    print(f"Every kernel of {library.target}{'bf16' * extended} ran.")


def overrun(side):
    """A kernel whose values stick out into the guard is like one that reads past its values."""
    real, (query, key, value) = runtime.kernel, torch.randn(3, 1, 1, 20, 8)
    for overhang in (0, 1):
        print(f"overhang {overhang}", flush=True)
        moved = guard.Guarded(value, side, overhang).tensor

        def launch(name, arguments, moved=moved):
            real(name)(*(moved if each is value else each for each in arguments))

        with guard.intercepted(launch):
            longattn.attention(query, key, value, longattn.Window(2, 2))


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    faulthandler.enable()
    {"sweep": sweep, "overrun": overrun}[sys.argv[1]](*sys.argv[2:])
