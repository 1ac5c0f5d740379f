"""The build back end (PEP 517 and 660): `pip install .` compiles the kernels with the pinned TVM.

A config setting is a flag of `python -m longattn.compiler wheel`, as in `-C target=avx2`.
"""

import argparse
import contextlib
import os
import platform
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

if sys.platform != "linux":
    sys.exit(f"longattn builds and runs on Linux only, and this is {sys.platform}.")

from longattn.compiler import pins
from longattn.compiler.build import driver, options, wheel
from longattn.compiler.build.cache import FOLDER_VARIABLE, Cache, write_atomically
from longattn.compiler.build.errors import exit_on_failure

ConfigSettings = Mapping[str, str | list[str]] | None

_SWITCH_VALUES = {"true": True, "1": True, "false": False, "0": False}


def get_requires_for_build_wheel(config_settings: ConfigSettings = None) -> list[str]:
    chosen = _parse(config_settings)
    needed = pins.TVM | pins.HOST | pins.METADATA | pins.ELF_READER
    if options.wants_cuda(chosen):
        needed |= pins.DISASSEMBLERS | (pins.CUDA_RUNTIME if chosen.cuda_home else pins.NVCC)
    return pins.requirements(needed)


def prepare_metadata_for_build_wheel(
    metadata_directory: str, config_settings: ConfigSettings = None
) -> str:
    with exit_on_failure():
        for name, data in wheel.dist_info(platform.machine(), _has_cuda(config_settings)).items():
            write_atomically(Path(metadata_directory, name), data)
    return wheel.DIST_INFO


def build_wheel(
    wheel_directory: str,
    config_settings: ConfigSettings = None,
    metadata_directory: str | None = None,
) -> str:
    with exit_on_failure():
        return wheel.write_wheel(_kernels(config_settings), Path(wheel_directory)).name


def get_requires_for_build_sdist(config_settings: ConfigSettings = None) -> list[str]:
    return pins.requirements(pins.METADATA)


def build_sdist(sdist_directory: str, config_settings: ConfigSettings = None) -> str:
    with exit_on_failure():
        return wheel.write_sdist(Path(sdist_directory)).name


get_requires_for_build_editable = get_requires_for_build_wheel
prepare_metadata_for_build_editable = prepare_metadata_for_build_wheel


def build_editable(
    wheel_directory: str,
    config_settings: ConfigSettings = None,
    metadata_directory: str | None = None,
) -> str:
    with exit_on_failure():
        driver.write_folder(_kernels(config_settings), wheel.ROOT / wheel.KERNELS)
        pointer = {"longattn.pth": os.fsencode(wheel.ROOT) + b"\n"}
        cuda = _has_cuda(config_settings)
        return wheel.pack(pointer, platform.machine(), cuda, Path(wheel_directory)).name


def _has_cuda(config_settings: ConfigSettings) -> bool:
    return options.wants_cuda(_parse(config_settings))


def _kernels(config_settings: ConfigSettings) -> dict[str, bytes]:
    with _cache() as cache:
        return options.build_kernels(_parse(config_settings), cache)


@contextlib.contextmanager
def _cache() -> Iterator[Cache]:
    """Leave nothing in the source tree, which may be read-only."""
    if os.environ.get(FOLDER_VARIABLE):
        yield Cache.default()
    else:
        with tempfile.TemporaryDirectory(prefix="longattn-") as folder:
            yield Cache(Path(folder))


def _parse(config_settings: ConfigSettings) -> argparse.Namespace:
    flags = []
    for name, values in (config_settings or {}).items():
        for value in [values] if isinstance(values, str) else values:
            if name != "cuda":
                flags.append(f"--{name}={value}")
            elif value.lower() not in _SWITCH_VALUES:
                sys.exit(f"error: The config setting cuda is true or false, got {value!r}.")
            elif _SWITCH_VALUES[value.lower()]:
                flags.append("--cuda")
    parser = argparse.ArgumentParser("longattn's config settings", allow_abbrev=False)
    options.add_arguments(parser)
    return parser.parse_args(flags)
