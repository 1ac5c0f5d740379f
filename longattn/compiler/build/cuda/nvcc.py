"""Compile translation units with nvcc.

The host compiler is the pinned Zig's, aimed at glibc 2.28. No system compiler or header takes
part, so the bytes depend on the locks alone.
"""

import importlib.util
import platform
import re
import shlex
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from longattn.compiler import pins
from longattn.compiler.build import zig
from longattn.compiler.build.errors import BuildError, run_tool

#: Every library has machine code for these, and PTX for the first, which serves any newer card.
ARCHITECTURES = (80, 90)
MACHINE = platform.machine()  # The audit loads the library, so it is for no other.

_COMPILE = (
    "-std=c++17",
    "-O3",
    "-allow-unsupported-compiler",  # nvcc knows no Clang as new as Zig's.
    "-Wno-deprecated-gpu-targets",
    "-diag-suppress=174,177,550",  # Unused variables and statements in generated code.
    "-Xfatbin=-compress-all",
    "-Xcompiler=-fPIC,-fvisibility=hidden,-fno-exceptions,-fno-threadsafe-statics,-g0,-w,-O1",
    "-Xcompiler=-U_GNU_SOURCE",  # With it, new glibc headers declare an rsqrt that clashes.
    "-Istandard",
    "-Iffi",
)

# CUDA's headers include these four from the C++ library, and declare overloads in terms of them.
# Generated code uses none of that, and nvcc cannot parse the libc++ that Zig ships.
_MATHS = (
    "abs fabs ceil floor sqrt pow log log10 fmod modf exp frexp ldexp "
    "asin sin sinh acos cos cosh atan atan2 tan tanh"
)
_STANDARD_HEADERS = {
    "new": "#include <stddef.h>\n"
    "namespace std { using ::size_t; enum class align_val_t : size_t; }",
    "cstdlib": "#include <stdlib.h>",
    "utility": "namespace std { template <class T> T&& forward(T& x) { return (T&&)x; } }",
    "cmath": "#include <math.h>\n#include <stdlib.h>\n"
    f"namespace std {{ {' '.join(f'using ::{name};' for name in _MATHS.split())} }}\n"
    "namespace __gnu_cxx { template <class T, class U> struct __promote_2; }",
}


@dataclass(frozen=True)
class Toolkit:
    """A CUDA toolkit: the folder that holds bin/nvcc, and nvcc's version."""

    root: Path
    version: str

    def program(self, name: str) -> Path:
        """Find a program in this toolkit, or else in NVIDIA's wheels."""
        for root in (self.root, *_wheel_roots()):
            if (root / "bin" / name).is_file():
                return root / "bin" / name
        raise BuildError(
            f"The build needs {name}, and {self.root / 'bin'} has none. "
            f"Install it there, or run `pip install nvidia-cuda-{name}`."
        )

    def find(self, kind: str, name: str) -> Path:
        """Find a file of the "lib" or "include" kind, wherever this toolkit's packager put it."""
        for folder in (kind, f"{kind}64", f"targets/*/{kind}", f"{kind}/*-linux-gnu"):
            for path in sorted(self.root.glob(f"{folder}/{name}")):
                return path
        raise BuildError(
            f"The build needs {name}, and {self.root} has none. "
            "Install that toolkit's runtime development files."
        )


@dataclass(frozen=True)
class Setup:
    """A toolkit, and the architectures to make machine code for."""

    toolkit: Toolkit
    targets: tuple[int, ...] = ARCHITECTURES

    def code_names(self, only: str = "") -> list[str]:
        """The machine code for each target, or for `only` one architecture, then the PTX."""
        if only:
            return [only, only.replace("sm", "compute")]
        return [*(f"sm_{target}" for target in self.targets), f"compute_{ARCHITECTURES[0]}"]


def find_toolkit(root: Path | None = None) -> Toolkit:
    """Return the user's toolkit at `root`, CUDA 12 or later, or else the pinned wheels."""
    if root is None:
        pins.check(pins.NVCC)
        wheels = next(folder for folder in _wheel_roots() if (folder / "bin" / "nvcc").is_file())
        return Toolkit(wheels, pins.NVCC["nvidia-cuda-nvcc"])
    nvcc = root.absolute() / "bin" / "nvcc"
    if not nvcc.is_file():
        raise BuildError(
            f"A CUDA toolkit is a folder that holds bin/nvcc, and {root} does not. "
            "Name one such as /usr/local/cuda-12.8, or none for the pinned toolkit."
        )
    match = re.search(r"\bV((\d+)\.\d+\.\d+)", run_tool([nvcc, "--version"]))
    if not match or int(match[2]) < 12:
        found = match[1] if match else "an unknown version"
        raise BuildError(f"The kernels need CUDA 12 or later, got {found} in {root}.")
    return Toolkit(root.absolute(), match[1])


def architectures(extra: Iterable[str | int] = ()) -> tuple[int, ...]:
    """Return the default architectures and `extra` ones, given as "sm_89", "8.9" or 89."""
    numbers = set(ARCHITECTURES)
    for name in extra:
        match = re.fullmatch(r"(?:sm_)?([0-9]{1,2})\.?([0-9])", str(name))
        if not match or int(match[1]) < ARCHITECTURES[0] // 10:
            raise BuildError(
                f"An architecture is sm_{ARCHITECTURES[0]} or later, got {name!r}. "
                "Write it like sm_89 or 8.9."
            )
        numbers.add(int(match[1] + match[2]))
    return tuple(sorted(numbers))


def compile_object(source: str, cuda: Setup, only: str = "") -> bytes:
    """Compile one translation unit to an ELF object, with machine code for every target."""
    # One PTX serves all targets, so the slow front end runs once.
    names = cuda.code_names(only)
    ptx, code = names[-1], ",".join(names)
    with tempfile.TemporaryDirectory(prefix="longattn-") as name:
        folder = Path(name)
        _prepare(folder)
        (folder / "kernel.cu").write_text(source)
        command = [str(cuda.toolkit.program("nvcc")), "-ccbin", "./clang++", *_COMPILE]
        command += [f"-gencode=arch={ptx},code=[{code}]", "-c", "kernel.cu", "-o", "kernel.o"]
        run_tool(command, folder, {**zig.environment(folder), "TMPDIR": "."})
        return (folder / "kernel.o").read_bytes()


def _prepare(folder: Path) -> None:
    """Lay out what nvcc needs under relative names, which keeps paths out of the object."""
    command = [str(zig.executable()), "c++", "-target", zig.triple(MACHINE)]
    compiler = folder / "clang++"
    compiler.write_text(f'#!/bin/sh\nexec {shlex.join(command)} -nostdinc++ "$@"\n')
    compiler.chmod(0o700)
    (folder / "ffi").symlink_to(_package_folders("tvm_ffi")[0] / "include")
    (folder / "standard").mkdir()
    for name, text in _STANDARD_HEADERS.items():
        (folder / "standard" / name).write_text(f"#pragma once\n{text}\n")


def _wheel_roots() -> list[Path]:
    return [folder / "cu13" for folder in _package_folders("nvidia")]


def _package_folders(name: str) -> list[Path]:
    spec = importlib.util.find_spec(name)
    return [Path(folder) for folder in spec.submodule_search_locations or ()] if spec else []
