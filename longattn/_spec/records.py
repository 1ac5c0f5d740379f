"""What the tuner writes, and a build reads."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field

from longattn._spec.kernel import Parameters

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
