"""Links CUDA kernels into one library, and audits it. No kernel's object depends on this."""

import json
import os
import re
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from longattn._spec.generations import architecture_of
from longattn.compiler.build import audit, zig
from longattn.compiler.build.cuda import nvcc, stub, trial_call
from longattn.compiler.build.cuda.audit import dump, refuse, sections
from longattn.compiler.build.errors import BuildError, run_tool

#: The CUDA runtime inside leaves handlers that run when the process ends.
_KEEP_LOADED = "-Wl,-z,nodelete"
_RUNTIME = "libcudart_static.a"
#: The one export besides the kernels, its source, and the runtime's functions that it takes over.
REDIRECT, REDIRECT_SOURCE = "longattn_redirect_cuda", Path(__file__).with_name("redirect.c")
_REDIRECTED = (
    "cudaGetDevice cudaSetDevice cudaGetLastError cudaGetErrorString cudaFuncSetAttribute "
    "cudaLaunchKernelExC __cudaRegisterFunction"
)
_REACHED_THE_STUB = "CUDA driver is a stub library"


def link(objects: Mapping[str, bytes], cuda: nvcc.Setup, cache_folder: Path) -> bytes:
    """Link objects, by kernel name, into one library that holds its own CUDA runtime."""
    files = {"redirect.c": REDIRECT_SOURCE.read_bytes()}
    files |= {f"{index}.o": objects[kernel] for index, kernel in enumerate(sorted(objects))}
    files[_RUNTIME] = cuda.toolkit.find("lib", _RUNTIME).read_bytes()
    flags = ["-O2", _KEEP_LOADED, *(f"-Wl,--wrap={name}" for name in _REDIRECTED.split())]
    return zig.link(files, ["__tvm_ffi_*", REDIRECT], flags, nvcc.MACHINE, cache_folder)


def check_library(
    library: bytes, kernels: Sequence[str], cuda: nvcc.Setup, cache_folder: Path
) -> None:
    """Raise unless all device code is there, and the library needs a driver and little else."""
    refuse(_missing_code(library, kernels, cuda), "Check the -gencode flags in nvcc.py.")
    exports = [*map(audit.symbol_of, kernels), REDIRECT]
    audit.check_library("cuda", library, nvcc.MACHINE, exports)
    refuse(_stub_problems(library, kernels, cuda.toolkit, cache_folder), "Check the link flags.")


def _missing_code(library: bytes, kernels: Sequence[str], cuda: nvcc.Setup) -> Iterator[str]:
    found = {
        (target, function)
        for target, text in sections(dump("-res-usage", library, cuda.toolkit), "elf")
        for function in re.findall(r"Function (\w+):", text)
    } | {
        (target.replace("sm_", "compute_"), function)
        for target, text in sections(dump("-ptx", library, cuda.toolkit), "ptx")
        for function in re.findall(r"\.entry (\w+)", text)
    }
    for kernel in kernels:
        wanted = cuda.code_names(architecture_of(kernel))
        if missing := [name for name in wanted if (name, f"{kernel}_kernel") not in found]:
            yield f"{kernel} has no device code for {', '.join(missing)}"


def _stub_problems(
    library: bytes, kernels: Sequence[str], toolkit: nvcc.Toolkit, cache_folder: Path
) -> Iterator[str]:
    with tempfile.TemporaryDirectory(prefix="longattn-") as name:
        folder = Path(name)
        stub.write(folder, toolkit, cache_folder)
        (folder / "kernels.so").write_bytes(library)
        search = os.pathsep.join(filter(None, [".", os.environ.get("LD_LIBRARY_PATH")]))
        # The arguments point nowhere, so no real device may be in reach, whatever is preloaded.
        environment = {**os.environ, "LD_LIBRARY_PATH": search, "CUDA_VISIBLE_DEVICES": ""}
        # As a copy, so that its neighbours do not shadow other modules.
        (folder / "trial_call.py").write_bytes(Path(trial_call.__file__).read_bytes())
        command = [sys.executable, "trial_call.py", "./kernels.so", *kernels]
        try:
            outcomes = json.loads(run_tool(command, folder, environment))
        except BuildError as error:
            yield f"the library does not load against the stub driver: {error}"
            return
    for kernel, outcome in outcomes.items():
        if _REACHED_THE_STUB not in outcome:
            yield f"a call of {kernel} did not reach the driver: {outcome}"
