"""Writes a user's kernels as an importable package, with the runtime vendored in it."""

import keyword
from collections.abc import Mapping
from pathlib import Path

from longattn._spec.manifest import MANIFEST_FILE, Manifest
from longattn._spec.needs import NEEDS
from longattn._spec.targets import CUDA
from longattn.compiler.build import driver, metadata
from longattn.compiler.build.cache import write_atomically
from longattn.compiler.build.errors import BuildError
from longattn.compiler.build.sources import PACKAGE

#: A package holds its own runtime, so this number need not follow longattn's kernels.
ABI = 1

_SPEC = ("__init__.py", "manifest.py")
_OWNER = "runtime/_owner.py"
_MARK = '"""Compiled kernels, and longattn\'s runtime (Apache-2.0). Do not edit: build again.'
_FRONT = f'''{_MARK}

`kernel(name)(*arguments)` runs one on its tensors' device. It needs torch and apache-tvm-ffi.
"""

from .runtime import LoadError, kernel

__all__ = ["LoadError", "kernel"]
'''
_OWNER_TEXT = '''"""The package that this runtime serves."""

NAME = __name__.removesuffix(".runtime._owner")
VERSION = {version!r}
ABI = {abi}
FOLDER_VARIABLE = ""
REINSTALL = f"Reinstall {{NAME}}, or build it again."
ADD_CUDA = "Build it again with --cuda."
CUDA = {cuda!r}
NEEDS = {{
{needs}}}
'''


def check_folder(folder: Path) -> None:
    """Refuse a folder that could not be imported, or that holds what a build did not write."""
    name = folder.resolve().name
    if not name.isidentifier() or keyword.iskeyword(name):
        raise BuildError(f"A package is named after its folder, like my_kernels, got {name!r}.")
    if folder.exists() and not folder.is_dir():
        raise BuildError(f"{folder} is a file. Name a folder for the package.")
    front = folder / "__init__.py"
    ours = front.is_file() and front.read_bytes().startswith(_MARK.encode())
    if not ours and (others := sorted(folder.glob("[!._]*")) + list(folder.glob("*.py"))):
        raise BuildError(
            f"{folder} holds {others[0].name}, and is no package of kernels. A build would write "
            f"over its files: name a new folder, such as {folder / 'compiled'}."
        )


def write(kernels: Mapping[str, bytes], folder: Path) -> None:
    """Write the package of these libraries and their manifest, in place of an earlier one."""
    manifest = Manifest.from_json(kernels[MANIFEST_FILE].decode())
    copied = [*(PACKAGE / "runtime").glob("*.py"), *(PACKAGE / "_spec" / each for each in _SPEC)]
    files = {"__init__.py": _FRONT.encode()}
    files |= {path.relative_to(PACKAGE).as_posix(): path.read_bytes() for path in copied}
    needs = "".join(f"    {name!r}: {row!r},\n" for name, row in NEEDS.items())
    owner = _OWNER_TEXT.format(version=manifest.version, abi=manifest.abi, cuda=CUDA, needs=needs)
    files[_OWNER] = owner.encode()
    if any(library.target == CUDA for library in manifest.libraries):
        files[metadata.CUDA_LICENSE_FILE] = metadata.cuda_license()
    for name, data in files.items():
        write_atomically(folder / name, data)
    for path in (
        *folder.glob("runtime/*.py"),
        *folder.glob("_spec/*.py"),
        folder / metadata.CUDA_LICENSE_FILE,
    ):
        if path.relative_to(folder).as_posix() not in files:
            path.unlink(missing_ok=True)
    driver.write_folder(kernels, folder / "_kernels")
