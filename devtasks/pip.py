"""Running pip, and saying why it failed."""

import platform
import re
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from devtasks import host

IMAGE_PYTHON = "3.11"  # Debian 12's, as is the glibc.
_IMAGE_GLIBC_MINOR = 36
_SHOWN_LINES = 20

# `pip download --python-version` chooses wheels for that version, but evaluates every marker, the
# dependencies' own too, for the running one. Markers are defined by these functions.
_AS_IMAGE = """
import platform, runpy, sys
version, machine = sys.argv.pop(1), sys.argv.pop(1)
platform.python_version = lambda: version
platform.python_version_tuple = lambda: tuple(version.split("."))
platform.machine = lambda: machine
runpy.run_module("pip", run_name="__main__")
"""

#: The first that matches is the cause: an index out of reach also ends in "No matching".
_CAUSES = {
    r"No space left on device|Disk quota exceeded": (
        "The disk, or the folder that TMPDIR names, is full. docs/building.md gives the sizes."
    ),
    r"DO NOT MATCH THE HASHES": "A download differs from its lock. Check your index or mirror.",
    r"Retrying \(|ConnectionError|ProxyError|SSLError|TimeoutError|HTTP error \d": (
        "pip cannot reach its index. Check the network, your proxy and `pip config list`."
    ),
    r"No matching distribution found for (\S+)": (
        "Your index has no wheel of {1} for {0}. If that version exists, use another Python "
        "(set PYTHON to its path), or a newer Linux."
    ),
}


@dataclass(frozen=True)
class Python:
    """A Python to fetch wheels for. Either way, pip runs on the host with the user's settings."""

    executable: str | Path = sys.executable
    image_machine: str | None = None  # Stand in for an image's Python, on this processor.
    image_version: str = IMAGE_PYTHON

    def download(self, folder: Path) -> list[str | Path]:
        """Return the start of pip's arguments."""
        if self.image_machine is None:
            return ["download", "--dest", folder]
        tags = [f"manylinux_2_{minor}" for minor in range(_IMAGE_GLIBC_MINOR, 4, -1)]
        platforms = [f"--platform={tag}_{self.image_machine}" for tag in (*tags, "manylinux2014")]
        return ["download", "--dest", folder, f"--python-version={self.image_version}", *platforms]

    def pip(self, arguments: Sequence[str | Path]) -> None:
        start = ["-m", "pip"]
        if self.image_machine:
            start = ["-c", _AS_IMAGE, f"{self.image_version}.2", self.image_machine]
        flags = ["--only-binary=:all:", "--disable-pip-version-check"]
        flags += ["--quiet", "--progress-bar=off"] * (not sys.stdout.isatty())
        result = subprocess.run(
            [self.executable, *start, *arguments, *flags],
            cwd=host.ROOT,
            env=host.environment(),
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
        )
        if result.returncode:
            print(*result.stderr.splitlines()[-_SHOWN_LINES:], sep="\n", file=sys.stderr)
            raise host.TaskError(self._cause(result.stderr))

    def _cause(self, output: str) -> str:
        for pattern, message in _CAUSES.items():
            if match := re.search(pattern, output):
                return message.format(self, *match.groups())
        return "pip failed. Its reason is above."

    def __str__(self) -> str:
        if self.image_machine:
            return f"the image's Python {self.image_version} on {self.image_machine}"
        version = subprocess.check_output([self.executable, "--version"], text=True).strip()
        return f"{version} on {platform.machine()} with {' '.join(platform.libc_ver())}"
