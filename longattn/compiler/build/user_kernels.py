"""Reads a file of a user's own kernels. docs/own-kernels.md describes it."""

import contextlib
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from longattn._spec import user_files
from longattn._spec.kernel import Kernel
from longattn._spec.targets import CUDA
from longattn.compiler.build import mistakes, sources
from longattn.compiler.build.errors import BuildError
from longattn.compiler.build.targets import Target
from longattn.compiler.build.workers import Job, UserFile


def jobs(path: Path, targets: Sequence[Target]) -> list[Job]:
    """Return the file's kernels, for each target that it can generate."""
    if not path.is_file():
        raise BuildError(f"There is no kernel file {path}.")
    if path.suffix != ".py":
        raise BuildError(f"A kernel file is Python, named like my_kernel.py, got {path.name}.")
    path = path.resolve()
    mistakes.guard_tvm()
    try:
        with contextlib.redirect_stdout(sys.stderr):  # Standard output may be a listing.
            names = user_files.load(path)
            _check_parameters(path, names.get("TILE", {}), names.get("SPACE", {}))
            ordinary = callable(names.get("kernels"))
            return (_of_functions if ordinary else _of_generators)(path, names, targets)
    except BuildError:
        raise
    except (Exception, SystemExit) as error:
        raise BuildError(
            mistakes.explain(error) if user_files.line_of(error) else f"{path}: {error}"
        ) from None


def _of_functions(path: Path, names: Mapping[str, Any], targets: Sequence[Target]) -> list[Job]:
    """Return the kernels of `kernels()`. An edit rebuilds those whose functions it changes."""
    from longattn.compiler.build.primfunc.files import KernelFile

    tile, space = names.get("TILE", {}), names.get("SPACE", {})
    if tile and "schedule" not in names:
        raise BuildError(f"{path}: TILE holds the parameters of `schedule`. Define that too.")
    described = KernelFile(path, names).describe()
    file = UserFile(path, sources.neighbours(path) if "schedule" in names else None)
    kernels = [
        Kernel(name, sources.OF_FUNCTIONS, {"_digest": digest}, tile, space, interface)
        for name, (interface, digest) in described.items()
    ]
    return [Job(target, kernel, file) for target in targets for kernel in kernels]


def _of_generators(path: Path, names: Mapping[str, Any], targets: Sequence[Target]) -> list[Job]:
    """Return the one kernel of `generate` and `generate_cuda`, named after the file."""
    if not re.fullmatch(r"[A-Za-z_]\w*", path.stem, re.ASCII):
        raise BuildError(
            f"A kernel is named after its file, so that must be like my_kernel.py, got {path.name}."
        )
    generators = [(each, "generate_cuda" if each.name == CUDA else "generate") for each in targets]
    if not any(callable(names.get(function)) for _, function in generators):
        wanted = " or ".join([*sorted({function for _, function in generators}), "kernels"])
        raise BuildError(f"{path} must define the function {wanted}. See docs/own-kernels.md.")
    tile, space = names.get("TILE", {}), names.get("SPACE", {})
    file = UserFile(path, sources.neighbours(path))
    return [
        Job(target, Kernel(path.stem, f"{path}:{function}", {}, tile, space, interface={}), file)
        for target, function in generators
        if function in names
    ]


def _check_parameters(path: Path, tile: Any, space: Any) -> None:
    if not isinstance(tile, Mapping) or not all(type(v) in (int, str) for v in tile.values()):
        raise BuildError(f"{path}: TILE must map names to whole numbers or text, got {tile!r}.")
    if not isinstance(space, Mapping) or not all(
        name in tile
        and isinstance(values, list | tuple | range)
        and all(type(value) is type(tile[name]) for value in values)
        for name, values in space.items()
    ):
        raise BuildError(f"{path}: SPACE must map names in TILE to lists of values, got {space!r}.")
