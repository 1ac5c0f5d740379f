"""Packs a wheel and a source archive whose bytes depend on the files' contents alone."""

import base64
import gzip
import hashlib
import io
import tarfile
import zipfile
from collections.abc import Mapping
from pathlib import Path

from longattn._spec.manifest import MANIFEST_FILE, Manifest
from longattn._spec.targets import CUDA
from longattn._version import __version__
from longattn.compiler.build import metadata
from longattn.compiler.build.cache import write_atomically
from longattn.compiler.build.errors import BuildError
from longattn.compiler.build.sources import PACKAGE
from longattn.compiler.build.zig import GLIBC

ROOT = PACKAGE.parent
STEM = f"longattn-{__version__}"
DIST_INFO = f"{STEM}.dist-info"
KERNELS = "longattn/_kernels"

_SOURCE_SUFFIXES = (".py", ".c", ".h", ".json", ".typed")
_EPOCH = (1980, 1, 1, 0, 0, 0)  # The earliest date that a zip file can hold.
_EPOCH_SECONDS = 315532800
_MODE = 0o100644


def tag(machine: str) -> str:
    """The libraries use no Python interface, so one wheel serves every Python."""
    return f"py3-none-manylinux_{GLIBC[0]}_{GLIBC[1]}_{machine}"


def file_name(machine: str) -> str:
    return f"{STEM}-{tag(machine)}.whl"


def write_wheel(kernels: Mapping[str, bytes], folder: Path) -> Path:
    """Pack the package with a build's files, and replace the wheel in `folder` in one step."""
    manifest = Manifest.from_json(kernels[MANIFEST_FILE].decode())
    machines = sorted({library.machine for library in manifest.libraries})
    if len(machines) != 1:
        raise BuildError(
            f"A wheel is for one processor family, got targets for {machines}. Build one for each."
        )
    built = {f"{KERNELS}/{name}": data for name, data in kernels.items()}
    cuda = any(library.target == CUDA for library in manifest.libraries)
    return pack(_package_files() | built, machines[0], cuda, folder)


def pack(files: Mapping[str, bytes], machine: str, cuda: bool, folder: Path) -> Path:
    """Write a wheel of these files, and the project's metadata."""
    members = dict(sorted(files.items())) | dist_info(machine, cuda)
    record = [f"{name},sha256={_digest(data)},{len(data)}\n" for name, data in members.items()]
    members[f"{DIST_INFO}/RECORD"] = "".join([*record, f"{DIST_INFO}/RECORD,,\n"]).encode()

    buffer = io.BytesIO()
    # Members are stored, not deflated: the output of zlib differs between its versions.
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, data in members.items():
            member = zipfile.ZipInfo(name, _EPOCH)
            member.external_attr = _MODE << 16
            archive.writestr(member, data)
    path = folder / file_name(machine)
    write_atomically(path, buffer.getvalue())
    return path


def write_sdist(folder: Path) -> Path:
    """Write the archive of all that a wheel is built from."""
    files = _package_files() | metadata.for_sdist()
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=tarfile.PAX_FORMAT) as archive:
        for name, data in sorted(files.items()):
            member = tarfile.TarInfo(f"{STEM}/{name}")
            member.size, member.mtime = len(data), _EPOCH_SECONDS
            archive.addfile(member, io.BytesIO(data))
    path = folder / f"{STEM}.tar.gz"
    write_atomically(path, gzip.compress(buffer.getvalue(), mtime=0))
    return path


def differing_members(first: Path, second: Path) -> list[str]:
    """Name the files that two wheels do not have in common, besides the list of their hashes."""
    with zipfile.ZipFile(first) as one, zipfile.ZipFile(second) as other:
        ones, others = ({(name, z.read(name)) for name in z.namelist()} for z in (one, other))
    return sorted({name for name, _ in ones ^ others} - {f"{DIST_INFO}/RECORD"})


def dist_info(machine: str, cuda: bool) -> dict[str, bytes]:
    wheel = (
        f"Wheel-Version: 1.0\nGenerator: longattn\nRoot-Is-Purelib: false\nTag: {tag(machine)}\n"
    )
    files = metadata.for_wheel(cuda) | {"WHEEL": wheel.encode()}
    return {f"{DIST_INFO}/{name}": data for name, data in sorted(files.items())}


def _package_files() -> dict[str, bytes]:
    files = {}
    for path in PACKAGE.rglob("*"):
        name = path.relative_to(ROOT).as_posix()
        is_source = path.suffix in _SOURCE_SUFFIXES and path.is_file()
        if is_source and not name.startswith(f"{KERNELS}/") and "/." not in name:
            files[name] = path.read_bytes()
    return files


def _digest(data: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()
