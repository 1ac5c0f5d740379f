"""`python -m longattn.compiler`: build the kernels in this environment."""

import argparse
import platform
import sys
from dataclasses import replace
from pathlib import Path

from longattn._spec import CPU_TARGETS
from longattn.compiler import build, sources
from longattn.compiler.errors import BuildError
from longattn.compiler.targets import Cpu


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m longattn.compiler")
    commands = parser.add_subparsers(dest="command", required=True)
    kernels = commands.add_parser("kernels", help="write libraries and their manifest to a folder")
    kernels.add_argument("--output", type=Path, default=sources.PACKAGE / "_kernels")
    kernels.add_argument("--target", action="append", default=[])
    kernels.add_argument("--only", action="append", default=[], metavar="GLOB")
    kernels.add_argument("--jobs", type=int)
    return parser


def main() -> None:
    options = _parser().parse_args()
    names = options.target or [t.name for t in CPU_TARGETS if t.machine == platform.machine()]
    settings = build.Settings()
    if options.jobs:
        settings = replace(settings, processes=options.jobs)
    try:
        jobs = build.plan([Cpu.named(name) for name in dict.fromkeys(names)], options.only)
        build.write_folder(build.build(jobs, settings), options.output)
    except BuildError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
