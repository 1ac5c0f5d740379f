"""Today's installers build the project, and the result runs far from any checkout."""

import os
import re
import shutil
import subprocess
import sys
import zipfile

import pytest
from support.project import BASELINE, CHECKOUT

from longattn._spec.targets import CUDA
from longattn.compiler import pins
from longattn.compiler.build import backend, driver
from longattn.compiler.build.cache import Cache
from longattn.compiler.build.targets import Cpu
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
README_EXAMPLE = re.search(r"(?s)```python\n(.*?)```", (CHECKOUT / "README.md").read_text())[1]
SAME_AS_SDPA = """
near = (torch.arange(4096)[:, None] - torch.arange(4096)).abs() <= 256
inputs = query[:, :1], key[:, :1], value[:, :1]
expected = torch.nn.functional.scaled_dot_product_attention(*inputs, near)
torch.testing.assert_close(out[:, :1], expected)
"""


def run(*command, cwd=None, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    environment |= {name: str(value) for name, value in variables.items()}
    merged = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    result = subprocess.run(command, cwd=cwd, env=environment, **merged)
    assert result.returncode == 0, result.stdout[-5000:]
    return result.stdout


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """A Python with nothing but the newest pip, uv and build."""
    folder = tmp_path_factory.mktemp("installers")
    run(sys.executable, "-m", "venv", "--without-pip", folder)
    python = folder / "bin" / "python"
    run(sys.executable, "-m", "pip", f"--python={python}", "install", "pip", "uv", "build")
    assert int(re.match(r"pip (\d+)", run(python, "-m", "pip", "--version"))[1]) >= 25
    return python


def install(folder, python, *arguments):
    """Run an installer in a new clone, and return the folder that it filled.

    The build is isolated, so the installer fetches the pinned TVM. The cache lacks one kernel,
    because a build with nothing to compile starts no worker.
    """
    repository, cache = folder / "repository", folder / "cache"
    ignored = shutil.ignore_patterns("__pycache__", "_kernels")
    shutil.copytree(CHECKOUT / "longattn", repository / "longattn", ignore=ignored)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copyfile(CHECKOUT / name, repository / name)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init", "-q"], ["add", "."], ["commit", "-q", "--no-gpg-sign", "-m", "Test"]):
        run(*git, *command, cwd=repository)

    (job,) = driver.plan([Cpu.named(BASELINE)], ["band_sum_float32"])
    shared, lacking = Cache.default().folder, shutil.ignore_patterns(job.key(), "*.lock", ".*")
    shutil.copytree(shared / "entries", cache / "entries", ignore=lacking, copy_function=os.symlink)
    (cache / "zig").symlink_to(shared / "zig")

    arguments = [each.format(site=folder / "site", url=repository.as_uri()) for each in arguments]
    run(python, "-m", *arguments, cwd=repository, LONGATTN_CACHE=cache)
    assert Cache(cache).get(job.key())
    shutil.rmtree(repository)
    return folder / "site"


def assert_has_the_cpu_libraries_of_the_release(site):
    built = _loader.read_manifest(site / "longattn" / "_kernels").libraries
    released = _loader.read_manifest(_loader.kernel_folder()).libraries
    assert built == [library for library in released if library.target != CUDA]


@pytest.fixture(scope="module")
def site(tmp_path_factory, python):
    pip = "pip", "install", "--no-deps", "--target={site}", "git+{url}"
    return install(tmp_path_factory.mktemp("pip"), python, *pip)


def test_pip_installs_from_a_git_url(site):
    assert_has_the_cpu_libraries_of_the_release(site)


def test_uv_installs_from_a_clone(tmp_path, python):
    site = install(tmp_path, python, "uv", "pip", "install", "--no-deps", "--target={site}", ".")
    assert_has_the_cpu_libraries_of_the_release(site)


def test_build_makes_a_wheel_by_way_of_the_source_archive(tmp_path, python):
    site = install(tmp_path, python, "build", "--installer=uv", "--outdir={site}")
    (_,), (wheel,) = site.glob("*.tar.gz"), site.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site)
    assert_has_the_cpu_libraries_of_the_release(site)


def test_the_example_of_the_readme_runs(site, tmp_path):
    run(sys.executable, "-c", README_EXAMPLE + SAME_AS_SDPA, cwd=tmp_path, PYTHONPATH=site)


@pytest.mark.parametrize("first", ["import sys", "import sys, tvm"])
def test_it_runs_with_tvm_imported_before_or_after(site, tmp_path, first):
    environment = {"PYTHONPATH": str(site), "HOME": str(tmp_path), "PATH": str(tmp_path)}
    command = [sys.executable, "-c", first + CALL, site]
    subprocess.run(command, cwd=tmp_path, env=environment, check=True)


def test_the_oldest_ffi_that_we_allow_runs_the_kernels(python, tmp_path):
    floor = re.search(r'"apache-tvm-ffi>=([\w.]+)', (CHECKOUT / "pyproject.toml").read_text())[1]
    assert tuple(map(int, floor.split("."))) <= (0, 1, 11)  # What vLLM and SGLang pin.
    pip = "pip", "install", "--no-deps", f"--target={tmp_path}", f"apache-tvm-ffi=={floor}"
    run(python, "-m", *pip)
    code = f"""
import sys, pytest, tvm_ffi
from longattn.runtime import _loader
assert tvm_ffi.__version__ == {floor!r}
folder = _loader.kernel_folder()
(cuda,) = [each for each in _loader.read_manifest(folder).libraries if each.target == "cuda"]
module = tvm_ffi.load_module(str(folder / cuda.file))
assert all(module.implements_function(name) for name in cuda.kernels)
{README_EXAMPLE + SAME_AS_SDPA}
sys.exit(pytest.main(["-q", "tests/runtime/test_loading.py"]))
"""
    run(sys.executable, "-c", code, cwd=CHECKOUT, PYTHONPATH=f"{tmp_path}:{CHECKOUT}")


@pytest.mark.parametrize(
    ("settings", "more"),
    [
        (None, {}),
        ({"cuda": "false"}, {}),
        ({"cuda": "true"}, pins.NVCC | pins.DISASSEMBLERS),
        ({"cuda-arch": ["sm_89", "sm_120"]}, pins.NVCC | pins.DISASSEMBLERS),
        ({"cuda-home": "/usr/local/cuda-12.8"}, pins.CUDA_RUNTIME | pins.DISASSEMBLERS),
    ],
)
def test_pip_fetches_nvcc_only_when_cuda_is_asked_for(settings, more):
    expected = pins.requirements(pins.TVM | pins.HOST | pins.METADATA | pins.ELF_READER | more)
    assert sorted(backend.get_requires_for_build_wheel(settings)) == sorted(expected)


@pytest.mark.parametrize("settings", [{"cuda": "maybe"}, {"cdua": "true"}, {"target": "avx3"}])
def test_a_mistyped_config_setting_stops_the_install(settings):
    with pytest.raises(SystemExit) as caught:
        backend.get_requires_for_build_wheel(settings)
    assert caught.value.code
