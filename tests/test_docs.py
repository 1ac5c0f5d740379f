"""Every Python block in the documentation runs: a page's blocks in order, in a fresh process."""

import re
import textwrap
from pathlib import Path

import pytest
import torch
from support.children import run_python

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "cheatsheet.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(r"^( *)```(?:python|py)\b[^\n]*\n(.*?)^\1```", re.MULTILINE | re.DOTALL)


def script(page):
    """Return the page with all but its code blanked, so that a traceback gives the page's lines."""
    lines = []
    for block in BLOCK.finditer(page):
        lines += [""] * (page.count("\n", 0, block.start(2)) - len(lines))
        lines += textwrap.dedent(block[2]).splitlines()
    return "\n".join(lines)


def run_page(page, folder):
    path = folder / "page.py"
    path.write_text(script(page), encoding="utf-8")
    return run_python(path, cwd=folder, check=False, HF_HUB_OFFLINE="1", GLOO_SOCKET_IFNAME="lo")


def has_code(path):
    return not path.exists() or BLOCK.search(path.read_text(encoding="utf-8"))  # Missing ones fail.


@pytest.mark.parametrize("path", [*filter(has_code, PAGES)], ids=lambda path: path.name)
def test_the_code_of_a_page_runs(path, tmp_path):
    if path.name == "from-flash-attn.md" and torch.__version__ < "2.11":
        pytest.skip("its last example needs torch 2.11")
    child = run_page(path.read_text(encoding="utf-8"), tmp_path)
    assert child.returncode == 0, f"{path.name}, whose line numbers these are:\n{child.stderr}"


def test_the_manual_is_here_to_be_tested():
    assert any(has_code(path) for path in PAGES if path.parent.name == "docs")


def test_a_failing_block_is_reported_with_its_line(tmp_path):
    page = "# A\n```python\nx = 1\n```\n```sh\nls\n```\n- B\n  ```python\n  1 / (x - 1)\n  ```\n"
    child = run_page(page, tmp_path)
    assert child.returncode == 1
    assert "line 10" in child.stderr
    assert "ZeroDivisionError" in child.stderr
