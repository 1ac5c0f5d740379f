"""What the build side and the run side agree on. Standard library only."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field

#: Raised whenever a kernel's arguments or the thread shim's entry points change.
ABI = 1
MAX_HEAD_SIZE = 256
#: The head size of the slot products, which keep no row in registers.
MAX_PRODUCT_SIZE = 1024
#: The tiled CUDA kernels pad a head to the next of these sizes.
CUDA_TILED_SIZES = (32, 64, 96, 128, 256)
#: Positions are 32-bit inside the kernels, and sums of two must not overflow.
MAX_LENGTH = 2**30 - 1

Parameters = Mapping[str, int | str]


@dataclass(frozen=True)
class CpuTarget:
    """One instruction set. A machine runs it if it has every one of `features`."""

    name: str
    machine: str  # As `platform.machine()` spells it.
    features: tuple[str, ...]  # As /proc/cpuinfo spells them.
    llvm_cpu: str
    vector_bytes: int
    registers: int
    fma: bool


_V3 = ("avx", "avx2", "bmi1", "bmi2", "f16c", "fma", "abm", "movbe", "popcnt", "sse4_2")
_V4 = (*_V3, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")

#: Best first.
CPU_TARGETS = (
    CpuTarget("avx512", "x86_64", _V4, "x86-64-v4", vector_bytes=64, registers=32, fma=True),
    CpuTarget("avx2", "x86_64", _V3, "x86-64-v3", vector_bytes=32, registers=16, fma=True),
    CpuTarget("sse2", "x86_64", (), "x86-64", vector_bytes=16, registers=16, fma=False),
    CpuTarget("neon", "aarch64", (), "generic", vector_bytes=16, registers=32, fma=True),
)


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


#: The target of the library that holds the CUDA kernels. The others are in `CPU_TARGETS`.
CUDA = "cuda"
MANIFEST_FILE = "manifest.json"
#: Raised whenever a field of the manifest is removed or changes its meaning.
MANIFEST_FORMAT = 1


@dataclass(frozen=True)
class Library:
    """One shared object, in the same folder as the manifest that lists it."""

    file: str
    target: str
    machine: str  # The host that it was linked for, as `platform.machine()` spells it.
    sha256: str
    kernels: Mapping[str, Parameters]  # The tile that each exported kernel was built with.
    architectures: Sequence[str] = ()  # CUDA only: "sm_80" is machine code, "compute_90" is PTX.


@dataclass(frozen=True)
class Manifest:
    """What a build made, and from what. It holds no date, path or host name."""

    version: str  # Of longattn.
    libraries: Sequence[Library]
    toolchain: Mapping[str, str] = field(default_factory=dict)  # Package name to version.
    tuning: Mapping[str, str] = field(default_factory=dict)  # Record's file name to its SHA-256.
    abi: int = ABI

    def to_json(self) -> str:
        fields = {"format": MANIFEST_FORMAT, **asdict(self)}
        return json.dumps(fields, indent=1, sort_keys=True) + "\n"

    @classmethod
    def from_json(cls, text: str) -> "Manifest":
        """Parse a manifest, or raise a ValueError that says what is wrong with it."""
        try:
            fields = dict(json.loads(text))
            if (found := fields.pop("format")) != MANIFEST_FORMAT:
                raise ValueError(f"its format is {found!r}, and only {MANIFEST_FORMAT} is known")
            libraries = [Library(**entry) for entry in fields.pop("libraries")]
            return cls(libraries=libraries, abi=fields.pop("abi"), **fields)
        except (KeyError, TypeError) as error:
            raise ValueError(f"a field is missing or unknown: {error}") from error


#: Raised whenever a field of a tuning record is removed or changes its meaning.
RECORD_FORMAT = 1


@dataclass(frozen=True)
class TuningRecord:
    """The tiles that a search chose for some kernels of one target."""

    target: str
    tiles: Mapping[str, Parameters]  # By kernel name.
    measured: Mapping[str, object] = field(default_factory=dict)  # For people. No build reads it.

    def to_json(self) -> str:
        return json.dumps({"format": RECORD_FORMAT, **asdict(self)}, indent=1) + "\n"

    @classmethod
    def from_json(cls, data: str | bytes) -> "TuningRecord":
        """Parse a record, or raise a ValueError that says what is wrong with it."""
        try:
            fields = dict(json.loads(data))
            if (found := fields.pop("format")) != RECORD_FORMAT:
                raise ValueError(f"its format is {found!r}, and only {RECORD_FORMAT} is known")
            tiles = {name: dict(tile) for name, tile in dict(fields.pop("tiles")).items()}
            return cls(tiles=tiles, **fields)
        except (KeyError, TypeError) as error:
            raise ValueError(f"a field is missing or unknown: {error}") from error


# The dropout hash, the same on every back end. All arithmetic is on uint32.
#   mix(x):  x ^= x >> 16;  x *= MIX[0];  x ^= x >> 15;  x *= MIX[1];  x ^= x >> 16
#   stream = (batch * query_heads + head) * STREAM
#   row    = mix(mix(low 32 bits of the seed + stream) + query)
#   column = mix(mix(high 32 bits of the seed + stream) + key)
#   a weight is kept, and divided by 1 - p, if mix(row ^ column) >= floor(p * 2**32)
DROPOUT_MIX = (0x7FEB352D, 0x846CA68B)
DROPOUT_STREAM = 0x9E3779B9
