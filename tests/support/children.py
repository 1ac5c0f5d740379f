"""Run Python in a child process that imports what the tests import."""

import os
import subprocess
import sys
from pathlib import Path

TESTS = Path(__file__).parents[1]


def environment(**variables):
    inherited = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    paths = [str(TESTS), *(str(Path(path).resolve()) for path in inherited if path)]
    return {**os.environ, "PYTHONPATH": os.pathsep.join(paths), **variables}


def run_python(*arguments, cwd=TESTS, check=True, **variables):
    """Return the finished process. Away from the checkout's root, it sees the installed package."""
    child = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env=environment(**variables),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=600,
    )
    if check:
        output = f"{child.stdout[-2000:]}\n{child.stderr[-4000:]}"
        assert child.returncode == 0, f"The child exited with {child.returncode}:\n{output}"
    return child
