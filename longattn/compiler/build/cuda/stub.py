"""A stub libcuda, generated from the toolkit's header. NVIDIA's wheels come without one."""

import re
from pathlib import Path

from longattn.compiler.build import zig
from longattn.compiler.build.cuda.nvcc import MACHINE, Toolkit

NAME = "libcuda.so.1"
STUB_ERROR = 34  # CUDA_ERROR_STUB_LIBRARY


def write(folder: Path, toolkit: Toolkit, cache_folder: Path) -> Path:
    """Build a driver in `folder` whose every function says that it is a stub."""
    header = toolkit.find("include", "cuda.h")
    zig.cc(["-E", "-x", "c", str(header), "-o", "cuda.i"], MACHINE, folder, cache_folder)
    names = set(re.findall(r"\bCUresult\s+(cu\w+)\s*\(", (folder / "cuda.i").read_text()))
    definitions = [f"int {name}(void) {{ return {STUB_ERROR}; }}\n" for name in sorted(names)]
    (folder / "stub.c").write_text("".join(definitions))
    flags = ["-O2", "-s", "-shared", "-fPIC", f"-Wl,-soname,{NAME}"]
    zig.cc([*flags, "stub.c", "-o", NAME], MACHINE, folder, cache_folder)
    return folder / NAME
