"""The build driver: kernel generators, to objects, to one library per target, to a manifest."""

import json
import os
import sys
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path

from longattn._spec.abi import ABI
from longattn._spec.manifest import MANIFEST_FILE, MANIFEST_FORMAT, Library, Manifest
from longattn._version import __version__
from longattn.compiler.build.cache import Cache, make_key, sha256, write_atomically
from longattn.compiler.build.errors import BuildError
from longattn.compiler.build.targets import Target
from longattn.compiler.build.workers import Job, compile_all


def _print_progress(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


@dataclass(frozen=True)
class Settings:
    """How a build runs. Nothing here affects the bytes that it makes."""

    cache: Cache = field(default_factory=Cache.default)
    processes: int = field(default_factory=lambda: len(os.sched_getaffinity(0)))
    report: Callable[[str], None] = _print_progress


def plan(targets: Sequence[Target], only: Sequence[str] = ()) -> list[Job]:
    """List the catalogues' kernels for each target, or those that match one of the globs."""
    return select([Job(each, kernel) for each in targets for kernel in each.catalogue()], only)


def select(jobs: Sequence[Job], only: Sequence[str]) -> list[Job]:
    """Keep the jobs whose kernels match one of the globs, or all if there is no glob."""
    for glob in only:
        if not any(fnmatchcase(job.kernel.name, glob) for job in jobs):
            names = ", ".join(sorted({job.kernel.name for job in jobs}))
            raise BuildError(f"No kernel matches {glob!r}. The kernels are: {names}.")
    return [job for job in jobs if any(fnmatchcase(job.kernel.name, g) for g in only or ["*"])]


def build(
    jobs: Sequence[Job], settings: Settings, tuning: Mapping[str, str] | None = None, abi: int = ABI
) -> dict[str, bytes]:
    """Return the libraries and their manifest, by file name. The jobs' order does not matter."""
    if repeated := [name for name, count in Counter(map(str, jobs)).items() if count > 1]:
        raise BuildError(f"Two kernels have the same name: {repeated[0]}. Rename one of them.")
    targets = {job.target.name: job.target for job in jobs}
    toolchain = {k: v for target in targets.values() for k, v in target.toolchain().items()}
    compiled = list(zip(jobs, _objects(jobs, settings), strict=True))

    files, libraries = {}, []
    for name, target in sorted(targets.items()):
        members = [(job.kernel, code) for job, code in compiled if job.target.name == name]
        file = f"longattn_{name}.so"
        files[file] = _link(target, {kernel.name: code for kernel, code in members}, settings)
        tiles = {kernel.name: dict(kernel.tile) for kernel, _ in members}
        digest = sha256(files[file])
        libraries.append(Library(file, name, target.machine, digest, tiles, target.architectures))
    kernels = [job.kernel for job in jobs]
    interfaces = {each.name: each.interface for each in kernels if each.interface is not None}
    manifest = Manifest(__version__, abi, libraries, toolchain, dict(tuning or {}), interfaces)
    text = json.dumps({"format": MANIFEST_FORMAT, **asdict(manifest)}, indent=1, sort_keys=True)
    return {**files, MANIFEST_FILE: f"{text}\n".encode()}


def write_folder(files: Mapping[str, bytes], folder: Path) -> None:
    """Put a build where the runtime can load it, in place of the one that was there."""
    stale = _listed_libraries(folder) - set(files)
    for name, data in files.items():
        write_atomically(folder / name, data)
    for name in stale:
        (folder / name).unlink(missing_ok=True)


def _listed_libraries(folder: Path) -> set[str]:
    try:
        manifest = Manifest.from_json((folder / MANIFEST_FILE).read_text(encoding="utf-8"))
    except (OSError, ValueError):
        return set()
    return {Path(library.file).name for library in manifest.libraries}


def _objects(jobs: Sequence[Job], settings: Settings) -> list[bytes]:
    found = {i: code for i, job in enumerate(jobs) if (code := settings.cache.get(job.key()))}
    missing = [i for i in range(len(jobs)) if i not in found]
    settings.report(f"{len(jobs)} kernels: {len(found)} cached, {len(missing)} to compile")
    results = compile_all([jobs[i] for i in missing], settings.cache, settings.processes)
    for count, (position, code, seconds) in enumerate(results, 1):
        index = missing[position]
        found[index] = code
        settings.report(f"[{count}/{len(missing)}] compiled {jobs[index]} in {seconds:.1f} s")
    return [found[i] for i in range(len(jobs))]


def _link(target: Target, objects: Mapping[str, bytes], settings: Settings) -> bytes:
    def make() -> bytes:
        settings.report(f"linking {target.name}")
        return target.link(objects, settings.cache.folder)

    digests = {name: sha256(code) for name, code in objects.items()}
    return settings.cache.get_or_make(make_key(objects=digests, link=target.link_inputs()), make)
