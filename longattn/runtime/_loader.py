"""From a folder of libraries to callable kernels. Nothing is opened before it is verified."""

import ctypes
import difflib
import functools
import hashlib
import importlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from .._spec.manifest import MANIFEST_FILE, Library, Manifest
from . import _cuda, _targets
from ._owner import ABI, ADD_CUDA, CUDA, FOLDER_VARIABLE, NAME, REINSTALL, VERSION

_FORKED_WITHOUT_EXEC = 0x40  # Linux's PF_FORKNOEXEC.
_NO_ADDON = "TVM_FFI_DISABLE_TORCH_C_DLPACK"
_EXCHANGE_APIS = ("__dlpack_c_exchange_api__", "__c_dlpack_exchange_api__")


class LoadError(RuntimeError):
    """The compiled kernels are missing or damaged, or this machine cannot run them."""


class Loaded(NamedTuple):
    """An open library."""

    library: Library
    module: Any

    def function(self, name: str) -> Callable[..., Any]:
        if name not in self.library.kernels:
            close = ", ".join(difflib.get_close_matches(name, self.library.kernels, cutoff=0))
            raise LoadError(
                f"{self.library.file} was built without the kernel {name!r}. "
                f"The nearest names are {close}. {REINSTALL}"
            )
        return self.module[name]


def kernel_folder() -> Path:
    chosen = FOLDER_VARIABLE and os.environ.get(FOLDER_VARIABLE)
    return Path(chosen or Path(__file__).parents[1] / "_kernels").resolve()


@functools.cache
def load(folder: Path, device: torch.device | None = None) -> Loaded:
    """Open the library in `folder` that serves a device."""
    manifest = read_manifest(folder)
    if device is None or device.type == "cpu":
        choice = choose_cpu_target(manifest)
        if not (library := find_library(manifest, choice.target)):
            reasons = "".join(f"\n  {target}: {why}" for target, why in choice.rejected.items())
            raise LoadError(
                f"None of {NAME}'s CPU kernels can run here:{reasons}\nUse a build for this machine"
                f" (Linux on x86-64 or aarch64), and leave {_targets.TARGET_VARIABLE} unset."
            )
    elif device.type == "cuda":
        if not (library := find_library(manifest, CUDA)):
            raise LoadError(f"This build of {NAME} has CPU kernels only. {ADD_CUDA}")
        gpu = _cuda.probe(device.index or 0)
        if why := _cuda.obstacle(gpu, library.architectures, manifest.toolchain[CUDA]):
            raise LoadError(why)
    else:
        raise LoadError(f"{NAME} has kernels for CPU and CUDA devices, got {device}.")
    return open_library(folder, library)


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST_FILE
    try:
        manifest = Manifest.from_json(_read(path).decode())
    except ValueError as error:
        raise LoadError(f"{path} is not a usable manifest: {error}. {REINSTALL}") from error
    if (manifest.version, manifest.abi) != (VERSION, ABI):
        raise LoadError(
            f"{path} was built by longattn {manifest.version} with ABI {manifest.abi}, "
            f"and this runtime is longattn {VERSION} with ABI {ABI}. {REINSTALL}"
        )
    return manifest


def choose_cpu_target(manifest: Manifest) -> _targets.Choice:
    built = [library.target for library in manifest.libraries]
    return _targets.choose(_targets.this_machine(), built, os.environ.get(_targets.TARGET_VARIABLE))


def find_library(manifest: Manifest, target: str | None) -> Library | None:
    return next((library for library in manifest.libraries if library.target == target), None)


def open_library(folder: Path, library: Library) -> Loaded:
    path = folder / library.file
    if (digest := hashlib.sha256(_read(path)).hexdigest()) != library.sha256:
        raise LoadError(
            f"{path} is damaged or altered: its SHA-256 is {digest}, "
            f"and the manifest expects {library.sha256}. {REINSTALL}"
        )
    try:
        module = import_ffi().load_module(str(path))
    except ImportError as error:
        raise LoadError(f"Cannot import apache-tvm-ffi: {error}. Install it with pip.") from error
    except (OSError, RuntimeError) as error:
        raise LoadError(
            f"Cannot load {path}, which needs Linux with glibc 2.28 or newer: {error}"
        ) from error
    if library.target != CUDA:
        _bind_threads(path)
    return Loaded(library, module)


def import_ffi() -> Any:
    """Return `tvm_ffi`, without letting it compile anything.

    On a torch with no DLPack exchange API, its import would build an add-on with the user's
    compiler and cache it in their home. It takes tensors without that add-on too, only slower.
    """
    if _NO_ADDON in os.environ or any(hasattr(torch.Tensor, api) for api in _EXCHANGE_APIS):
        return importlib.import_module("tvm_ffi")
    os.environ[_NO_ADDON] = "1"
    try:
        return importlib.import_module("tvm_ffi")
    finally:
        os.environ.pop(_NO_ADDON, None)  # Another thread may have been here too.


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise LoadError(f"Cannot read {path}: {error.strerror}. {REINSTALL}") from error


def _bind_threads(path: Path) -> None:
    """Hand torch's thread pool to the library's shim."""
    # A lookup in torch's extension module also searches its dependency, libtorch_cpu.
    libtorch = ctypes.CDLL(torch._C.__file__)
    try:
        parallel_for, get_num_threads = libtorch.torch_parallel_for, libtorch.torch_get_num_threads
    except AttributeError as error:
        raise LoadError(
            f"{NAME} needs torch 2.10 or newer, got {torch.__version__}. Upgrade torch."
        ) from error
    # After a fork, torch's pool may wait for threads that only the parent has. The shim sees
    # later forks by itself.
    pool = None if _was_forked() else parallel_for
    ctypes.CDLL(str(path)).longattn_bind_threads(pool, get_num_threads)


def _was_forked() -> bool:
    """Say whether this process is a copy of another, even if that one never imported us."""
    try:
        flags = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6]
    except OSError:
        return False
    return bool(int(flags) & _FORKED_WITHOUT_EXEC)
