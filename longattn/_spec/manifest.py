"""The list of what a build made, which lies beside its libraries."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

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
    kernels: Mapping[str, Mapping[str, int | str]]  # The tile that each kernel was built with.
    architectures: Sequence[str] = ()  # CUDA only: "sm_80" is machine code, "compute_90" is PTX.


@dataclass(frozen=True)
class Manifest:
    """What a build made, and from what. It holds no date, path or host name."""

    version: str  # Of longattn.
    abi: int
    libraries: Sequence[Library]
    toolchain: Mapping[str, str] = field(default_factory=dict)  # Package name to version.
    tuning: Mapping[str, str] = field(default_factory=dict)  # Record's file name to its SHA-256.
    interfaces: Mapping[str, Any] = field(default_factory=dict)  # Of users' kernels, by name.

    @classmethod
    def from_json(cls, text: str) -> "Manifest":
        """Parse a manifest, or raise a ValueError that says what is wrong with it."""
        try:
            fields = dict(json.loads(text))
            if (found := fields.pop("format")) != MANIFEST_FORMAT:
                raise ValueError(f"its format is {found!r}, and only {MANIFEST_FORMAT} is known")
            libraries = [Library(**entry) for entry in fields.pop("libraries")]
            return cls(libraries=libraries, **fields)
        except (KeyError, TypeError) as error:
            raise ValueError(f"a field is missing or unknown: {error}") from error
