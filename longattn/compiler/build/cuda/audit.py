"""What must be true of CUDA code for a build to succeed. No GPU is needed to check it."""

import json
import os
import re
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from longattn.compiler import pins
from longattn.compiler.build import audit
from longattn.compiler.build.cuda import nvcc, stub, trial_call
from longattn.compiler.build.errors import BuildError, run_tool

#: These must use tensor cores. Kernels named *float32* must not, as that would mean TF32.
TENSOR_CORE_KERNELS = "tiled_[fb]*ward*float16*"
_EXACT_KERNELS = "*float32*"
_REACHED_THE_STUB = "CUDA driver is a stub library"


def check_kernel(name: str, code: bytes, toolkit: nvcc.Toolkit) -> None:
    """Raise if one kernel's object spills, or is wrong in its use of tensor cores.

    Tiles are chosen for the pinned nvcc and the default architectures. With a user's own toolkit
    or an extra architecture, a spill is a warning: it costs only speed, and they cannot mend it.
    """
    problems = []
    chosen = toolkit.version == pins.NVCC["nvidia-cuda-nvcc"]
    for target, spill in _spills(code, toolkit):
        if chosen and int(target.removeprefix("sm_")) in nvcc.ARCHITECTURES:
            problems.append(spill)
        else:
            print(f"warning: {spill}", file=sys.stderr)
    if fnmatchcase(name, TENSOR_CORE_KERNELS):
        problems += [
            f"{name} has no HMMA instruction for {target}, so it uses no tensor core"
            for target, text in _sections(dump("-sass", code, toolkit), "elf")
            if "HMMA" not in text
        ]
    elif fnmatchcase(name, _EXACT_KERNELS) and "mma." in dump("-ptx", code, toolkit):
        problems.append(f"{name} uses tensor cores, which round float32")
    _raise(problems, "Change the kernel's generator or its tile.")


def check_library(
    library: bytes, kernels: Sequence[str], cuda: nvcc.Setup, cache_folder: Path
) -> None:
    """Raise unless all device code is there, and the library needs a driver and little else."""
    _raise(_missing_code(library, kernels, cuda), "Check the -gencode flags in nvcc.py.")
    exports = [audit.symbol_of(kernel) for kernel in kernels]
    audit.check_library("cuda", library, cuda.machine, exports)
    _raise(_stub_problems(library, kernels, cuda.toolkit, cache_folder), "Check the link flags.")


def dump(option: str, code: bytes, toolkit: nvcc.Toolkit) -> str:
    """Run cuobjdump on an object or a library."""
    environment = {"NVDISASM_PATH": str(toolkit.program("nvdisasm").parent)}
    with tempfile.TemporaryDirectory(prefix="longattn-") as folder:
        Path(folder, "code").write_bytes(code)
        command = [str(toolkit.program("cuobjdump")), option, "code"]
        try:
            return run_tool(command, Path(folder), {**environment, "TMPDIR": "."})
        except BuildError as error:
            if "does not contain device code" in str(error):
                return ""
            raise


def _sections(text: str, kind: str) -> Iterator[tuple[str, str]]:
    """Split cuobjdump's output into (architecture, text) for each piece of "elf" or "ptx" code."""
    for section in re.split(r"^Fatbin ", text, flags=re.MULTILINE):
        if match := re.match(rf"{kind} code:\n=+\narch = (sm_\d+)", section):
            yield match[1], section


def _spills(code: bytes, toolkit: nvcc.Toolkit) -> Iterator[tuple[str, str]]:
    usage = re.compile(r"Function (\w+):\s+REG:\d+ STACK:(\d+) SHARED:\d+ LOCAL:(\d+)")
    for target, text in _sections(dump("-res-usage", code, toolkit), "elf"):
        if not (functions := usage.findall(text)):
            yield target, f"cuobjdump's report of the registers for {target} cannot be read"
        for function, stack, local in functions:
            if size := int(stack) + int(local):
                yield target, f"{function} spills {size} bytes to local memory on {target}"


def _missing_code(library: bytes, kernels: Sequence[str], cuda: nvcc.Setup) -> Iterator[str]:
    found = {
        (target, function)
        for target, text in _sections(dump("-res-usage", library, cuda.toolkit), "elf")
        for function in re.findall(r"Function (\w+):", text)
    } | {
        (target.replace("sm_", "compute_"), function)
        for target, text in _sections(dump("-ptx", library, cuda.toolkit), "ptx")
        for function in re.findall(r"\.entry (\w+)", text)
    }
    for kernel in kernels:
        if missing := [name for name in cuda.code_names if (name, f"{kernel}_kernel") not in found]:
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


def _raise(problems: Iterable[str], remedy: str) -> None:
    if listing := "".join(f"\n  {problem}" for problem in problems):
        raise BuildError(f"The CUDA code fails its audit:{listing}\n{remedy}")
