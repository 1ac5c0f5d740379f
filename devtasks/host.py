"""The checkout's folders, and running commands on the host."""

import contextlib
import fcntl
import os
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from invoke.exceptions import Exit

ROOT = Path(__file__).resolve().parents[1]
#: Where the tasks write. In the toolchain image, the sources at ROOT are not the user's.
_WORKSPACE = Path(os.environ.get("LONGATTN_WORKSPACE") or ROOT).resolve()
BUILD = _WORKSPACE / "build"
DIST = _WORKSPACE / "dist"
DOCKER = ROOT / "docker"
SHELL_COMMANDS = DOCKER / "bin"
TOOLCHAIN_VARIABLE = "LONGATTN_TOOLCHAIN"  # Set in the toolchain's image, and in its shells.

Command = Sequence[str | Path]


class TaskError(Exit):
    """Ends a task with a short message, which gives the next step, and no traceback."""

    def __init__(self, message: str) -> None:
        super().__init__(f"error: {message}", code=1)


def say(line: str) -> None:
    try:
        print(f"==> {line}", flush=True)
    except BrokenPipeError:  # The reader, `head` say, has left. Stop as other commands do.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(128 + signal.SIGPIPE)


@contextlib.contextmanager
def step(title: str) -> Iterator[None]:
    """Announce a long step, and how long it took."""
    say(title)
    start = time.monotonic()
    yield
    say(f"{title}: {time.monotonic() - start:.0f} s")


def environment(more: Mapping[str, str] | None = None) -> dict[str, str]:
    """Return the variables for another Python's process."""
    inherited = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "PYTHONHOME")}
    return inherited | dict(more or {})


def call(command: Command, cwd: Path = ROOT, env: Mapping[str, str] | None = None) -> int:
    """Run a command with more variables in its environment, and return its exit status."""
    try:
        return subprocess.call(command, cwd=cwd, env=environment(env))
    except FileNotFoundError as error:
        raise TaskError(f"Cannot find {error.filename}. Install it, and try again.") from error


def check(command: Command, remedy: str, cwd: Path = ROOT) -> None:
    if status := call(command, cwd):
        shown = shlex.join(map(str, command[:4])) + " ..." * (len(command) > 4)
        raise TaskError(f"`{shown}` failed with status {status}. {remedy}")


def passed_through() -> list[str]:
    """Return the arguments after `--`, as they were typed. Invoke would join them with spaces."""
    return sys.argv[sys.argv.index("--") + 1 :] if "--" in sys.argv else []


@contextlib.contextmanager
def exclusive(name: str) -> Iterator[None]:
    """Wait while another task in this checkout holds the same name."""
    BUILD.mkdir(exist_ok=True)
    with (BUILD / f".{name}.lock").open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield
