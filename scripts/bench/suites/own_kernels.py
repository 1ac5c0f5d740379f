"""The example project's TE kernels, with no schedule, beside longattn's own."""

import functools
import importlib
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
from harness import Figure, cost, race

from longattn.compat.longformer import diagonaled_mm
from longattn.runtime import _loader

EXAMPLE = Path(__file__).parents[3] / "examples" / "own_kernels"
WINDOW = 128


def run(quick: bool) -> Iterator[Figure]:
    length, heads = (256, 2) if quick else (2048, 12)
    with tempfile.TemporaryDirectory(prefix="longattn-") as folder:
        shutil.copytree(EXAMPLE / "myops", f"{folder}/myops", ignore=shutil.ignore_patterns("_k*"))
        flags = [f"--kernel={EXAMPLE / 'banded.py'}", "--only=band_s*", "--output=myops/_kernels"]
        flags += [f"--target={_loader.load(_loader.kernel_folder()).library.target}"]
        build = [sys.executable, "-m", "longattn.compiler", "package", *flags]
        subprocess.run(build, cwd=folder, check=True, stdout=subprocess.DEVNULL)
        sys.path.insert(0, folder)
        products = {"TE": importlib.import_module("myops").diagonaled_mm, "ours": diagonaled_mm}
        for name, last in (("scores", 64), ("sums", 2 * WINDOW + 1)):
            x, y = (torch.randn(1, length, heads, size) for size in (last, 64))
            arguments = x, y, WINDOW, 1, name == "sums"
            times = race({key: functools.partial(f, *arguments) for key, f in products.items()})
            case = f"Banded {name} in TE with no schedule, against longattn's kernel"
            yield cost(case, times["TE"], times["ours"], at_most=2.5)
