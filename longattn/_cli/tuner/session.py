"""One run of the tuner, from its checked options to a record."""

import argparse
import hashlib
import json
import os
import platform
import re
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from longattn._cli import own_calls
from longattn._cli.children import ChildError
from longattn._cli.tuner import report, workloads
from longattn._cli.tuner.bench import Bench
from longattn._cli.tuner.journal import Journal, Times, Trial, write_whole
from longattn._cli.tuner.search import Search, Space, winner
from longattn._cli.workload import Workload
from longattn._spec.kernel import Parameters
from longattn._spec.records import TuningRecord
from longattn._spec.targets import CPU_TARGETS, CUDA
from longattn.patterns._indices import whole
from longattn.runtime import _targets

#: Larger batches would follow a good result too late.
_MOST_BUILDS = 4


@dataclass(frozen=True)
class Subject:
    """A kernel to tune, and the calls that launch it."""

    name: str
    default: Parameters
    space: Space
    calls: Sequence[Workload]
    library: Sequence[str]  # Every kernel that those calls need.
    key: str  # For the journal.


def tune(options: argparse.Namespace) -> None:
    if bool(options.pattern) == bool(options.kernel) or bool(options.kernel) != bool(
        options.inputs
    ):
        raise ValueError("Pass either a pattern, such as window:256, or --kernel with --inputs.")
    target = _target(options.target)
    output = options.output or Path(f"tuning-{target}.json")
    if output.suffix != ".json" or output.is_dir():
        raise ValueError(f"--output must name a .json file, got {output}.")
    output.parent.mkdir(parents=True, exist_ok=True)
    journal = Journal(output.with_suffix(".progress"), options.restart)
    budget = whole("--trials", options.trials, least=1)
    threads = torch.get_num_threads() if options.threads is None else options.threads
    flags = [f"--kernel={options.kernel}"] if options.kernel else []

    with tempfile.TemporaryDirectory(prefix="longattn-") as folder:
        bench = Bench(target, flags, Path(folder), whole("--threads", threads, 1), options.timeout)
        subjects = _subjects(options, bench)
        results = [_search(each, bench, journal, budget, options.seconds) for each in subjects]

    tiles, speedups = {}, {}
    for subject, (default, trials) in zip(subjects, results, strict=True):
        chosen = winner(trials)
        tiles[subject.name] = (chosen or default).tile
        speedups[subject.name] = round(chosen.speedup, 3) if chosen else 1.0
        print(f"\n{report.table(subject.name, default, trials, chosen)}")
    labels = [call.label for subject in subjects for call in subject.calls if call.timed]
    measured = {"on": _machine(bench), "calls": list(dict.fromkeys(labels)), "speedups": speedups}
    write_whole(output, TuningRecord(target, tiles, measured).to_json())
    own = f" --kernel {options.kernel}" if options.kernel else ""
    print(f"\nWrote {output}. To use it: invoke build{own} --tuning {output}")


def _target(requested: str | None) -> str:
    if requested == CUDA:
        if not torch.cuda.is_available():
            raise ValueError("Tuning for CUDA needs a GPU, and torch finds none.")
        return CUDA
    machine = _targets.this_machine()
    choice = _targets.choose(machine, [target.name for target in CPU_TARGETS], requested)
    if choice.target is None:
        name = requested or CPU_TARGETS[-1].name
        raise ValueError(f"{name} cannot be timed on this machine: {choice.rejected[name]}.")
    return choice.target


def _subjects(options: argparse.Namespace, bench: Bench) -> list[Subject]:
    calls = [] if options.kernel else list(workloads.for_patterns(options))
    catalogue = bench.catalogue()  # This also checks a user's kernel file.
    interfaces = {name: x["interface"] for name, x in catalogue.items() if "interface" in x}
    for inputs in options.inputs:
        calls += own_calls.from_file(options.kernel, interfaces, inputs, options.only)
    device, extended = torch.device(bench.device), bench.extended
    launches = [(call, *call.kernels(device, extended)) for call in calls]
    names = dict.fromkeys(name for call, _, names in launches if call.timed for name in names)
    spaces = {name: catalogue[name]["space"] for name in names if name in catalogue}
    subjects = []
    for name, space in _narrowed(spaces, options.space).items():
        users = [(call, [*before, *during]) for call, before, during in launches if name in during]
        mine = [call for call, _ in users]
        library = sorted({kernel for _, kernels in users for kernel in kernels})
        code = [catalogue.get(kernel, {}).get("key") for kernel in library]
        facts = json.dumps([name, code, workloads.fingerprint(mine), _machine(bench)])
        key = hashlib.sha256(facts.encode()).hexdigest()
        subjects.append(Subject(name, catalogue[name]["tile"], space, mine, library, key))
    if not subjects:
        remedy = " Give the file a TILE and a SPACE." if options.kernel else ""
        raise ValueError(f"No kernel that is launched has a tile to search: {list(names)}.{remedy}")
    return subjects


def _narrowed(spaces: dict[str, Any], requests: Sequence[str]) -> dict[str, Space]:
    """Apply `--space`, and drop the kernels that have nothing to search."""
    spaces = {kernel: dict(space) for kernel, space in spaces.items() if space}
    for request in requests:
        name, _, listed = request.partition("=")
        wanted = [value.strip() for value in listed.split(",")]
        owners = [space for space in spaces.values() if name in space]
        if not owners or any(set(wanted) - set(map(str, space[name])) for space in owners):
            raise ValueError(f"--space must choose from {json.dumps(spaces)}, got {request!r}.")
        for space in owners:
            space[name] = [value for value in space[name] if str(value) in wanted]
    return dict(spaces)


def _search(
    subject: Subject, bench: Bench, journal: Journal, budget: int, seconds: float
) -> tuple[Trial, list[Trial]]:
    """Return the default's trial, and the candidates'."""
    report.progress(f"{subject.name} for {bench.target}: building, and computing the oracle")
    built = bench.build_default(subject.library)
    cases = bench.folder / "cases.pt"
    torch.save([(call, call.expected()) for call in subject.calls], cases)
    report.progress(f"  [default] {report.tile_text(subject.default)}")
    try:
        default = Trial(subject.default, bench.measure(built, cases, seconds))
    except ChildError as error:
        raise ChildError(f"The default tile of {subject.name} failed: {error}") from None

    def measure(tiles: Sequence[Parameters], longer: bool) -> Iterator[Times | ChildError]:
        # Builds share the cores with each other, but never with a measurement.
        for build in bench.build_candidates(subject.library, subject.name, tiles):
            try:
                time = seconds * (3 if longer else 1)
                yield bench.measure(build, cases, time) if isinstance(build, Path) else build
            except ChildError as error:
                yield error

    search = Search(subject.default, subject.space, measure, journal, subject.key, bench.limit)
    return default, search.run(budget, min(len(os.sched_getaffinity(0)), _MOST_BUILDS))


def _machine(bench: Bench) -> str:
    if bench.target == CUDA:
        return torch.cuda.get_device_name()
    model = re.search(r"^model name\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return f"{model[1] if model else platform.machine()}, threads: {bench.threads}"
