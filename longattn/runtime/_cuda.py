"""Decides whether the CUDA kernels can run on a device, before anything is loaded or launched."""

import ctypes
from collections.abc import Sequence
from typing import NamedTuple

from ._owner import NAME

DRIVER_LIBRARY = "libcuda.so.1"
#: The first driver release that runs each major version of CUDA.
_FIRST_DRIVERS = {12: 525, 13: 580}
_STUB_ERROR, _NO_DEVICE_ERROR, _INVALID_DEVICE_ERROR = 34, 100, 101
_MAJOR_ATTRIBUTE, _MINOR_ATTRIBUTE = 75, 76


class Gpu(NamedTuple):
    """What the driver says about one device. The defaults describe a machine with no driver."""

    ordinal: int = 0
    driver: tuple[int, int] | None = None  # The newest CUDA that it runs.
    error: int = 0  # The first error code that it returned.
    capability: tuple[int, int] = (0, 0)
    name: str = ""


def probe(index: int) -> Gpu:
    """Ask the driver. This makes no context, and is safe while a graph is being captured."""
    try:
        driver = ctypes.CDLL(DRIVER_LIBRARY)
    except OSError:
        return Gpu(index)
    version, device, major, minor = (ctypes.c_int() for _ in range(4))
    name = ctypes.create_string_buffer(256)
    error = (
        driver.cuDriverGetVersion(ctypes.byref(version))
        or driver.cuInit(0)
        or driver.cuDeviceGet(ctypes.byref(device), index)
        or driver.cuDeviceGetAttribute(ctypes.byref(major), _MAJOR_ATTRIBUTE, device)
        or driver.cuDeviceGetAttribute(ctypes.byref(minor), _MINOR_ATTRIBUTE, device)
        or driver.cuDeviceGetName(name, len(name), device)
    )
    newest = version.value // 1000, version.value % 1000 // 10
    capability = major.value, minor.value
    return Gpu(index, newest, error, capability, name.value.decode(errors="replace"))


def obstacle(gpu: Gpu, architectures: Sequence[str], toolkit: str) -> str | None:
    """Say why a build by nvcc version `toolkit` cannot run on `gpu`, or None if it can."""
    major, minor = map(int, toolkit.split(".")[:2])
    release = _FIRST_DRIVERS.get(major)
    needed = f"driver {release} or newer" if release else f"a driver for CUDA {major}"
    if gpu.driver is None:
        return (
            f"There is no NVIDIA driver here: {DRIVER_LIBRARY} cannot be loaded. Install {needed}, "
            "start the container with `--gpus all`, or keep the tensors on the CPU."
        )
    if gpu.error == _STUB_ERROR:
        return (
            f"The {DRIVER_LIBRARY} here is a stub, which is for building and runs nothing. Take "
            "its folder off LD_LIBRARY_PATH, or run outside the toolchain image."
        )
    runs = "{}.{}".format(*gpu.driver)
    if (0, 0) < gpu.driver < (major, 0):
        return (
            f"The NVIDIA driver is too old: it runs CUDA {runs}, and {NAME} was "
            f"built with CUDA {major}. Install {needed}, or rebuild with a CUDA 12 toolkit, "
            "as longattn's docs/cuda.md shows."
        )
    if gpu.error in (_NO_DEVICE_ERROR, _INVALID_DEVICE_ERROR):
        return (
            f"The NVIDIA driver has no device cuda:{gpu.ordinal}. "
            "Check `nvidia-smi` and CUDA_VISIBLE_DEVICES."
        )
    if gpu.error:
        return (
            f"The NVIDIA driver failed with error {gpu.error} when asked about cuda:{gpu.ordinal}. "
            "Check `nvidia-smi`. A process forked after CUDA was used cannot use it: spawn it."
        )
    chip = 10 * gpu.capability[0] + gpu.capability[1]
    # Machine code runs on the later cards of its own generation, and PTX on all later cards.
    if any(f"sm_{code}" in architectures for code in range(chip - chip % 10, chip + 1)):
        return None
    card = f"cuda:{gpu.ordinal} ({gpu.name}) is sm_{chip}"
    if not any(f"compute_{code}" in architectures for code in range(chip + 1)):
        return (
            f"This card is not supported: {card}, and {NAME} was built for "
            f"{', '.join(architectures)}. Use an Ampere or newer card, or the CPU."
        )
    if gpu.driver < (major, minor):
        return (
            f"The NVIDIA driver is too old for this build's PTX: {card}, which has no machine "
            f"code here, and the driver compiles CUDA {runs}, not {major}.{minor}. "
            f"Upgrade it, or rebuild with `--cuda-arch sm_{chip}`."
        )
    return None
