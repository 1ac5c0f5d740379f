"""Reads the file of a user's own kernel. docs/tuning.md describes it."""

import contextlib
import re
import runpy
import sys
import traceback
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from longattn._spec.kernel import Kernel
from longattn._spec.targets import CUDA
from longattn.compiler.build.errors import BuildError
from longattn.compiler.build.targets import Target
from longattn.compiler.build.workers import Job


def jobs(path: Path, targets: Sequence[Target]) -> list[Job]:
    """Return the file's kernel, named after the file, for each target that it can generate."""
    if not re.fullmatch(r"[A-Za-z_]\w*\.py", path.name, re.ASCII):
        raise BuildError(
            f"A kernel is named after its file, so that must be like my_kernel.py, got {path.name}."
        )
    names = _load(path)
    tile, space = names.get("TILE", {}), names.get("SPACE", {})
    _check_parameters(path, tile, space)
    generators = [(target, _generator(target)) for target in targets]
    if not any(callable(names.get(function)) for _, function in generators):
        wanted = " or ".join(sorted({function for _, function in generators}))
        raise BuildError(f"{path} must define the function {wanted}. See docs/tuning.md.")
    return [
        Job(target, Kernel(path.stem, f"{path.resolve()}:{function}", tile=tile, space=space))
        for target, function in generators
        if function in names
    ]


def _generator(target: Target) -> str:
    return "generate_cuda" if target.name == CUDA else "generate"


def _load(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise BuildError(f"There is no kernel file {path}.")
    try:
        with contextlib.redirect_stdout(sys.stderr):  # Standard output may be a listing.
            return runpy.run_path(str(path))
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f", line {frame.lineno}" for frame in frames if frame.filename == str(path)]
        hint = " The build has no torch: import it inside the functions that use it."
        raise BuildError(
            f"{path}{''.join(lines[-1:])}: {type(error).__name__}: {error}."
            + (hint if isinstance(error, ImportError) and error.name == "torch" else "")
        ) from None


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
