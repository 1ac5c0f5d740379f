"""The GPU stage never passes by running nothing."""

import zipfile

import pytest
from support.children import TESTS, run_python

SAMPLE = """
import contextlib, pytest, torch
from longattn import runtime
from support.device_run import built_kernels

def test_on_the_cpu_only():
    assert False

def test_on_a_device(device):
    assert runtime.kernel.cache_info()
    for name in sorted(built_kernels())[{first}:]:
        with contextlib.suppress(runtime.LoadError):
            runtime.kernel(name, torch.device(device))
    {end}
"""


def test_with_no_gpu_it_fails_as_not_run(tmp_path):
    zipfile.ZipFile(wheel := tmp_path / "any.whl", "w").close()
    script = TESTS.parent / "scripts" / "gpu-stage"
    child = run_python(script, wheel, check=False, CUDA_VISIBLE_DEVICES="")
    assert child.returncode == 1 and "GPU stage not run: torch" in child.stderr


@pytest.mark.parametrize(
    ("first", "end", "arguments", "status", "report"),
    [
        (0, "pytest.skip()", [], 1, "test_on_a_device was skipped"),
        (1, "", ["-x", "-v", "--tb=short"], 1, "FAILED: no test launched"),
        (1, "", ["-k", "test"], 0, "NOT CHECKED that every kernel is launched, because -k"),
    ],
)
def test_a_skip_or_an_unlaunched_kernel_fails_it(first, end, arguments, status, report, tmp_path):
    (tmp_path / "conftest.py").write_text((TESTS / "conftest.py").read_text())
    (tmp_path / "test_sample.py").write_text(SAMPLE.format(first=first, end=end))
    child = run_python("-m", "pytest", "--device=cuda", *arguments, cwd=tmp_path, check=False)
    assert child.returncode == status and report in child.stdout
    assert "1 deselected" in child.stdout
