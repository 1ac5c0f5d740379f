"""Which CPU library to load: a pure function of a machine's description."""

import platform
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple

import torch

from ._owner import NEEDS

TARGET_VARIABLE = "LONGATTN_CPU_TARGET"

#: Prefixes of the features that are out of reach at each of torch's CPU capabilities.
_OUT_OF_REACH = {"AVX2": ("avx512",), "DEFAULT": ("avx",), "NO AVX": ("avx",)}


class Machine(NamedTuple):
    system: str  # As `platform.system()` spells it.
    processor: str  # As `platform.machine()` spells it.
    features: frozenset[str]  # As /proc/cpuinfo spells them.


class Choice(NamedTuple):
    target: str | None  # None if nothing fits.
    rejected: Mapping[str, str]  # Why not, for every other target.
    extension: str | None = None  # The chosen target's, if that is to be used.


def this_machine() -> Machine:
    """A feature counts if /proc/cpuinfo lists it and torch's CPU capability covers it.

    Under valgrind or qemu, the one describes the real processor, and the other the simulated one.
    """
    try:
        with Path("/proc/cpuinfo").open(encoding="ascii", errors="replace") as lines:
            line = next((line for line in lines if line.startswith(("flags", "Features"))), "")
    except OSError:
        line = ""
    hidden = _OUT_OF_REACH.get(torch.backends.cpu.get_cpu_capability(), ())
    flags = [flag for flag in line.partition(":")[2].split() if not flag.startswith(hidden)]
    return Machine(platform.system(), platform.machine(), frozenset(flags))


def choose(machine: Machine, built: Collection[str], requested: str | None = None) -> Choice:
    """Pick the best of the `built` targets that the machine runs, or else the `requested` one."""
    chosen, library, rejected = None, None, {}
    for name, (holder, processor, features) in NEEDS.items():
        if machine.system != "Linux":
            rejected[name] = f"needs Linux, and this is {machine.system}"
        elif machine.processor != processor:
            rejected[name] = f"needs {processor}, and this processor is {machine.processor}"
        elif missing := [feature for feature in features if feature not in machine.features]:
            rejected[name] = f"this processor lacks {', '.join(missing)}"
        elif holder not in built:
            rejected[name] = "not in this build"
        elif requested and requested != name:
            rejected[name] = f"{TARGET_VARIABLE} asks for {requested!r}"
        elif not chosen:
            chosen, library = name, holder
        elif name != library:
            rejected[name] = f"{chosen} is faster"
    return Choice(library, rejected, None if chosen == library else chosen)
