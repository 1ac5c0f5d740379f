"""The GPU stage never passes by running nothing."""

import zipfile

import pytest
from support.children import TESTS, run_python

SAMPLE = """
import pytest

def test_on_the_cpu_only():
    assert False

def test_on_a_device(device):
    {body}
"""


def test_with_no_gpu_it_fails_as_not_run(tmp_path):
    zipfile.ZipFile(wheel := tmp_path / "any.whl", "w").close()
    script = TESTS.parent / "scripts" / "gpu-stage"
    child = run_python(script, wheel, check=False, CUDA_VISIBLE_DEVICES="")
    assert child.returncode == 1 and "GPU stage not run: torch" in child.stderr


@pytest.mark.parametrize(
    ("body", "status", "report"),
    [("pass", 0, "1 passed, 1 deselected"), ("pytest.skip()", 1, "test_on_a_device was skipped")],
)
def test_it_runs_the_tests_of_a_device_and_accepts_no_skip(body, status, report, tmp_path):
    (tmp_path / "conftest.py").write_text((TESTS / "conftest.py").read_text())
    (tmp_path / "test_sample.py").write_text(SAMPLE.format(body=body))
    child = run_python(
        "-m", "pytest", "-p", "gpu.stage", "--device=cuda", cwd=tmp_path, check=False
    )
    assert child.returncode == status and report in child.stdout
