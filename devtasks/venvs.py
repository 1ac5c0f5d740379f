"""Virtual environments under build/venvs, each named after what it holds."""

import os
import shlex
import shutil
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from devtasks import host
from devtasks.pip import Python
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
        # Packages are installed with no bytecode. If none is kept, every process compiles torch.
        variables = {"PATH": _first_on_path(self.folder / "bin"), "PYTHONDONTWRITEBYTECODE": ""}
        return host.call(command, cwd, variables | dict(env or {}))

    def shell(self, cwd: Path, env: Mapping[str, str]) -> int:
        """Set the path again after ~/.bashrc, where conda and pyenv put their Python first."""
        cuda = self.folder.glob("lib/python3*/site-packages/nvidia/cu13/bin")
        ours = os.pathsep.join(map(str, [host.SHELL_COMMANDS, self.folder / "bin", *cuda]))
        variables = {**env, "PATH": _first_on_path(ours), host.TOOLCHAIN_VARIABLE: "local"}
        with tempfile.NamedTemporaryFile("w") as start:
            start.write("[ ! -f ~/.bashrc ] || . ~/.bashrc\n")
            start.write(f'PATH={shlex.quote(ours)}:$PATH PS1="(longattn) $PS1"\n')
            start.flush()
            return self.run(["bash", "--rcfile", start.name], cwd, variables)


def _first_on_path(folders: str | Path) -> str:
    return f"{folders}{os.pathsep}{os.environ.get('PATH', os.defpath)}"


def toolchain() -> Venv:
    return _ensure("toolchain", [Requirements.read("toolchain.lock")])


def test(torch: str | None = None, python: str | None = None) -> Venv:
    return _ensure("test", [Requirements.read("test.txt").with_torch(torch)], python)


def develop() -> Venv:
    """The toolchain and torch together, with the linters."""
    names = ("toolchain.lock", "test.txt", "develop.txt")
    return _ensure("develop", [Requirements.read(name) for name in names])


def bench() -> Venv:
    """The develop environment with the peers added. One of its own would hold torch again."""
    environment, peers = develop(), Requirements.read("bench.txt")
    added = environment.folder / f"peers-{peers.key()[:12]}"
    with host.exclusive(environment.folder.name):
        if not added.exists():
            with host.step("add the benchmarks' peers"):
                peers.install(Python(environment.folder / "bin" / "python"))
                added.touch()
    return environment


def _ensure(name: str, contents: Sequence[Requirements], python: str | None = None) -> Venv:
    if os.environ.get(host.TOOLCHAIN_VARIABLE) == "image":
        raise host.TaskError(
            f"This task needs the {name} environment, and the toolchain image has no torch. "
            "Run it on the host, or in `scripts/dev shell --torch`."
        )
    python = python or os.path.realpath(sys.executable)
    # The folder is an input because an environment stops working when it is moved.
    key = make_key(python=python, folder=str(FOLDER), parts=[part.key() for part in contents])
    folder = FOLDER / f"{name}-{key[:12]}"
    complete = folder / "complete"
    with host.exclusive(folder.name):
        if not complete.exists():
            with host.step(f"set up the {name} environment"):
                shutil.rmtree(folder, ignore_errors=True)
                remedy = "On Debian and Ubuntu, install python3-venv."
                host.check([python, "-m", "venv", folder], remedy)
                for part in contents:
                    part.install(Python(folder / "bin" / "python"))
                complete.touch()
    return Venv(folder)
