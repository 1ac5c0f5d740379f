"""`python -m longattn.compiler`: build in this environment, which must hold the pinned tools."""

import argparse
import json
from pathlib import Path

from longattn.compiler.build import driver, options, wheel
from longattn.compiler.build.cache import Cache, sha256
from longattn.compiler.build.errors import exit_on_failure


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m longattn.compiler")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary, output in (
        ("kernels", "write the libraries and their manifest", wheel.ROOT / wheel.KERNELS),
        ("wheel", "write a wheel", Path("dist")),
    ):
        command = commands.add_parser(name, help=summary, description=summary)
        command.add_argument(
            "--output", type=Path, default=output, metavar="DIR", help="default: %(default)s"
        )
        options.add_arguments(command)
    summary = "print each kernel's tile and search space, as JSON"
    options.add_arguments(commands.add_parser("list", help=summary, description=summary))
    return parser


def main() -> None:
    chosen = _parser().parse_args()
    with exit_on_failure():
        if chosen.command == "list":
            print(json.dumps(options.describe_kernels(chosen), indent=1))
            return
        files = options.build_kernels(chosen, Cache.default())
        if chosen.command == "kernels":
            driver.write_folder(files, chosen.output)
            print(f"wrote {', '.join(files)} to {chosen.output}")
        else:
            path = wheel.write_wheel(files, chosen.output)
            data = path.read_bytes()
            print(f"wrote {path}: {len(data) / 1e6:.1f} MB, SHA-256 {sha256(data)}")


if __name__ == "__main__":
    main()
