"""Find the suites, and run one."""

import ast
import importlib
import platform
import re
import time
from pathlib import Path
from typing import NamedTuple

import torch

from harness import timing
from harness.figures import Curves, Figure
from harness.store import Record

FOLDER = Path(__file__).resolve().parents[1] / "suites"
#: These lead the table. The others follow by name.
FIRST = ("window", "cliffs")


class Suite(NamedTuple):
    summary: str
    device: str


def suites() -> dict[str, Suite]:
    """Describe the suites without importing them: each may need packages of its own."""
    paths = sorted(FOLDER.glob("[!_]*.py"), key=lambda path: (_rank(path.stem), path.stem))
    return {path.stem: _describe(path.read_text()) for path in paths}


def run_suite(name: str, quick: bool) -> Record:
    """Run a suite in this process, printing each figure as it comes."""
    start = time.perf_counter()
    torch.manual_seed(0)
    timing.scale_budgets(0.05 if quick else 1.0)
    figures, curves = [], []
    for result in importlib.import_module(f"suites.{name}").run(quick):
        if isinstance(result, Curves):
            curves.append(result)
        else:
            figures.append(result)
            print(_line(result), flush=True)
    seconds = round(time.perf_counter() - start, 1)
    return Record(_hardware(suites()[name].device), seconds, figures, curves)


def _rank(name: str) -> int:
    return FIRST.index(name) if name in FIRST else len(FIRST)


def _describe(source: str) -> Suite:
    docstring = ast.get_docstring(ast.parse(source)) or ""
    device = re.search(r'^DEVICE = "(\w+)"', source, re.MULTILINE)
    return Suite(docstring.partition("\n")[0], device[1] if device else "cpu")


def _line(figure: Figure) -> str:
    judgement = ": ".join(filter(None, [figure.target, figure.verdict]))
    line = f"{figure.case}: {figure.result}" + (f"  [{judgement}]" if judgement else "")
    return line + (f"\n    {figure.detail}" if figure.detail else "")


def _hardware(device: str) -> str:
    if device == "cuda":
        return f"{torch.cuda.get_device_name()}, torch {torch.__version__}"
    cpuinfo = Path("/proc/cpuinfo").read_text()
    fields = dict(re.findall(r"^(.+?)\s*: (.*)$", cpuinfo, re.MULTILINE))
    name = fields.get("model name", platform.machine())
    if "cpu family" in fields:
        name += f" (family {fields['cpu family']}, model {fields['model']})"
    name += f", {torch.backends.cpu.get_cpu_capability()}"
    return f"{name}, {torch.get_num_threads()} threads, torch {torch.__version__}"
