"""Built for the other kind of processor, and run under qemu, the engine gives the same results."""

import ctypes
import json
import lzma
import platform
import struct
import subprocess
from pathlib import Path

import torch
from support import qemu

from longattn.compiler import simulator
from longattn.compiler.build import zig
from longattn.compiler.build.cache import Cache
from longattn.compiler.simulator import engine

FOREIGN = {"x86_64": "aarch64", "aarch64": "x86_64"}[platform.machine()]
LENGTH, SIZE = 100, 64
#: Reads a request and the arrays that it points to, runs it, and writes the tensors and the counts.
DRIVER = """
#include <dlfcn.h>
#include "machine.h"

static char* read_array(size_t* bytes) {
  fread(bytes, sizeof *bytes, 1, stdin);
  char* data = static_cast<char*>(aligned_alloc(64, (*bytes | 63) + 1));
  fread(data, 1, *bytes, stdin);
  return data;
}

int main() {
  size_t bytes;
  launch = *reinterpret_cast<Launch*>(read_array(&bytes));
  launch.code = reinterpret_cast<u32*>(read_array(&bytes));
  launch.constants = reinterpret_cast<u32*>(read_array(&bytes));
  launch.shared_arrays = reinterpret_cast<u32*>(read_array(&bytes));
  char* parameters = read_array(&bytes);
  char* tensors = read_array(&bytes);
  for (int i = 0; i < 4; ++i) reinterpret_cast<char**>(parameters)[i] = tensors + i * bytes / 4;
  auto* cells = static_cast<Region::Cell*>(calloc(bytes, sizeof(Region::Cell)));
  const Region region{u64(tensors), bytes, cells, nullptr, 1, 0};
  launch.parameters = parameters, launch.regions = &region, launch.region_count = 1;
  reinterpret_cast<void (*)(Launch*)>(dlsym(dlopen("./engine.so", RTLD_NOW), "simulate"))(&launch);
  fwrite(&launch.counts, sizeof launch.counts, 1, stdout), fwrite(tensors, 1, bytes, stdout);
  return fputs(launch.failure, stderr), *launch.failure;
}
"""


def test_the_other_processor_agrees(tmp_path, monkeypatch):
    stored = (Path(__file__).parent / "data/triton.json.xz").read_bytes()
    kernel = json.loads(lzma.decompress(stored))["mma_float16"]
    module, arrays = simulator.Module(kernel["ptx"]), []
    tensors = torch.randn(4, LENGTH, SIZE, generator=torch.Generator().manual_seed(0)).half()

    def record(request, run=module.engine.run):
        program = module.program("window")
        shared = ctypes.string_at(request.shared_arrays, 8 * request.shared_array_count)
        parameters = ctypes.string_at(request.parameters, request.parameter_bytes)
        arrays.extend(map(bytes, (request, program.code, program.constants, shared, parameters)))
        arrays.append(tensors.numpy().tobytes())
        run(request)

    monkeypatch.setattr(module.engine, "run", record)
    parameters = [struct.pack("P", x.data_ptr()) for x in tensors]
    parameters += map(struct.pack, "iifPP", (LENGTH, 30, 0.2, 0, 0))
    call = simulator.Call(module, {0: simulator.View.of(tensors)})
    here = call.launch("window", [1], [128], parameters, kernel["shared"])

    files = engine.sources(module.engine.forms)
    (tmp_path / "engine.so").write_bytes(engine.build(files, FOREIGN))
    for name, text in (files | {"driver.cc": DRIVER}).items():
        (tmp_path / name).write_text(text)
    flags = ["-std=c++20", "-O1", "-nostdinc++", "-fno-exceptions"]
    zig.cc([*flags, "-c", "driver.cc", "-o", "driver.o"], FOREIGN, tmp_path, Cache.default().folder)
    zig.cc(["-O1", "driver.o", "-ldl", "-o", "driver"], FOREIGN, tmp_path, Cache.default().folder)
    request = b"".join(struct.pack("Q", len(array)) + array for array in arrays)
    command = [*qemu._qemu(FOREIGN), "./driver"]
    child = subprocess.run(command, input=request, cwd=tmp_path, capture_output=True)

    assert child.returncode == 0, child.stderr
    assert struct.unpack_from("2Q", child.stdout) == (here.instructions, here.products)
    there = torch.frombuffer(bytearray(child.stdout[48:]), dtype=torch.float16).view_as(tensors)
    torch.testing.assert_close(there, tensors)
