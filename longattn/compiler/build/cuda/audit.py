"""What must be true of a CUDA kernel for a build to succeed. No GPU is needed to check it."""

import re
import sys
import tempfile
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from pathlib import Path

from longattn._spec.generations import GENERATIONS, architecture_of
from longattn.compiler import pins
from longattn.compiler.build.cuda import nvcc
from longattn.compiler.build.errors import BuildError, run_tool

#: These must use tensor cores. Kernels named *float32* must not, as that would mean TF32.
TENSOR_CORE_KERNELS = "tiled_[fb]*ward*float16*"
_EXACT_KERNELS = "*float32*"


def check_kernel(name: str, code: bytes, toolkit: nvcc.Toolkit, tiled_by_hand: bool = True) -> None:
    """Raise if one kernel's object spills, or is wrong in its use of tensor cores.

    Tiles are chosen for the pinned nvcc and the default architectures. With a user's own toolkit,
    an extra architecture or a kernel that a schedule tiled, a spill is a warning: it costs only
    speed, and they may have no way to mend it.
    """
    problems, generation = [], GENERATIONS.get(architecture_of(name))
    chosen = tiled_by_hand and toolkit.version == pins.NVCC["nvidia-cuda-nvcc"]
    for target, spill in _spills(code, toolkit):
        if chosen and (generation or int(target.strip("sm_")) in nvcc.ARCHITECTURES):
            problems.append(spill)
        else:
            print(f"warning: {spill}", file=sys.stderr)
    if fnmatchcase(name, TENSOR_CORE_KERNELS):
        product = generation.product if generation else "HMMA"
        problems += [
            f"{name} has no {product} instruction for {target}, so it uses no tensor core"
            for target, text in sections(dump("-sass", code, toolkit), "elf")
            if product not in text
        ]
    elif fnmatchcase(name, _EXACT_KERNELS) and "mma." in dump("-ptx", code, toolkit):
        problems.append(f"{name} uses tensor cores, which round float32")
    refuse(problems, "Change the kernel's generator or its tile.")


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


def sections(text: str, kind: str) -> Iterator[tuple[str, str]]:
    """Split cuobjdump's output into (architecture, text) for each piece of "elf" or "ptx" code."""
    for section in re.split(r"^Fatbin ", text, flags=re.MULTILINE):
        if match := re.match(rf"{kind} code:\n=+\narch = (sm_\d+a?)", section):
            yield match[1], section


def _spills(code: bytes, toolkit: nvcc.Toolkit) -> Iterator[tuple[str, str]]:
    usage = re.compile(r"Function (\w+):\s+REG:\d+ STACK:(\d+) SHARED:\d+ LOCAL:(\d+)")
    for target, text in sections(dump("-res-usage", code, toolkit), "elf"):
        if not (functions := usage.findall(text)):
            yield target, f"cuobjdump's report of the registers for {target} cannot be read"
        for function, stack, local in functions:
            if size := int(stack) + int(local):
                yield target, f"{function} spills {size} bytes to local memory on {target}"


def refuse(problems: Iterable[str], remedy: str) -> None:
    """Raise if there is any problem."""
    if listing := "".join(f"\n  {problem}" for problem in problems):
        raise BuildError(f"The CUDA code fails its audit:{listing}\n{remedy}")
