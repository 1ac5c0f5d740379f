"""Results on disk, one record per suite, so that suites can be run one at a time."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from harness.figures import Curves, Figure

VERSION = 1
#: Ends the name of a suite's record if it was held to AVX2.
AVX2 = ", AVX2"
ROOT = Path(__file__).resolve().parents[3]
#: What was measured in this checkout.
LATEST = ROOT / "build" / "bench" / "results.json"
#: What docs/performance.md shows.
PUBLISHED = ROOT / "docs" / "performance.json"


@dataclass(frozen=True)
class Record:
    hardware: str
    seconds: float
    figures: list[Figure]
    curves: list[Curves]


def load(path: Path) -> dict[str, Record]:
    if not path.exists():
        return {}
    stored = json.loads(path.read_text())
    if stored["version"] != VERSION:
        raise ValueError(
            f"{path} must have version {VERSION}, got {stored['version']}. "
            "Delete it and run the suites again."
        )
    return {
        name: Record(
            record["hardware"],
            record["seconds"],
            [Figure(**figure) for figure in record["figures"]],
            [Curves(**curves) for curves in record["curves"]],
        )
        for name, record in stored["suites"].items()
    }


def save(path: Path, records: dict[str, Record]) -> None:
    suites = {name: asdict(record) for name, record in records.items()}
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(".partial")
    draft.write_text(json.dumps({"version": VERSION, "suites": suites}, indent=1) + "\n")
    draft.replace(path)
