"""Another repository builds its kernels with the image alone, as its workflow file says to."""

import os
import re
import shutil
import subprocess
import sys

import docker
import pytest
import yaml
from support.project import BASELINE, CHECKOUT

from devtasks import containers, images

pytestmark = pytest.mark.docker

EXAMPLE = CHECKOUT / "examples" / "own_kernels"
JOBS = yaml.safe_load((EXAMPLE / ".github" / "workflows" / "kernels.yml").read_text())["jobs"]
COMMANDS = {step.get("name"): step.get("run") for job in JOBS.values() for step in job["steps"]}
PACKAGE = JOBS["build"]["steps"][-1]["with"]["path"]
KERNEL = """
from tvm import te

def kernels():
    x = te.placeholder((te.var("n", "int64"),), "float32")
    return {"twice": te.create_prim_func([x, te.compute(x.shape, lambda i: x[i] * 2)])}
"""
MISTAKE = "def schedule(name, sch, target): raise ValueError('a mistake of mine')"


def copy_of_example(folder):
    ignored = shutil.ignore_patterns("__pycache__", "_kernels", "build")
    return shutil.copytree(EXAMPLE, folder / "my project", ignore=ignored)


def contents(folder):
    files = [path for path in folder.rglob("*") if path.is_file() and path.suffix != ".pyc"]
    return {path.relative_to(folder): path.read_bytes() for path in files}


def build_task(folder, *flags):
    invoke = [sys.executable, "-m", "invoke", f"--search-root={CHECKOUT}"]
    command = [*invoke, "build", "--engine=docker", *flags]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


@pytest.fixture(scope="module")
def client():
    return docker.from_env(timeout=3600)


@pytest.fixture(scope="module")
def project(client, tmp_path_factory):
    """The example after the first stage: built with no cache, no network and no checkout."""
    images.add_sources(client, images.toolchain(client))
    folder = copy_of_example(tmp_path_factory.mktemp("container"))
    user = os.getuid() or 4321  # Root could write anywhere in the image.
    for path in (folder, *folder.rglob("*")):
        os.chown(path, user, -1)
    script = f"id() {{ echo {user}; }}; {COMMANDS['Build the kernels']}"
    subprocess.run(["bash", "-c", script], cwd=folder, check=True)
    assert (folder / PACKAGE / "__init__.py").stat().st_uid == user
    return folder


def test_the_second_stage_passes_with_neither_longattn_nor_tvm(client, project):
    with containers.start(client, images.test(client), [project]) as container:
        for name in ("longattn", "tvm"):
            assert container.run(["python", "-c", f"import {name}"], project) == 1
        assert container.run(["sh", "-c", COMMANDS["Test the kernels"]], project) == 0


def test_the_task_writes_the_same_files_from_a_checkout(project, tmp_path):
    other = copy_of_example(tmp_path)
    flags = COMMANDS["Build the kernels"].partition("longattn-toolchain build")[2].split()
    result = build_task(other, *flags, f"--target={BASELINE}")
    assert result.returncode == 0, result.stdout + result.stderr
    ours, whole = contents(other / PACKAGE), contents(project / PACKAGE)
    assert [path.name for path in ours if ours[path] != whole[path]] == ["manifest.json"]
    assert [path.suffix for path in ours].count(".so") == 1


def test_the_task_writes_the_generated_code(tmp_path):
    (tmp_path / "mine.py").write_text(KERNEL)
    result = build_task(tmp_path, "--kernel=mine.py", "--emit=ptx", "--output=code")
    assert result.returncode == 0, result.stdout + result.stderr
    assert ".entry" in (tmp_path / "code" / "twice.cuda.ptx").read_text()


def test_the_hint_of_a_failed_build_works_outside_the_container(tmp_path):
    folder = tmp_path / "it's mine"
    folder.mkdir()
    (folder / "mine.py").write_text(KERNEL + MISTAKE)
    result = build_task(folder, "--kernel=mine.py", "--package=out", f"--target={BASELINE}")
    assert result.returncode == 1 and "a mistake of mine" in result.stdout, result.stdout
    assert not (folder / "out").exists()

    (folder / "mine.py").write_text(KERNEL)
    hint = re.search(r"To retry it alone: (.*)", result.stdout)[1]
    retried = subprocess.run(hint, shell=True, cwd="/", capture_output=True, text=True)
    assert retried.returncode == 0, retried.stdout + retried.stderr
