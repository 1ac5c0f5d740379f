"""The flags that choose what to build, shared by the command line and the build back end."""

import argparse
import os
import platform
import random
import shlex
import sys
from dataclasses import replace
from pathlib import Path

from longattn._spec.abi import ABI
from longattn._spec.targets import CPU_TARGETS, CUDA
from longattn.compiler import pins
from longattn.compiler.build import driver, package, records, user_kernels
from longattn.compiler.build.cache import Cache
from longattn.compiler.build.errors import BuildError
from longattn.compiler.build.targets import Cpu, Target
from longattn.compiler.build.workers import CompileError, Job

#: The command that the user typed to start this build, where that is not this module's own.
COMMAND_VARIABLE = "LONGATTN_COMMAND"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--target",
        action="append",
        default=[],
        choices=[*(target.name for target in CPU_TARGETS), CUDA],
        help="build for this target (repeatable); default: every CPU target of this processor",
    )
    parser.add_argument(
        "--only",
        action="append",
        default=[],
        metavar="GLOB",
        help="build only the kernels whose names match (repeatable)",
    )
    parser.add_argument(
        "--kernel",
        action="append",
        default=[],
        type=Path,
        metavar="FILE.py",
        help="add a file of your own kernels (repeatable)",
    )
    parser.add_argument(
        "--tuning",
        action="append",
        default=[],
        type=Path,
        metavar="FILE.json",
        help="apply a tuning record after the committed ones (repeatable)",
    )
    parser.add_argument("--cuda", action="store_true", help="add CUDA to the targets")
    parser.add_argument(
        "--cuda-arch",
        action="append",
        default=[],
        metavar="ARCH",
        help="add machine code for a GPU architecture, such as sm_120 (repeatable)",
    )
    parser.add_argument(
        "--cuda-home", type=Path, metavar="DIR", help="use this CUDA toolkit, not the pinned one"
    )
    parser.add_argument(
        "--jobs", type=_positive, metavar="N", help="compile N kernels at once; default: all cores"
    )
    parser.add_argument(
        "--shuffle",
        type=int,
        metavar="SEED",
        help="compile in random order: the bytes are the same",
    )


def wants_cuda(options: argparse.Namespace) -> bool:
    return bool(options.cuda or options.cuda_arch or options.cuda_home or CUDA in options.target)


def planned(options: argparse.Namespace, alone: bool = False) -> tuple[list[Job], dict[str, str]]:
    """Return the jobs that the flags ask for, and the tuning records that shaped them.

    The user's kernels come `alone`, or after longattn's.
    """
    targets = _targets(options)
    if options.kernel:
        pins.check(pins.TVM)
    own = [job for path in options.kernel for job in user_kernels.jobs(path, targets)]
    jobs = own if alone else [*driver.plan(targets), *own]
    jobs, tuning = records.apply(jobs, options.tuning, committed=not alone)
    return driver.select(jobs, options.only), tuning


def describe_kernels(options: argparse.Namespace) -> dict[str, dict[str, object]]:
    """Return each kernel's tile, search space, cache key and interface, by target and name."""
    listing: dict[str, dict[str, object]] = {target.name: {} for target in _targets(options)}
    for job in planned(options)[0]:
        space = {name: list(values) for name, values in job.kernel.space.items()}
        entry: dict[str, object] = {"tile": dict(job.kernel.tile), "space": space, "key": job.key()}
        if job.file:
            entry["interface"] = job.kernel.interface
        listing[job.target.name][job.kernel.name] = entry
    return listing


def build_kernels(
    options: argparse.Namespace, cache: Cache, alone: bool = False
) -> dict[str, bytes]:
    """Return the libraries and the manifest that the flags ask for, by file name."""
    jobs, tuning = planned(options, alone)
    if options.shuffle is not None:
        random.Random(options.shuffle).shuffle(jobs)
    settings = driver.Settings(cache)
    settings = replace(settings, processes=options.jobs or settings.processes)
    try:
        return driver.build(jobs, settings, tuning, package.ABI if alone else ABI)
    except CompileError as error:
        command = _retry(error.args[1], options, cache)
        raise BuildError(f"{error}\nTo retry it alone: {command}") from None


def _retry(job: Job, options: argparse.Namespace, cache: Cache) -> str:
    """Return a command that builds one job as this build did, and replaces nothing that it made."""
    flags = ["--target", job.target.name, "--only", job.kernel.name]
    flags += [f"--kernel={path.resolve()}" for path in options.kernel]
    flags += [
        f"--tuning={x.resolve()}" for x in options.tuning if records.target_of(x) == job.target.name
    ]
    if job.target.name == CUDA:
        flags += [f"--cuda-arch={each}" for each in options.cuda_arch]
        flags += [f"--cuda-home={options.cuda_home.resolve()}"] if options.cuda_home else []
    if command := os.environ.get(COMMAND_VARIABLE):
        return f"{command} {shlex.join(flags)}"
    module = [sys.executable, "-m", "longattn.compiler", "kernels"]
    return shlex.join([*module, *flags, f"--output={cache.folder / 'retry'}"])


def _targets(options: argparse.Namespace) -> list[Target]:
    names = options.target or [t.name for t in CPU_TARGETS if t.machine == platform.machine()]
    if not names:
        raise BuildError(
            f"longattn has kernels for x86-64 and aarch64, and this is {platform.machine()}."
        )
    targets: list[Target] = [Cpu.named(name) for name in dict.fromkeys(names) if name != CUDA]
    if wants_cuda(options):
        from longattn.compiler.build.cuda.target import Cuda

        targets.insert(0, Cuda.find(options.cuda_home, options.cuda_arch))  # The slowest first.
    return targets


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number from 1 up, got {text!r}")
    return int(text)
