"""What the build driver needs to know about each kind of target."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Protocol

from longattn._spec.kernel import Kernel
from longattn._spec.targets import CPU_TARGETS, EXTENSIONS, CpuTarget
from longattn.compiler import pins
from longattn.compiler.build import sources
from longattn.compiler.build.cache import sha256
from longattn.compiler.build.cpu import link
from longattn.compiler.build.errors import BuildError

Generator = Callable[..., Any]


class Target(Protocol):
    """Makes one library. Only `compile` may import TVM, and it runs in a worker process."""

    @property
    def name(self) -> str: ...

    @property
    def machine(self) -> str: ...

    @property
    def architectures(self) -> Sequence[str]: ...

    def toolchain(self) -> Mapping[str, str]:
        """Check the tools, and return their versions for the manifest."""

    def catalogue(self) -> list[Kernel]: ...

    def compile_inputs(self) -> object:
        """All that `compile` depends on besides the kernel and its generator, as JSON values."""

    def compile(self, kernel: Kernel, generator: Generator, cache_folder: Path) -> bytes: ...

    def link_inputs(self) -> object:
        """All that `link` depends on besides the objects, as JSON values."""

    def link(self, objects: Mapping[str, bytes], cache_folder: Path) -> bytes:
        """Return the audited library."""


@dataclass(frozen=True)
class Cpu:
    spec: CpuTarget
    architectures: Sequence[str] = ()

    @classmethod
    def named(cls, name: str) -> "Cpu":
        for spec in CPU_TARGETS:
            if spec.name == name:
                return cls(spec)
        known = ", ".join(spec.name for spec in CPU_TARGETS)
        raise BuildError(f"The CPU targets are {known}, got {name!r}.")

    @property
    def name(self) -> str:
        return self.spec.name

    @property
    def machine(self) -> str:
        return self.spec.machine

    def toolchain(self) -> Mapping[str, str]:
        pins.check(pins.TVM | pins.HOST | pins.ELF_READER)
        return pins.TVM | pins.HOST

    def catalogue(self) -> list[Kernel]:
        from longattn.compiler.kernels import cpu_catalogue as catalogue

        return catalogue.kernels(self.spec)

    def compile_inputs(self) -> object:
        return (
            [asdict(spec) for spec in (self.spec, EXTENSIONS.get(self.name)) if spec],
            pins.TVM,
            sources.fingerprint(["longattn.compiler.build.cpu.lower"]),
        )

    def compile(self, kernel: Kernel, generator: Generator, cache_folder: Path) -> bytes:
        from longattn.compiler.build.cpu import lower

        spec = self.spec_for(kernel)
        function = generator(kernel.name, spec, **kernel.options, **kernel.tile)
        return lower.compile_object(function, spec)

    def spec_for(self, kernel: Kernel) -> CpuTarget:
        return EXTENSIONS[self.name] if kernel.extended else self.spec

    def link_inputs(self) -> object:
        code = sources.fingerprint([link.__name__])
        return self.machine, pins.HOST, code, sha256(link.SHIM.read_bytes())

    def link(self, objects: Mapping[str, bytes], cache_folder: Path) -> bytes:
        return link.link(objects, self.machine, cache_folder)
