"""`python -m longattn tune`: search tiles on the user's own pattern, shapes and machine."""

import argparse
import signal

from longattn._cli.children import ChildError
from longattn._cli.tuner import report, session
from longattn._cli.tuner.arguments import add_arguments

__all__ = ["add_arguments", "run"]


def run(options: argparse.Namespace) -> int:
    for stop in (signal.SIGTERM, signal.SIGHUP):  # Unwind, so that the children are stopped too.
        if signal.getsignal(stop) == signal.SIG_DFL:
            signal.signal(stop, signal.default_int_handler)
    try:
        session.tune(options)
    except KeyboardInterrupt:
        report.progress("Interrupted. Run the same command to resume.")
        return 130
    except (ChildError, OSError, TypeError, ValueError) as error:
        report.progress(f"error: {error}")
        return 1
    return 0
