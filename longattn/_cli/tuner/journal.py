"""What a search has measured so far, on disk, so that it can resume."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import geometric_mean

from longattn._spec.kernel import Parameters

_FORMAT = 1

Times = list[list[float]]  # For each timed call: the tile's seconds, and the default's.


@dataclass(frozen=True)
class Trial:
    """One tile's result: times, or a problem."""

    tile: Parameters
    times: Times = field(default_factory=list)
    problem: str = ""
    limit: float | None = None  # The time limit that it ran into, if it did.
    repeated: bool = False  # Measured a second time, for longer.

    @property
    def speedup(self) -> float:
        return geometric_mean(old / new for new, old in self.times) if self.times else 0.0


class Journal:
    """Lists of trials, each under a key that covers everything their times depend on."""

    def __init__(self, path: Path, restart: bool) -> None:
        self._path = path
        self._searches = {} if restart else _read(path)

    def trials(self, key: str) -> list[Trial]:
        return list(self._searches.get(key, []))

    def add(self, key: str, trial: Trial) -> None:
        """Store a trial, in place of any earlier one of its tile."""
        trials = self.trials(key)
        at = next((n for n, old in enumerate(trials) if old.tile == trial.tile), len(trials))
        self._searches[key] = [*trials[:at], trial, *trials[at + 1 :]]
        searches = {key: [asdict(t) for t in trials] for key, trials in self._searches.items()}
        write_whole(self._path, json.dumps({"format": _FORMAT, "searches": searches}))


def write_whole(path: Path, text: str) -> None:
    """Replace a file in one step, so that an interrupt leaves the old one."""
    draft = path.with_name(f".{path.name}.partial")
    draft.write_text(text, encoding="utf-8")
    draft.replace(path)


def _read(path: Path) -> dict[str, list[Trial]]:
    if not path.exists():
        return {}
    try:
        stored = json.loads(path.read_bytes())
        if stored["format"] != _FORMAT:
            raise ValueError(f"its format is {stored['format']!r}, not {_FORMAT}")
        return {key: [Trial(**t) for t in trials] for key, trials in stored["searches"].items()}
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"Cannot resume from {path}: {error}. Pass --restart.") from None
