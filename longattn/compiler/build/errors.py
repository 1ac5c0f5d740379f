"""The build's one exception, and running a tool so that its failure becomes one."""

import contextlib
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

_SHOWN_LINES = 30


class BuildError(Exception):
    """A build cannot go on. The message says why, and what to do next."""


@contextlib.contextmanager
def exit_on_failure() -> Iterator[None]:
    """End the process with a short message, not a traceback, if a build cannot go on."""
    try:
        yield
    except BuildError as error:
        sys.exit(f"error: {error}")
    except OSError as error:
        sys.exit(f"error: {error}. Check the disk's free space and permissions, and build again.")
    except KeyboardInterrupt:
        sys.exit("Interrupted. The next build goes on from here.")


def run_tool(
    command: Sequence[str | Path],
    cwd: Path | None = None,
    env: Mapping[str, str] | None = None,
) -> str:
    """Run a command and return what it printed."""
    name = Path(command[0]).name
    try:
        result = subprocess.run(
            command, cwd=cwd, env=env, capture_output=True, text=True, errors="replace"
        )
    except OSError as error:
        raise BuildError(f"Cannot run {command[0]}: {error.strerror}.") from error
    if result.returncode:
        tail = "\n".join((result.stdout + result.stderr).splitlines()[-_SHOWN_LINES:])
        raise BuildError(f"{name} failed with status {result.returncode}:\n{tail}")
    return result.stdout
