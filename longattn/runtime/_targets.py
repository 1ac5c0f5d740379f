"""Which CPU library to load: a pure function of a machine's description."""

import platform
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from .._spec.targets import CPU_TARGETS, EXTENSIONS, CpuTarget

TARGET_VARIABLE = "LONGATTN_CPU_TARGET"

#: Prefixes of the features that are out of reach at each of torch's CPU capabilities.
_OUT_OF_REACH = {"AVX2": ("avx512",), "DEFAULT": ("avx",), "NO AVX": ("avx",)}


@dataclass(frozen=True)
class Machine:
    system: str  # As `platform.system()` spells it.
    processor: str  # As `platform.machine()` spells it.
    features: frozenset[str]  # As /proc/cpuinfo spells them.


@dataclass(frozen=True)
class Choice:
    target: str | None  # None if nothing fits.
    rejected: Mapping[str, str]  # Why not, for every other target.
    extension: str | None = None  # The chosen target's, if that is to be used.


def this_machine(capability: str = "") -> Machine:
    """Describe the machine, given what `torch.backends.cpu.get_cpu_capability()` says of it.

    Under valgrind or qemu, /proc/cpuinfo describes the real processor, while torch asks the
    simulated one. A feature counts only if both have it.
    """
    hidden = _OUT_OF_REACH.get(capability, ())
    features = frozenset(flag for flag in _cpu_flags() if not flag.startswith(hidden))
    return Machine(platform.system(), platform.machine(), features)


def _cpu_flags() -> list[str]:
    try:
        with Path("/proc/cpuinfo").open(encoding="ascii", errors="replace") as lines:
            flags = next((line for line in lines if line.startswith(("flags", "Features"))), "")
    except OSError:
        return []
    return flags.partition(":")[2].split()


def choose(machine: Machine, built: Collection[str], requested: str | None = None) -> Choice:
    """Pick the best of the `built` targets that the machine runs, or else the `requested` one."""
    chosen, library, rejected = None, None, {}
    for base in CPU_TARGETS:
        for target in filter(None, (EXTENSIONS.get(base.name), base)):
            if reason := _obstacle(target, machine, base.name in built):
                rejected[target.name] = reason
            elif requested and requested != target.name:
                rejected[target.name] = f"{TARGET_VARIABLE} asks for {requested!r}"
            elif not chosen:
                chosen, library = target.name, base.name
            elif target.name != library:
                rejected[target.name] = f"{chosen} is faster"
    return Choice(library, rejected, None if chosen == library else chosen)


def _obstacle(target: CpuTarget, machine: Machine, built: bool) -> str | None:
    if machine.system != "Linux":
        return f"needs Linux, and this is {machine.system}"
    if machine.processor != target.machine:
        return f"needs {target.machine}, and this processor is {machine.processor}"
    if missing := [feature for feature in target.features if feature not in machine.features]:
        return f"this processor lacks {', '.join(missing)}"
    if not built:
        return "not in this build"
    return None
