"""The exact version of every package that affects the bytes of a library or a wheel.

This is the one list of them: the build checks it, the manifest records it, the build back end
asks pip for it, and `invoke lock` adds the hashes.
"""

from collections.abc import Mapping
from importlib import metadata

from longattn.compiler.build.errors import BuildError

#: Later releases of apache-tvm-ffi crash this compiler, though they load what it builds.
TVM = {"apache-tvm": "0.27.0.post1", "apache-tvm-ffi": "0.1.14.post1"}
#: The host's C and C++ compiler, its linker, and the glibc interface that they build against.
HOST = {"ziglang": "0.17.1"}
#: A CUDA library embeds it, and a wheel carries its licence, with any toolkit.
CUDA_RUNTIME = {"nvidia-cuda-runtime": "13.0.96"}
NVCC = {
    "nvidia-cuda-cccl": "13.0.85",
    "nvidia-cuda-crt": "13.0.88",
    "nvidia-cuda-nvcc": "13.0.88",
    **CUDA_RUNTIME,
    "nvidia-nvvm": "13.0.88",
}
#: These write a wheel's metadata.
METADATA = {"packaging": "26.4", "pyproject-metadata": "0.12.1"}
#: The rest only read libraries, for the audit.
ELF_READER = {"pyelftools": "0.33"}
DISASSEMBLERS = {"nvidia-cuda-cuobjdump": "13.2.51", "nvidia-cuda-nvdisasm": "13.2.51"}
EVERYTHING = TVM | HOST | NVCC | METADATA | ELF_READER | DISASSEMBLERS


def requirements(pins: Mapping[str, str]) -> list[str]:
    return [f"{name}=={version}" for name, version in pins.items()]


def check(pins: Mapping[str, str]) -> None:
    """Refuse to build with any other version."""
    found = {name: _installed(name) for name in pins}
    wrong = {name: version for name, version in pins.items() if found[name] != version}
    if wrong:
        listing = "".join(f"\n  {name} {wrong[name]} (found: {found[name]})" for name in wrong)
        raise BuildError(
            f"longattn builds only with its pinned toolchain, which has:{listing}\n"
            "Run `scripts/dev build`, which sets it up apart from this environment, or "
            f"`pip install {' '.join(requirements(wrong))}`."
        )


def _installed(name: str) -> str:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return "none"
