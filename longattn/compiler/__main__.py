"""`python -m longattn.compiler`: build in this environment, which must hold the pinned tools."""

import argparse
import json
import sys
from pathlib import Path

from longattn.compiler.build import driver, emit, options, package, wheel
from longattn.compiler.build.cache import Cache, sha256, write_atomically
from longattn.compiler.build.errors import BuildError, exit_on_failure


def _kernels(chosen: argparse.Namespace) -> None:
    files = options.build_kernels(chosen, Cache.default())
    driver.write_folder(files, chosen.output)
    print(f"wrote {', '.join(files)} to {chosen.output}")


def _wheel(chosen: argparse.Namespace) -> None:
    path = wheel.write_wheel(options.build_kernels(chosen, Cache.default()), chosen.output)
    data = path.read_bytes()
    print(f"wrote {path}: {len(data) / 1e6:.1f} MB, SHA-256 {sha256(data)}")


def _package(chosen: argparse.Namespace) -> None:
    if not chosen.kernel or chosen.output is None:
        raise BuildError("A package needs its kernels and its folder: --kernel FILE --output DIR.")
    package.check_folder(chosen.output)
    package.write(options.build_kernels(chosen, Cache.default(), alone=True), chosen.output)
    print(f"wrote the package {chosen.output}")


def _emit(chosen: argparse.Namespace) -> None:
    if not chosen.kernel and not chosen.only:
        raise BuildError("Say which kernels to show: --kernel FILE, or --only NAME.")
    chosen.cuda |= chosen.form in emit.CUDA_FORMS
    jobs, _ = options.planned(chosen, alone=bool(chosen.kernel))
    for name, text in emit.texts(jobs, chosen.form, Cache.default()):
        if chosen.output:
            write_atomically(chosen.output / name, text.encode())
            print(f"wrote {chosen.output / name}")
        else:
            print(f"==> {name} <==", file=sys.stderr, flush=True)
            print(text, flush=True)


def _list(chosen: argparse.Namespace) -> None:
    print(json.dumps(options.describe_kernels(chosen), indent=1))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m longattn.compiler")
    commands = parser.add_subparsers(dest="command", required=True)
    for run, summary, output in (
        (_kernels, "write the libraries and their manifest", wheel.ROOT / wheel.KERNELS),
        (_wheel, "write a wheel", Path("dist")),
        (_package, "write your own kernels and their runtime as an importable package", None),
        (_emit, "show the code that kernels become, or with --output write it to files", None),
        (_list, "print each kernel's tile and search space, as JSON", None),
    ):
        command = commands.add_parser(run.__name__[1:], help=summary, description=summary)
        command.set_defaults(run=run)
        if run is _emit:
            command.add_argument("form", choices=emit.FORMS)
        if run is not _list:
            usage = "default: %(default)s" if output else None
            command.add_argument("--output", type=Path, default=output, metavar="DIR", help=usage)
        options.add_arguments(command)
    return parser


def main() -> None:
    chosen = _parser().parse_args()
    with exit_on_failure():
        chosen.run(chosen)


if __name__ == "__main__":
    main()
