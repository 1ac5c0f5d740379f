"""Virtual environments under build/venvs, each named after what it holds."""

import os
import shutil
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from devtasks import host
from devtasks.requirements import Requirements
from longattn.compiler.build.cache import make_key

FOLDER = host.BUILD / "venvs"


@dataclass(frozen=True)
class Venv:
    """Runs commands on the host, with one environment's programs first on the path."""

    folder: Path

    def run(
        self, command: host.Command, cwd: Path = host.ROOT, env: Mapping[str, str] | None = None
    ) -> int:
        path = os.pathsep.join([str(self.folder / "bin"), os.environ.get("PATH", os.defpath)])
        return host.call(command, cwd, {"PATH": path, **(env or {})})

    def shell(self) -> int:
        return self.run([os.environ.get("SHELL", "bash")], env={"LONGATTN_TOOLCHAIN": "local"})


def toolchain() -> Venv:
    return _ensure("toolchain", [Requirements.read("toolchain.lock")])


def test(torch: str | None = None, python: str | None = None) -> Venv:
    return _ensure("test", [Requirements.read("test.txt").with_torch(torch)], python)


def develop() -> Venv:
    """The toolchain and torch together, with the linters."""
    names = ("toolchain.lock", "test.txt", "develop.txt")
    return _ensure("develop", [Requirements.read(name) for name in names])


def _ensure(name: str, contents: Sequence[Requirements], python: str | None = None) -> Venv:
    python = python or os.path.realpath(sys.executable)
    # The folder is an input because an environment stops working when it is moved.
    key = make_key(python=python, folder=str(FOLDER), texts=[part.text for part in contents])
    folder = FOLDER / f"{name}-{key[:12]}"
    complete = folder / "complete"
    with host.exclusive(folder.name):
        if not complete.exists():
            with host.step(f"set up the {name} environment"):
                shutil.rmtree(folder, ignore_errors=True)
                remedy = "On Debian and Ubuntu, install python3-venv."
                host.check([python, "-m", "venv", folder], remedy)
                for part in contents:
                    part.pip(folder / "bin" / "python", ["install", "--no-compile"])
                complete.touch()
    return Venv(folder)
