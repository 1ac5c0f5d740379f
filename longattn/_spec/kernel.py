"""What the build knows of one kernel."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

Parameters = Mapping[str, int | str]


@dataclass(frozen=True)
class Kernel:
    """Names one exported function, and says how to generate it.

    The build calls `generator(name, target, **options, **tile)` for the CPU and
    `generator(name, **options, **tile)` for CUDA.
    """

    name: str
    generator: str  # "package.module:function"
    options: Parameters = field(default_factory=dict)  # What the kernel computes: its dtype, say.
    tile: Parameters = field(default_factory=dict)  # How: a tuning record may replace these.
    # The values that the tuner may try, and a record may hold, for each parameter of the tile.
    space: Mapping[str, Sequence[int | str]] = field(default_factory=dict)
    # Of a kernel from a user's `kernels()`: its arguments, for the runtime to prepare them.
    interface: Mapping[str, Any] | None = None
    extended: bool = False  # Whether it is compiled for the target's extension.
