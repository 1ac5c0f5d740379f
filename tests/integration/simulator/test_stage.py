"""The GPU stage's budget, journal and sanitizer, on a few tests. The `emulated` group runs all."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time

import pytest
from support.children import TESTS, environment, run_python

from longattn.compiler.build import wheel
from longattn.runtime import _loader

SAMPLE = """
import os, time, pytest, torch, longattn

def attend(dtype, device):
    x = torch.ones(1, 1, 4, 8, dtype=dtype, device=device)
    longattn.attention(x, x, x, longattn.Window(1, 1))
    with open(os.environ["CALLS"], "a") as file:
        print(os.environ.get("TOOL", "plain"), dtype, file=file)

@pytest.mark.parametrize("dtype", [torch.float16, torch.float16, torch.float32])
def test_quick(dtype, device):
    attend(dtype, device)

def test_slow(device):
    time.sleep(float(os.environ["SECONDS"]))
    attend(torch.bfloat16, device)
"""
#: Stands in for compute-sanitizer, whose options are the first five arguments.
SANITIZER = """#!/bin/sh
case $2 in
  racecheck) exit 1;;
  synccheck) echo "========= Error: Device not supported"; exit 1;;
esac
export TOOL=$2; shift 5; exec "$@"
"""


@pytest.fixture
def command(tmp_path):
    pack = tmp_path / "pack"
    for part in "support", "simulated":
        shutil.copytree(TESTS / part, pack / "tests" / part)
    for part in "tests/conftest.py", "tests/gpu/stage.py", "scripts/gpu-stage", "pyproject.toml":
        (pack / part).parent.mkdir(exist_ok=True)
        shutil.copyfile(TESTS.parent / part, pack / part)
    (pack / "packages").mkdir()
    (pack / "tests/test_sample.py").write_text(SAMPLE)
    wheel.write_wheel({x.name: x.read_bytes() for x in _loader.kernel_folder().iterdir()}, pack)
    options = ["--simulate", "--output", tmp_path / "results", "--step=sanitizer", "--step=tests"]
    return [pack / "scripts/gpu-stage", *options, "-pno:randomly", "-n0", "-k", "test"]


def test_it_stops_resumes_and_sanitizes_one_case_per_kernel(command, tmp_path):
    sanitizer, calls = tmp_path / "compute-sanitizer", tmp_path / "calls"
    sanitizer.write_text(SANITIZER)
    sanitizer.chmod(0o700)
    variables = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "CALLS": str(calls)}
    journal = tmp_path / "results/tests.jsonl"

    def outcomes():
        return json.loads((tmp_path / "results/summary.json").read_text())["outcomes"]

    assert run_python(*command, "--budget=1", check=False, SECONDS="300", **variables).returncode
    assert outcomes()["memcheck"] == "not run: no time was left"
    assert outcomes()["tests"].startswith("not run")

    # As when the machine's own limit ends the command.
    stage = subprocess.Popen(
        [sys.executable, *command], env=environment(SECONDS="300", **variables)
    )
    while stage.poll() is None and (not journal.exists() or journal.read_text().count("\n") < 3):
        time.sleep(0.1)
    stage.send_signal(signal.SIGTERM)
    assert stage.wait() == 1 and outcomes()["tests"] == "not run to its end: the time was up"

    assert run_python(*command, check=False, SECONDS="0", **variables).returncode == 1
    assert outcomes() == {
        "tests": "passed",
        "memcheck": "passed",
        "racecheck": "FAILED",
        "synccheck": "not run: compute-sanitizer does not support this device",
    }
    dtypes = ["bfloat16", "float16", "float16", "float32"]
    assert sorted(calls.read_text().splitlines()) == [
        *(f"memcheck torch.{dtype}" for dtype in dict.fromkeys(dtypes)),
        *(f"plain torch.{dtype}" for dtype in dtypes),
    ]

    other = run_python(*command, "-x", check=False, **variables)
    assert other.returncode == 1 and "differ in 'pytest arguments'" in other.stderr


def test_a_script_gets_the_counts_of_each_launch(tmp_path):
    (tmp_path / "step.py").write_text(
        "import torch, longattn\n"
        "x = torch.ones(1, 2, 256, 64, dtype=torch.float16, device='cuda')\n"
        "longattn.attention(x, x, x, longattn.Window(None, None))\n"
    )
    printed = run_python("-m", "simulated", tmp_path / "step.py").stdout
    for words in "blocks of", "per tensor-core product", "bytes read", "bank conflicts":
        assert words in printed
