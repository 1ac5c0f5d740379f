"""Builds the wheel twice, as two unlike users would, and compares the results."""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from devtasks import building, host
from devtasks.engines import Engine
from longattn.compiler.build import wheel
from longattn.compiler.build.cache import FOLDER_VARIABLE, sha256

_KEPT = host.BUILD / "repro"


@dataclass(frozen=True)
class Circumstances:
    folder: str
    user: int | None  # None is the caller.
    umask: str
    zone: str
    seed: int
    flags: tuple[str, ...]


_FIRST = Circumstances("first", None, "022", "UTC0", 1, ("--jobs=2",))
_SECOND = Circumstances("the second/clone", 4321, "002", "NPT-5:45", 2, ("--jobs=3", "--shuffle=2"))

# The build writes only to a new folder of its own, and so starts with no cache.
_SCRIPT = f"""
set -e
umask "$1"
output=$2
shift 2
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
{FOLDER_VARIABLE}=$scratch "$@" "--output=$output"
"""


def check(engine: Engine, arguments: Sequence[str]) -> None:
    if _git("status", "--porcelain"):
        host.say("both clones are of the last commit: changes since then take no part")
    if engine.name == "local":
        host.say("the local engine cannot vary the user id")
    host.BUILD.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="repro-", dir=host.BUILD) as scratch:
        first, second = (_build(engine, Path(scratch), c, arguments) for c in (_FIRST, _SECOND))
        if first.read_bytes() != second.read_bytes():
            _KEPT.mkdir(exist_ok=True)
            shutil.copyfile(first, _KEPT / "first.whl")
            shutil.copyfile(second, _KEPT / "second.whl")
            where = ", ".join(wheel.differing_members(first, second)) or "the archive's headers"
            raise host.TaskError(f"The two wheels differ in {where}. Both are in {_KEPT}.")
        host.say(f"the two wheels are identical: SHA-256 {sha256(first.read_bytes())}")


def _build(engine: Engine, scratch: Path, how: Circumstances, arguments: Sequence[str]) -> Path:
    clone = scratch / how.folder
    _git("clone", "--quiet", "--no-hardlinks", host.ROOT, clone, umask=int(how.umask, 8))
    output = clone / "dist"
    output.mkdir()
    output.chmod(0o777)  # Another user writes here. The folder above is ours alone.
    command: host.Command = [
        *("sh", "-c", _SCRIPT, "sh", how.umask, output),
        *(*building.COMMAND, *arguments, *how.flags),
    ]
    variables = {"TZ": how.zone, "PYTHONHASHSEED": str(how.seed), "PYTHONDONTWRITEBYTECODE": "1"}
    with engine.toolchain([clone], how.user) as toolchain, host.step(f"build in {how.folder!r}"):
        if toolchain.run(command, clone, variables):
            raise host.TaskError("A build failed, so nothing was compared. The reason is above.")
    return next(output.glob("*.whl"))


def _git(*arguments: str | os.PathLike[str], umask: int = -1) -> str:
    try:
        command = ["git", "-C", host.ROOT, "-c", "advice.detachedHead=false", *arguments]
        return subprocess.check_output(command, text=True, umask=umask)
    except (OSError, subprocess.CalledProcessError) as error:
        raise host.TaskError(f"This task needs git and a clone: {error}") from error
