"""One archive from which the GPU stage runs, on a machine with torch and no network."""

import platform
import re
import tarfile
import tempfile
from pathlib import Path

from devtasks import host
from devtasks.pip import Python
from devtasks.requirements import Requirements

NAME = "longattn-gpu"
COMMAND = f"{NAME}/scripts/gpu-stage"
#: What a machine with a CUDA build of torch may lack, or have too old. docker/test.txt has
#: their versions.
_PACKAGES = ("apache-tvm-ffi", "hypothesis", "pytest", "pytest-xdist", "transformers")
_FROM_CHECKOUT = ("scripts", "tests", "pyproject.toml")


def check_version(python: str) -> None:
    if not re.fullmatch(r"3\.[0-9]+", python):
        raise host.TaskError(f"--python takes a version such as 3.12, got {python!r}.")


def write(wheel: Path, python: str, folder: Path) -> Path:
    """Pack a wheel, the tests, and their packages for a version of Python on this processor."""
    lines = Requirements.read("test.txt").lines()
    wanted = Requirements("\n".join(x for x in lines if re.split(r"[^\w-]", x)[0] in _PACKAGES))
    target = Python(image_machine=platform.machine(), image_version=python)
    folder.mkdir(parents=True, exist_ok=True)
    with host.step("pack the GPU stage"), tempfile.TemporaryDirectory(dir=folder) as name:
        packages, draft = Path(name, "packages"), Path(name, "draft")
        wanted.pip(target, target.download(packages))
        for numpy in packages.glob("numpy-*"):  # The machine's own suits its torch.
            numpy.unlink()
        with tarfile.open(draft, "w:gz", compresslevel=1) as archive:
            archive.add(wheel, f"{NAME}/{wheel.name}")
            archive.add(packages, f"{NAME}/packages")
            for part in _FROM_CHECKOUT:
                archive.add(host.ROOT / part, f"{NAME}/{part}", filter=_without_bytecode)
        return draft.replace(folder / f"{NAME}.tar.gz")


def _without_bytecode(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
    return None if member.name.endswith("__pycache__") else member
