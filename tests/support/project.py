"""A copy of the project with three tiny kernels in place of the real ones, to edit and build."""

import json
import os
import platform
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from longattn._spec.targets import CPU_TARGETS
from longattn.compiler.build.cache import Cache

CHECKOUT = Path(__file__).parents[2]
#: The target that every machine of this kind runs.
BASELINE = [target.name for target in CPU_TARGETS if target.machine == platform.machine()][-1]

_FILL = """
from longattn.compiler.cpu.program import Function, tasks
{imports}

def generate(name, target, step=1):
    {prelude}
    with Function(name) as function:
        out = function.tensor("out", "int64", ("length",))
        with tasks(out.shape[0]) as at:
            out[at] = at * step + {offset}
    return function.result
"""
_FILES = {
    "first.py": _FILL.format(imports="", prelude="pass  # hook", offset=100),
    "second.py": _FILL.format(imports="from .shared import OFFSET", prelude="", offset="OFFSET"),
    "shared.py": "OFFSET = 200\n",
    "cpu_catalogue.py": """
from longattn._spec.kernel import Kernel

def kernels(target):
    return [
        Kernel("a", "longattn.compiler.kernels.first:generate"),
        Kernel("b", "longattn.compiler.kernels.second:generate", tile={"step": 2}),
        Kernel("c", "longattn.compiler.kernels.second:generate", tile={"step": 3}),
    ]
""",
}


@dataclass(frozen=True)
class Work:
    """What a build did, from its progress lines."""

    compiled: str = ""  # The kernels' names, sorted and joined.
    linked: bool = False


class Project:
    def __init__(self, folder):
        self.root = folder
        self.cache = folder / "cache"
        ignored = shutil.ignore_patterns("__pycache__", "_kernels", "tuning")
        shutil.copytree(CHECKOUT / "longattn", folder / "longattn", ignore=ignored)
        for name in ("pyproject.toml", "README.md", "LICENSE"):
            shutil.copyfile(CHECKOUT / name, folder / name)
        for name, text in _FILES.items():
            (folder / "longattn/compiler/kernels" / name).write_text(text)
        # The C start-up files take zig seconds to build, and are no part of what is tested.
        shared = Cache.default().folder / "zig"
        shared.mkdir(parents=True, exist_ok=True)
        self.cache.mkdir()
        (self.cache / "zig").symlink_to(shared)

    def copy(self, folder):
        """Return a copy that starts with this one's cache and wheel."""
        other = object.__new__(Project)
        other.root, other.cache = folder, folder / "cache"
        shutil.copytree(self.root, folder, symlinks=True)
        return other

    def edit(self, file, old, new):
        path = self.root / "longattn" / file
        assert old in path.read_text()
        path.write_text(path.read_text().replace(old, new))

    def environment(self):
        paths = {"PYTHONPATH": str(self.root), "LONGATTN_CACHE": str(self.cache)}
        return os.environ | paths | {"PYTHONDONTWRITEBYTECODE": "1"}

    def start(self, *flags, command="wheel", **options):
        arguments = ["-m", "longattn.compiler", command, f"--target={BASELINE}", "--jobs=1", *flags]
        return subprocess.Popen(
            [sys.executable, *arguments],
            cwd=self.root,
            env=self.environment(),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            **options,
        )

    def build(self, *flags, **options):
        process = self.start(*flags, **options)
        output = process.communicate()[0]
        assert process.returncode == 0, output
        names = re.findall(r"compiled \w+ (\w+)", output)
        return Work("".join(sorted(names)), "linking" in output)

    def keys(self, *flags):
        """Return the cache key of every kernel, by target, without building any."""
        listing = json.loads(self.start(*flags, command="list").communicate()[0])
        return {name: {entry["key"] for entry in each.values()} for name, each in listing.items()}

    def failure(self, *flags, **options):
        """Return the message of a build that must fail, and without a traceback."""
        process = self.start(*flags, **options)
        output = process.communicate()[0]
        assert process.returncode in (1, 2) and "Traceback" not in output, output
        return output

    @property
    def wheel(self):
        (path,) = (self.root / "dist").iterdir()
        return path
