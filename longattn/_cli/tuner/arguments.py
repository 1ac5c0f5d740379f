"""The tuner's command line."""

import argparse
import math
from pathlib import Path

from longattn._cli import readers
from longattn._spec.targets import CPU_TARGETS, CUDA


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "pattern", nargs="*", help=f"{readers.PATTERN_HELP}. Several share one choice of tile"
    )
    parser.add_argument(
        "-o", "--output", type=Path, metavar="FILE", help="default: tuning-TARGET.json"
    )
    parser.add_argument(
        "--target",
        choices=[*(target.name for target in CPU_TARGETS), CUDA],
        help="default: the best CPU target of this machine",
    )
    readers.add_options(parser)

    call = parser.add_argument_group("attention call")
    call.add_argument("--batch", type=int, default=1)
    call.add_argument("--heads", type=int, help="default: 12, or the pattern's own")
    call.add_argument("--kv-heads", type=int, help="default: as many as --heads")
    call.add_argument("--dim", type=int, default=64, help="head size; default: %(default)s")
    call.add_argument("--dtype", choices=["float32", "float16", "bfloat16"], default="float32")
    call.add_argument(
        "--transposed", action="store_true", help="inputs are views of (batch, length, heads, dim)"
    )
    call.add_argument(
        "--pass", dest="passes", choices=["forward", "backward", "both"], default="both"
    )

    own = parser.add_argument_group("your own kernel, in place of a pattern")
    own.add_argument("--kernel", type=Path, metavar="FILE.py")
    own.add_argument(
        "--inputs",
        type=Path,
        action="append",
        default=[],
        metavar="FILE",
        help="a .npz or .pt file with a kernel's arguments, by name (repeatable)",
    )
    own.add_argument(
        "--only",
        action="append",
        default=[],
        metavar="GLOB",
        help="of the kernels that the inputs fit, tune those whose names match (repeatable)",
    )

    search = parser.add_argument_group("search")
    search.add_argument(
        "--trials", type=int, default=12, help="candidates per kernel; default: %(default)s"
    )
    search.add_argument(
        "--space",
        action="append",
        default=[],
        metavar="NAME=A,B",
        help="try only these of a parameter's values (repeatable)",
    )
    search.add_argument("--threads", type=int, help="default: as many as torch uses")
    search.add_argument(
        "--seconds", type=_seconds, default=1.0, help="of timing per call; default: %(default)s"
    )
    search.add_argument(
        "--timeout",
        type=_seconds,
        default=120.0,
        help="seconds to build a candidate, and again to measure it; default: %(default)s",
    )
    search.add_argument("--restart", action="store_true", help="forget earlier progress")


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds < 1e6:
        raise argparse.ArgumentTypeError(f"must be a positive number of seconds, got {text!r}")
    return seconds
