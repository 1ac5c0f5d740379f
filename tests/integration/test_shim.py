"""The thread shim, driven by a kernel written in C that records how it was run."""

import ctypes
import platform
import resource
import threading
from pathlib import Path

import pytest
import torch

from longattn.compiler.build import zig
from longattn.compiler.build.cache import Cache
from longattn.compiler.build.cpu.link import SHIM
from longattn.runtime import _loader

DRIVER = """
#include <unistd.h>
#include "shim.c"

static int record(int index, Slicing *slicing, void *runs) {
  ((uint64_t *)runs)[index] += (uint64_t)pthread_self();
  usleep(2000);
  return 0;
}
static int fail(int index, Slicing *slicing, void *unused) { return index == slicing->count - 1; }

int run(uint64_t *runs) { return launch(runs ? record : fail, runs, 0); }
void *take(uint64_t bytes) { return allocate(1, 0, bytes, 0, 8); }
void give(void *data) { release(1, 0, data); }
"""


@pytest.fixture(scope="module")
def shim(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shim")
    (folder / "driver.c").write_text(DRIVER)
    flags = ["-O2", "-s", "-shared", "-fPIC", f"-I{SHIM.parent}", "driver.c", "-o", "driver.so"]
    zig.cc(flags, platform.machine(), folder, Cache.default().folder)
    _loader.import_ffi()
    _loader._bind_threads(folder / "driver.so")
    library = ctypes.CDLL(str(folder / "driver.so"))
    library.take.argtypes, library.take.restype = [ctypes.c_uint64], ctypes.c_void_p
    library.give.argtypes = [ctypes.c_void_p]
    return library


@pytest.fixture(params=[1, 2, 3])
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield request.param
    torch.set_num_threads(before)


def test_every_slice_runs_once_on_as_many_threads_as_torch_has(shim, threads):
    runs = (ctypes.c_uint64 * 1000)()
    assert shim.run(runs) == 0
    slices = 1 if threads == 1 else 48 + 8 * threads
    assert all(runs[:slices]) and not any(runs[slices:])
    assert len(set(runs[:slices])) == threads
    assert threading.get_ident() in runs[:slices]


def test_a_failed_slice_fails_the_loop(shim, threads):
    assert shim.run(None) != 0


def test_scratch_is_aligned_reused_and_never_shared(shim):
    sizes = [1, 4 << 20, 100]
    blocks = [shim.take(size) for size in sizes]
    for fill, (block, size) in enumerate(zip(blocks, sizes, strict=True)):
        ctypes.memset(block, fill, size)
    for fill, (block, size) in enumerate(zip(blocks, sizes, strict=True)):
        assert block % 64 == 0 and ctypes.string_at(block, size) == bytes([fill]) * size
        shim.give(block)
    again = shim.take(4 << 20)
    assert again in blocks
    shim.give(again)
    assert shim.take(2**62) is None and shim.take(2**64 - 1) is None


def test_scratch_is_freed_when_its_thread_ends(shim):
    def mapped_bytes():
        return int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()

    before = mapped_bytes()
    for _ in range(40):
        thread = threading.Thread(target=lambda: shim.give(shim.take(2**28)))
        thread.start()
        thread.join()
    assert mapped_bytes() - before < 20 * 2**28
