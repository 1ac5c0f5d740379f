"""What a relative path means. `scripts/dev` moves to the checkout, and its caller may not."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from devtasks import host

#: Where the user stands. The variable is for this process alone, not for those that it starts.
CALLER = Path(os.environ.pop("LONGATTN_CALLER", ".")).resolve()


def existing_file(name: str, caller_first: bool = False) -> Path:
    return _existing(name, "file", Path.is_file, caller_first)


def existing_folder(name: str, caller_first: bool = False) -> Path:
    return _existing(name, "folder", Path.is_dir, caller_first)


def to_write(name: str | Path) -> Path:
    return (CALLER / name).resolve()


@contextlib.contextmanager
def mountable(folder: Path) -> Iterator[None]:
    """Make a folder to write in. If it stays empty it goes again, as Python would import it."""
    is_new = not os.path.lexists(folder)
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise host.TaskError(f"Cannot make the folder {folder}: {error.strerror}.") from error
    try:
        yield
    finally:
        if is_new and not any(folder.iterdir()):
            folder.rmdir()


def working_folder(arguments: Sequence[str], default: Path) -> Path:
    """Return the caller's folder if a program's arguments name a file that is only there."""
    names = [*arguments, *(argument.partition("=")[2] for argument in arguments)]
    is_file = os.path.isfile  # Unlike Path's, it takes any text.
    elsewhere = any(is_file(CALLER / name) and not is_file(default / name) for name in names)
    return CALLER if elsewhere else default


def _existing(name: str, kind: str, exists: Callable[[Path], bool], caller_first: bool) -> Path:
    starts = (CALLER, Path.cwd()) if caller_first else (Path.cwd(), CALLER)
    found = list(dict.fromkeys((s / name).resolve() for s in starts if exists(s / name)))
    if not found:
        raise host.TaskError(f"There is no {kind} at {name}. Check the path.")
    if len(found) > 1:
        host.say(f"{name} is taken as {found[0]}. For {found[1]}, write that path")
    return found[0]
