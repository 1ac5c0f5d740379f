"""Builds and measures candidates in child processes, so that none can stop a search."""

import contextlib
import json
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from longattn._cli.children import ChildError, Running, compiler, started
from longattn._cli.tuner.measure import Order
from longattn._spec.kernel import Parameters
from longattn._spec.records import TuningRecord
from longattn._spec.targets import CUDA
from longattn.runtime._targets import TARGET_VARIABLE, choose, this_machine

#: Page faults on new outputs would add the same noise to every candidate.
_KEEP_FREED_PAGES = {
    "GLIBC_TUNABLES": f"glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold={2**40}",
    "MIMALLOC_PURGE_DELAY": "-1",
}


@dataclass(frozen=True)
class Bench:
    """Builds and measures tiles for one target, in a scratch folder."""

    target: str
    flags: Sequence[str]  # More flags for every build.
    folder: Path
    threads: int
    limit: float

    @property
    def device(self) -> str:
        return "cuda" if self.target == CUDA else "cpu"

    @property
    def _requested(self) -> str:
        """The builds hold one target. Its extension is used too, unless the user rules that out."""
        requested = os.environ.get(TARGET_VARIABLE, "")
        return requested if self.target in (CUDA, requested) else ""

    @property
    def extended(self) -> bool:
        """Whether the measurements use the target's extension."""
        return choose(this_machine(), [self.target], self._requested).extension is not None

    def catalogue(self) -> dict[str, dict[str, Any]]:
        """Return the `tile`, `space` and cache `key` of every kernel, by name."""
        with self._compiler("list", [], None) as wait:
            return json.loads(wait())[self.target]

    def build_default(self, kernels: Sequence[str]) -> Path:
        with self._build("default", kernels, [], None) as wait:
            wait()
        return self.folder / "default"

    def build_candidates(
        self, kernels: Sequence[str], name: str, tiles: Sequence[Parameters]
    ) -> list[Path | ChildError]:
        """Build all at once, and return each one's folder or failure."""
        results: list[Path | ChildError] = []
        with contextlib.ExitStack() as stack:
            waits = {}
            for number, tile in enumerate(tiles):
                record = self.folder / f"candidate{number}.json"
                record.write_text(TuningRecord(self.target, {name: tile}).to_json())
                build = self._build(record.stem, kernels, [f"--tuning={record}"], self.limit)
                waits[self.folder / record.stem] = stack.enter_context(build)
            for folder, wait in waits.items():
                try:
                    wait()
                    results.append(folder)
                except ChildError as error:
                    results.append(type(error)(f"not built: {error}"))
        return results

    def measure(self, build: Path, cases: Path, seconds: float) -> list[list[float]]:
        """Check a build, and return its seconds and the default's for each timed case."""
        answer, limit = self.folder / "times.json", self.limit
        answer.unlink(missing_ok=True)
        folders = str(build), str(self.folder / "default")
        order = Order(str(cases), *folders, self.device, self.threads, seconds, limit, str(answer))
        variables = _KEEP_FREED_PAGES | {TARGET_VARIABLE: self._requested}
        with started(
            ["-m", "longattn._cli.tuner", json.dumps(asdict(order))], limit, variables
        ) as wait:
            wait()
        if not answer.exists():
            raise ChildError("exited before it had measured anything")
        return json.loads(answer.read_text())

    def _build(
        self, name: str, kernels: Sequence[str], flags: Sequence[str], limit: float | None
    ) -> Running:
        only = [f"--only={kernel}" for kernel in kernels]
        return self._compiler("kernels", [*only, *flags, f"--output={self.folder / name}"], limit)

    def _compiler(self, command: str, flags: Sequence[str], limit: float | None) -> Running:
        arguments = [command, f"--target={self.target}", *self.flags, *flags]
        return compiler(arguments, limit)
