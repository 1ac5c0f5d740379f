"""Applies tuning records to a build. A build reads records and never makes one."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from longattn._spec.kernel import Kernel, Parameters
from longattn._spec.records import TuningRecord
from longattn._spec.targets import CPU_TARGETS, CUDA
from longattn.compiler.build.cache import sha256
from longattn.compiler.build.errors import BuildError
from longattn.compiler.build.workers import Job

#: Every build applies these. They lie inside the package, so wheels and source archives hold them.
COMMITTED = Path(__file__).parents[1] / "tuning"

_REMEDY = "Run the tuner again, or drop the record."


def apply(
    jobs: Sequence[Job], extra: Sequence[Path] = (), committed: bool = True
) -> tuple[list[Job], dict[str, str]]:
    """Return the jobs with their tuned tiles, and the SHA-256 of each record used, by name.

    The committed records come first, by name, then `extra`. A later record overrides an earlier.
    """
    ours = [(f"{COMMITTED.name}/{x.name}", x) for x in COMMITTED.glob("*.json") if committed]
    tuned = list(jobs)
    used: dict[str, str] = {}
    for name, path in [*sorted(ours), *((path.name, path) for path in extra)]:
        data, record = _read(path)
        places = {j.kernel.name: at for at, j in enumerate(jobs) if j.target.name == record.target}
        if not places and path in extra:
            raise BuildError(
                f"{path} is for {record.target}, which this build does not have. "
                f"Add --target {record.target}, or drop the record."
            )
        if not places:
            continue
        if used.setdefault(name, sha256(data)) != sha256(data):
            raise BuildError(f"Two tuning records are called {name}. Rename one of them.")
        for kernel, tile in record.tiles.items():
            if kernel not in places:
                raise BuildError(
                    f"{path} tunes {kernel}, and {record.target} has no such kernel. "
                    f"If it is your own, add --kernel FILE. {_REMEDY}"
                )
            job = jobs[places[kernel]]
            tuned[places[kernel]] = replace(job, kernel=_with_tile(job.kernel, tile, path))
    return tuned, used


def target_of(path: Path) -> str:
    return _read(path)[1].target


def _read(path: Path) -> tuple[bytes, TuningRecord]:
    try:
        data = path.read_bytes()
        record = TuningRecord.from_json(data)
    except OSError as error:
        raise BuildError(f"Cannot read the tuning record {path}: {error.strerror}.") from error
    except ValueError as error:
        raise BuildError(f"{path} is not a usable tuning record: {error}. {_REMEDY}") from error
    if record.target not in (CUDA, *(target.name for target in CPU_TARGETS)):
        raise BuildError(f"{path} is for the unknown target {record.target!r}. {_REMEDY}")
    return data, record


def _with_tile(kernel: Kernel, tile: Parameters, path: Path) -> Kernel:
    """Accept only what the kernel declares: a generator need not survive other values."""
    for name, value in tile.items():
        if name not in kernel.tile:
            raise BuildError(
                f"{path} sets {name!r}, and the tile of {kernel.name} has "
                f"{', '.join(kernel.tile) or 'no parameters'}. {_REMEDY}"
            )
        allowed = list(dict.fromkeys([*kernel.space.get(name, ()), kernel.tile[name]]))
        if type(value) not in (int, str) or value not in allowed:
            raise BuildError(
                f"{path} sets {name} to {value!r}, and {kernel.name} allows {allowed}. {_REMEDY}"
            )
    return replace(kernel, tile={**kernel.tile, **tile})
