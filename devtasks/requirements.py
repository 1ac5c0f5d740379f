"""What each environment holds: regenerating the locks, and fetching wheels for an image."""

import re
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from devtasks import host
from longattn.compiler import pins

IMAGE_PYTHON = "3.11"  # Debian 12's, as is the glibc.
_IMAGE_GLIBC_MINOR = 36
_OLDEST_PYTHON = "3.10"
PIP_REMEDY = "Check the network, pip's configuration and the disk's free space, and try again."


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
        return Requirements(re.sub(r"(?m)^torch==\S+", f"torch=={version}", self.text))

    def for_image(self, machine: str) -> "Requirements":
        """Resolve the markers for the image. pip would resolve them for the host's Python."""
        return Requirements("".join(self._lines_for_image(machine)))

    def _lines_for_image(self, machine: str) -> Iterator[str]:
        from packaging.markers import Marker

        image = {
            "python_version": IMAGE_PYTHON,
            "python_full_version": f"{IMAGE_PYTHON}.2",
            "platform_machine": machine,
        }
        for line in self.text.replace("\\\n", " ").splitlines():
            requirement, flag, hashes = line.partition("#")[0].partition("--hash")
            name, _, marker = requirement.partition(";")
            if name.strip() and (not marker or Marker(marker).evaluate(image)):
                yield " ".join(f"{name} {flag}{hashes}".split()) + "\n"

    def pip(self, python: str | Path, arguments: Sequence[str | Path]) -> None:
        """Run a pip command on these requirements."""
        with tempfile.NamedTemporaryFile("w", suffix=".txt") as file:
            file.write(self.text)
            file.flush()
            quiet = ["-qq", "--progress-bar=off"] * (not sys.stdout.isatty())
            flags = ["--only-binary=:all:", "--disable-pip-version-check", *quiet]
            host.check([python, "-m", "pip", *arguments, *flags, "-r", file.name], PIP_REMEDY)

    def download(self, machine: str, folder: Path) -> None:
        """Fetch the image's wheels with the user's own pip settings, which no image then holds."""
        tags = [f"manylinux_2_{minor}" for minor in range(_IMAGE_GLIBC_MINOR, 4, -1)]
        platforms = [f"--platform={tag}_{machine}" for tag in (*tags, "manylinux2014")]
        target = [f"--python-version={IMAGE_PYTHON}", *platforms]
        self.pip(sys.executable, ["download", "--dest", folder, *target])


def write_locks(upgrade: bool) -> None:
    """Resolve each docker/*.in for every Python and processor, and record the wheels' hashes."""
    with tempfile.NamedTemporaryFile("w", suffix=".in") as file:
        file.write("\n".join(pins.requirements(pins.EVERYTHING)))
        file.flush()
        _lock("tasks", [], upgrade)
        # One environment holds the toolchain and the tests' packages, so their versions must agree.
        _lock("toolchain", [file.name, "--constraint=test.txt"], upgrade)


def _lock(name: str, more: Sequence[str], upgrade: bool) -> None:
    command = [sys.executable, "-m", "uv", "pip", "compile", f"{name}.in", *more, "--quiet"]
    command += ["--universal", f"--python-version={_OLDEST_PYTHON}", "--generate-hashes"]
    command += ["--no-header", "--no-annotate", f"--output-file={name}.lock"]
    with host.step(f"lock docker/{name}.lock"):
        remedy = "Check the versions in docker/ and longattn/compiler/pins.py."
        host.check(command + ["--upgrade"] * upgrade, remedy, host.DOCKER)
