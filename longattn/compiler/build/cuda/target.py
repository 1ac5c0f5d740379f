"""The CUDA library, as the build driver sees it."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from longattn._spec.generations import architecture_of
from longattn._spec.kernel import Kernel
from longattn._spec.targets import CUDA
from longattn.compiler import pins
from longattn.compiler.build import sources
from longattn.compiler.build.cache import Cache, make_key
from longattn.compiler.build.cuda import audit, link, nvcc
from longattn.compiler.kernels import cuda_catalogue


def source(kernel: Kernel, generator: Callable[..., Any]) -> str:
    """Return a kernel's translation unit, which nvcc compiles."""
    from longattn.compiler.build.cuda import lower

    return lower.translation_unit(generator(kernel.name, **kernel.options, **kernel.tile))


@dataclass(frozen=True)
class Cuda:
    """One library with every CUDA kernel, for this machine's kind of processor."""

    name, machine = CUDA, nvcc.MACHINE
    setup: nvcc.Setup
    pinned: bool  # Whether the toolkit is the pinned wheels, and not one that the user named.

    @classmethod
    def find(cls, home: Path | None = None, extra_architectures: Sequence[str] = ()) -> "Cuda":
        targets = nvcc.architectures(extra_architectures)
        return cls(nvcc.Setup(nvcc.find_toolkit(home), targets), pinned=home is None)

    @property
    def architectures(self) -> Sequence[str]:
        return self.setup.code_names()

    def toolchain(self) -> Mapping[str, str]:
        pins.check(pins.TVM | pins.HOST)
        own = pins.NVCC if self.pinned else {}
        return {**pins.TVM, **pins.HOST, **own, CUDA: self.setup.toolkit.version}

    def catalogue(self) -> list[Kernel]:
        return cuda_catalogue.kernels()

    def compile_inputs(self) -> object:
        modules = ["longattn.compiler.build.cuda.lower", audit.__name__]
        return self._nvcc_inputs(), sources.fingerprint(modules)

    def compile(self, kernel: Kernel, generator: Callable[..., Any], cache_folder: Path) -> bytes:
        text, only = source(kernel, generator), architecture_of(kernel.name)
        # Lowering is quick and nvcc is slow, so an edit that leaves a source alone costs little.
        key = make_key(cu=text, only=only, nvcc=self._nvcc_inputs())
        make = functools.partial(nvcc.compile_object, text, self.setup, only)
        code = Cache(cache_folder).get_or_make(key, make)
        audit.check_kernel(kernel.name, code, self.setup.toolkit, not kernel.interface)
        return code

    def link_inputs(self) -> object:
        code = sources.fingerprint([link.__name__]), link.REDIRECT_SOURCE.read_text()
        return self._nvcc_inputs(), code

    def link(self, objects: Mapping[str, bytes], cache_folder: Path) -> bytes:
        library = link.link(objects, self.setup, cache_folder)
        link.check_library(library, sorted(objects), self.setup, cache_folder)
        return library

    def _nvcc_inputs(self) -> object:
        toolkit = pins.NVCC if self.pinned else self.setup.toolkit.version
        code = sources.fingerprint([nvcc.__name__])
        return self.machine, self.architectures, toolkit, pins.TVM, pins.HOST, code
