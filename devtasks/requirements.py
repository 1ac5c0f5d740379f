"""What each environment holds: fetching its wheels, and regenerating the locks."""

import contextlib
import os
import re
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from devtasks import host
from devtasks.pip import Python
from longattn.compiler import pins
from longattn.compiler.build.cache import make_key

TORCH_INDEX_VARIABLE = "LONGATTN_TORCH_INDEX"
_OLDEST_PYTHON = "3.10"
_TORCH = re.compile(r"(?m)^torch==\S+")


@dataclass(frozen=True)
class Requirements:
    """The text of a requirements file. pip checks every hash of a file that has any."""

    text: str

    @classmethod
    def read(cls, name: str) -> "Requirements":
        return cls((host.DOCKER / name).read_text())

    def with_torch(self, version: str | None) -> "Requirements":
        if version is None:
            return self
        if not re.fullmatch(r"[0-9][\w.+]*", version):
            raise host.TaskError(f"--torch takes a version such as 2.10.0, got {version!r}.")
        return Requirements(_TORCH.sub(f"torch=={version}", self.text))

    @property
    def _torch(self) -> list[str]:
        return _TORCH.findall(self.text)

    @property
    def _torch_index(self) -> str:
        return os.environ.get(TORCH_INDEX_VARIABLE, "") if self._torch else ""

    def key(self) -> str:
        """Digest all that decides what is installed."""
        return make_key(text=self.text, torch_index=self._torch_index)

    def lines(self) -> list[str]:
        """Return the requirements of a file with no hashes, as arguments for pip."""
        return list(
            filter(None, (line.partition("#")[0].strip() for line in self.text.split("\n")))
        )

    def pip(self, python: Python, arguments: Sequence[str | Path]) -> None:
        """Run a pip command on these requirements."""
        with self.file() as file:
            python.pip([*arguments, "--requirement", file])

    def install(self, python: Python) -> None:
        source = [f"--find-links={self.stock(python)}", "--no-index"] if self._torch else []
        self.pip(python, ["install", "--no-compile", *source])

    def stock(self, python: Python) -> Path:
        """Fetch what is missing from the folder of wheels that all environments with torch share.

        Each index of torch has a folder of its own, because 2.13.0+cpu would outrank 2.13.0.
        """
        folder = host.BUILD / "wheels" / make_key(index=self._torch_index)[:12]
        folder.mkdir(parents=True, exist_ok=True)
        # The folder is the cache, and pip's own would hold the gigabytes again.
        download = [*python.download(folder), "--no-cache-dir"]
        with host.exclusive("wheels"):
            if self._torch_index:
                index = f"--index-url={self._torch_index}"
                python.pip([*download, index, "--no-deps", *self._torch])
                download.append(f"--find-links={folder}")
            self.pip(python, download)
        return folder

    @contextlib.contextmanager
    def file(self) -> Iterator[str]:
        with tempfile.NamedTemporaryFile("w", suffix=".txt") as file:
            file.write(self.text)
            file.flush()
            yield file.name


def write_locks(upgrade: bool) -> None:
    """Resolve each docker/*.in for every Python and processor, and record the wheels' hashes."""
    with Requirements("\n".join(pins.requirements(pins.EVERYTHING))).file() as file:
        _lock("tasks", [], upgrade)
        # One environment holds the toolchain and the tests' packages, so their versions must agree.
        _lock("toolchain", [file, "--constraint=test.txt"], upgrade)


def _lock(name: str, more: Sequence[str], upgrade: bool) -> None:
    command = [sys.executable, "-m", "uv", "pip", "compile", f"{name}.in", *more, "--quiet"]
    command += ["--universal", f"--python-version={_OLDEST_PYTHON}", "--generate-hashes"]
    command += ["--no-header", "--no-annotate", f"--output-file={name}.lock"]
    with host.step(f"lock docker/{name}.lock"):
        remedy = "Check the versions in docker/ and longattn/compiler/pins.py."
        host.check(command + ["--upgrade"] * upgrade, remedy, host.DOCKER)
