"""`python -m longattn COMMAND`."""

import argparse
import importlib
import sys

#: Each command's module has `add_arguments(parser)` and `run(arguments) -> exit status`.
_COMMANDS = {
    "check": ("longattn._cli.check", "run a file of your own kernels against its reference"),
    "doctor": ("longattn._cli.doctor", "show versions and kernels, and run a self-test"),
    "show": ("longattn._cli.show", "draw a pattern in the terminal or as a PNG, with its density"),
    "tune": ("longattn._cli.tuner", "search for the fastest tiles on your own pattern and shapes"),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m longattn")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, (module, summary) in _COMMANDS.items():
        subparser = commands.add_parser(name, help=summary, description=summary)
        if name in sys.argv[1:2]:  # Import no more than is needed: torch takes seconds.
            command = importlib.import_module(module)
            command.add_arguments(subparser)
            subparser.set_defaults(run=command.run)
    arguments = parser.parse_args()
    sys.exit(arguments.run(arguments))


if __name__ == "__main__":
    main()
