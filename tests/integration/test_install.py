"""pip installs the project from a git URL, and the result runs far from any checkout."""

import os
import shutil
import subprocess
import sys

import pytest
from support.project import CHECKOUT

from longattn._spec.targets import CUDA
from longattn.compiler import pins
from longattn.compiler.build import backend
from longattn.compiler.build.cache import Cache
from longattn.runtime import _loader

CALL = """
import torch, longattn
assert longattn.__file__.startswith(sys.argv[1]), longattn.__file__
torch.set_num_threads(2)
values = torch.randn(1, 2, 300, 16)
for _ in range(2):
    output = longattn.attention(values, values, values, longattn.Window(0, 0))
    torch.testing.assert_close(output, values)
    import tvm
    assert tvm.tirx.Var("x", "int32").name == "x"
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """The folder that pip installed into. The build is isolated, so pip fetches the pinned TVM."""
    folder = tmp_path_factory.mktemp("install")
    repository = folder / "repository"
    ignored = shutil.ignore_patterns("__pycache__", "_kernels")
    shutil.copytree(CHECKOUT / "longattn", repository / "longattn", ignore=ignored)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copyfile(CHECKOUT / name, repository / name)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init", "-q"], ["add", "."], ["commit", "-q", "--no-gpg-sign", "-m", "Test"]):
        subprocess.run([*git, *command], cwd=repository, check=True)

    pip = [sys.executable, "-m", "pip", "install", "-qq", "--no-deps", f"--target={folder}/site"]
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    environment["LONGATTN_CACHE"] = str(Cache.default().folder)
    subprocess.run([*pip, f"git+{repository.as_uri()}"], cwd=folder, env=environment, check=True)
    shutil.rmtree(repository)
    return folder / "site"


def test_pip_builds_the_cpu_libraries_of_the_release(site):
    built = _loader.read_manifest(site / "longattn" / "_kernels").libraries
    released = _loader.read_manifest(_loader.kernel_folder()).libraries
    assert built == [library for library in released if library.target != CUDA]


@pytest.mark.parametrize("first", ["import sys", "import sys, tvm"])
def test_it_runs_with_tvm_imported_before_or_after(site, tmp_path, first):
    environment = {"PYTHONPATH": str(site), "HOME": str(tmp_path), "PATH": str(tmp_path)}
    command = [sys.executable, "-c", first + CALL, site]
    subprocess.run(command, cwd=tmp_path, env=environment, check=True)


@pytest.mark.parametrize(
    ("settings", "more"),
    [
        (None, {}),
        ({"cuda": "false"}, {}),
        ({"cuda": "true"}, pins.NVCC | pins.DISASSEMBLERS),
        ({"cuda-arch": ["sm_89", "sm_120"]}, pins.NVCC | pins.DISASSEMBLERS),
        ({"cuda-home": "/usr/local/cuda-12.8"}, pins.DISASSEMBLERS),
    ],
)
def test_pip_fetches_nvcc_only_when_cuda_is_asked_for(settings, more):
    expected = pins.requirements(pins.TVM | pins.HOST | pins.ELF_READER | more)
    assert sorted(backend.get_requires_for_build_wheel(settings)) == sorted(expected)


@pytest.mark.parametrize("settings", [{"cuda": "maybe"}, {"cdua": "true"}, {"target": "avx3"}])
def test_a_mistyped_config_setting_stops_the_install(settings):
    with pytest.raises(SystemExit) as caught:
        backend.get_requires_for_build_wheel(settings)
    assert caught.value.code
