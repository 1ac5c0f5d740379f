"""What a wheel or a source archive says of itself: pyproject.toml's table, and the licences."""

import importlib.metadata
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from longattn._version import __version__
from longattn.compiler import pins
from longattn.compiler.build.errors import BuildError
from longattn.compiler.build.sources import PACKAGE

if TYPE_CHECKING:
    from pyproject_metadata import StandardMetadata

CUDA_LICENSE_FILE = "LICENSE.cuda-runtime"
_CUDA_LICENSE = "LicenseRef-NVIDIA-Proprietary"  # As NVIDIA's own wheels name it.
_PROJECT_FILES = ("pyproject.toml", "README.md", "LICENSE")


def project_files() -> dict[str, bytes]:
    root = PACKAGE.parent
    if missing := [name for name in _PROJECT_FILES if not (root / name).is_file()]:
        raise BuildError(f"A wheel is built from a checkout, and {root} has no {missing[0]}.")
    return {name: (root / name).read_bytes() for name in _PROJECT_FILES}


def for_wheel(cuda: bool) -> dict[str, bytes]:
    """Return the files for .dist-info. A CUDA library embeds NVIDIA's runtime, under its terms."""
    licenses, project = {"LICENSE": project_files()["LICENSE"]}, _project()
    if cuda:
        licenses[CUDA_LICENSE_FILE] = cuda_license()
        project.license = f"{project.license} AND {_CUDA_LICENSE}"
    project.license_files = [Path(name) for name in licenses]
    texts = {f"licenses/{name}": text for name, text in licenses.items()}
    return {"METADATA": bytes(project.as_rfc822()), **texts}


def for_sdist() -> dict[str, bytes]:
    files, project = project_files(), _project()
    project.dynamic_metadata = ["License-Expression", "License-File"]
    return files | {"PKG-INFO": bytes(project.as_rfc822())}


def cuda_license() -> bytes:
    pins.check(pins.CUDA_RUNTIME)
    (name,) = pins.CUDA_RUNTIME
    text = importlib.metadata.distribution(name).read_text("licenses/License.txt")
    assert text is not None
    return text.encode()


def _project() -> "StandardMetadata":
    pins.check(pins.METADATA)  # pip imports this module to ask for them.
    from packaging.version import Version
    from pyproject_metadata import StandardMetadata

    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    table = tomllib.loads(project_files()["pyproject.toml"].decode())
    project = StandardMetadata.from_pyproject(table, PACKAGE.parent, allow_extra_keys=False)
    project.version = Version(__version__)
    return project
