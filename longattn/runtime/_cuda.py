"""Decides whether the CUDA kernels can run on a device, before anything is loaded or launched."""

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass

from ._owner import NAME

DRIVER_LIBRARY = "libcuda.so.1"
#: The first driver release that runs each major version of CUDA.
_FIRST_DRIVERS = {12: 525, 13: 580}
_STUB_ERROR, _NO_DEVICE_ERROR, _INVALID_DEVICE_ERROR = 34, 100, 101
_CAPABILITY_ATTRIBUTES = (75, 76)

Version = tuple[int, int]


@dataclass(frozen=True)
class Gpu:
    """What the driver says about one device. The defaults describe a machine with no driver."""

    index: int = 0
    driver: Version | None = None  # The newest CUDA that it runs.
    error: int = 0  # The first error code that it returned.
    capability: Version = (0, 0)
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
        or driver.cuDeviceGetAttribute(ctypes.byref(major), _CAPABILITY_ATTRIBUTES[0], device)
        or driver.cuDeviceGetAttribute(ctypes.byref(minor), _CAPABILITY_ATTRIBUTES[1], device)
        or driver.cuDeviceGetName(name, len(name), device)
    )
    newest = version.value // 1000, version.value % 1000 // 10
    return Gpu(
        index, newest, error, (major.value, minor.value), name.value.decode(errors="replace")
    )


def obstacle(gpu: Gpu, architectures: Sequence[str], toolkit: str) -> str | None:
    """Say why a build by nvcc version `toolkit` cannot run on `gpu`, or None if it can."""
    major, minor = map(int, toolkit.split(".")[:2])
    return _driver_obstacle(gpu, major) or _card_obstacle(gpu, architectures, (major, minor))


def _driver_obstacle(gpu: Gpu, major: int) -> str | None:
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
    if (0, 0) < gpu.driver < (major, 0):
        return (
            f"The NVIDIA driver is too old: it runs CUDA {_dotted(gpu.driver)}, and {NAME} was "
            f"built with CUDA {major}. Install {needed}, or rebuild with a CUDA 12 toolkit, "
            "as longattn's docs/cuda.md shows."
        )
    if gpu.error in (_NO_DEVICE_ERROR, _INVALID_DEVICE_ERROR):
        return (
            f"The NVIDIA driver has no device cuda:{gpu.index}. "
            "Check `nvidia-smi` and CUDA_VISIBLE_DEVICES."
        )
    if gpu.error:
        return (
            f"The NVIDIA driver failed with error {gpu.error} when asked about cuda:{gpu.index}. "
            "Check `nvidia-smi`. A process forked after CUDA was used cannot use it: spawn it."
        )
    return None


def _card_obstacle(gpu: Gpu, architectures: Sequence[str], toolkit: Version) -> str | None:
    def built(prefix: str) -> list[Version]:
        numbers = [name.removeprefix(prefix) for name in architectures if name.startswith(prefix)]
        return [divmod(int(number), 10) for number in numbers]

    major, minor = gpu.capability
    card = f"cuda:{gpu.index} ({gpu.name}) is sm_{major}{minor}"
    if any((major, 0) <= code <= gpu.capability for code in built("sm_")):
        return None
    if not any(ptx <= gpu.capability for ptx in built("compute_")):
        return (
            f"This card is not supported: {card}, and {NAME} was built for "
            f"{', '.join(architectures)}. Use an Ampere or newer card, or the CPU."
        )
    if gpu.driver is not None and gpu.driver < toolkit:
        return (
            f"The NVIDIA driver is too old for this build's PTX: {card}, which has no machine "
            f"code here, and the driver compiles CUDA {_dotted(gpu.driver)}, not "
            f"{_dotted(toolkit)}. Upgrade it, or rebuild with `--cuda-arch sm_{major}{minor}`."
        )
    return None


def _dotted(version: Version) -> str:
    return f"{version[0]}.{version[1]}"
