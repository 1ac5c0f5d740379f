"""The `python` commands of the README and the cheatsheet run as typed, in a fresh copy of the tree.

The other commands are tasks, which build or test the whole project. `test_tasks.py` parses them,
`test_install.py` runs pip, and `.ci/run` runs the README's.
"""

import re
import shlex
import shutil
from pathlib import Path

import pytest
from support.children import run_python

ROOT = Path(__file__).parents[2]


def commands(page):
    blocks = re.findall(r"^```sh\n(.*?)^```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)
    return [shlex.split(line, comments=True) for block in blocks for line in block.splitlines()]


@pytest.mark.parametrize("page", ["README.md", "cheatsheet.md"])
def test_no_kind_of_command_goes_untested(page):
    assert {command[0] for command in commands(page)} <= {"python", "pip", "scripts/dev"}


def test_the_python_commands_run_in_order(tmp_path):
    for folder in "longattn", "examples":
        shutil.copytree(ROOT / folder, tmp_path / folder)
    for program, *arguments in commands("README.md") + commands("cheatsheet.md"):
        if program == "python":
            run_python(*arguments, cwd=tmp_path, PYTHONPATH=str(tmp_path))
    assert all((tmp_path / name).stat().st_size for name in ("bigbird.png", "conv.json"))
